"""SwarmStrategy, Lightning's DDP and plain Lightning, on one LightningModule."""

import os
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

from benchmarks.workload import Job
from lightning_swarm import SwarmStrategy


class Classifier(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.net = job.model()
        self.in_swarm = job.contender.startswith("swarm")
        self.waited: list[float] = []

    def on_train_start(self) -> None:
        if self.in_swarm and self.job.rank == 0:
            self.job.publish("address", self.trainer.strategy.addresses)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if not self.job.times:  # The clock starts with the first batch, when all peers have met.
            self.on_train_batch_end()
        loss = self.job.loss(self.net, batch)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        step = self.global_step
        if self.job.reach(step, self.net) and self.in_swarm and step >= self.job.scenario.warm_up:
            self.waited.append(self.trainer.strategy.stats.seconds_waited)

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = self.job.optimizer(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}] if self.job.scenario.task else []


def trainer_options(job: Job) -> dict[str, Any]:
    if job.contender.startswith("swarm"):
        peers = job.wait_for("address") if job.rank else None
        strategy = SwarmStrategy(
            job.scenario.target,
            initial_peers=peers,
            host_maddrs=job.host_maddr,
            min_peers=job.scenario.peers,
            **job.options,
        )
        return {"strategy": strategy}
    options: dict[str, Any] = {"accumulate_grad_batches": job.scenario.batches_each}
    if job.contender == "ddp":
        os.environ.update(MASTER_ADDR=job.hosts[0], MASTER_PORT="29500", NODE_RANK=str(job.rank), LOCAL_RANK="0")
        strategy = DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False)
        options |= {"strategy": strategy, "num_nodes": job.scenario.peers}
        # Lightning broadcasts a SIGTERM flag before every batch. Without it, DDP meets only once in a step.
        type(Trainer(barebones=True).fit_loop.epoch_loop)._broadcast_sigterm_tensor = lambda _: None
    return options


if __name__ == "__main__":
    job = Job.from_arguments()
    model, loader = Classifier(job), job.loader()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    Trainer(accelerator="cpu", devices=1, max_steps=job.total_steps, **quiet, **trainer_options(job)).fit(model, loader)
    waits = [later - earlier for earlier, later in zip(model.waited, model.waited[1:], strict=False)]
    job.report(exchange_seconds=waits, waiting_share=sum(waits) / (max(job.times.values()) - min(job.times.values())))
