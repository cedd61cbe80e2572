"""A Lightning Trainer under SwarmStrategy, with the default addresses and timeouts."""

import os
import time
import zlib
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from benchmarks.faults.job import Job
from benchmarks.faults.spoiling import spoil
from benchmarks.tasks import TASKS, Batch
from lightning_swarm import DiLoCo, SwarmStrategy
from lightning_swarm.protocol import round_log
from lightning_swarm.runtime.client import SwarmClient

_QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
_MAX_DIGESTED_VALUES = 1 << 19


class Module(LightningModule):
    """Trains a job's model, and writes each step to its journal."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.net = job.model()
        self._noted_step = 0

    def configure_optimizers(self) -> Any:
        if not self.job.task:
            return self.job.optimizer(self.net)
        optimizer, scheduler = TASKS[self.job.task].optimizer(self.net, self.job.steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self) -> None:
        self.job.note("start", invite=self.trainer.strategy.invite)

    def training_step(self, batch: Batch) -> Tensor:
        return self.job.loss(self.net, batch)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == self._noted_step:
            return
        self._noted_step, strategy = self.global_step, self.trainer.strategy
        with strategy.shared_weights():
            stats, digest = strategy.stats, self._digest()
        self.job.note(
            "step",
            step=self.global_step,
            merged=stats.merged_step,
            digest=digest,
            **{name: getattr(stats, name) for name in ("peers", "samples", "total_samples", "downloads", "replays")},
        )

    def on_train_end(self) -> None:
        if self.job.task:
            refused = sum(sum(each.values()) for each in self.trainer.strategy.stats.refused_updates.values())
            self.job.note("end", loss=TASKS[self.job.task].held_out_loss(self.net), refused=refused)

    def _digest(self) -> int:
        """Of the tensors that are small enough not to disturb a timing."""
        small = [each for each in self.parameters() if each.numel() <= _MAX_DIGESTED_VALUES]
        return zlib.crc32(b"".join(each.detach().numpy().tobytes() for each in small))


def _note_downloads(job: Job) -> None:
    download = SwarmClient.download

    def timed(self: SwarmClient, *arguments: Any, **options: Any) -> Any:
        started = time.monotonic()
        if snapshot := download(self, *arguments, **options):
            job.note("download", started=started, size=sum(blob.size for blob in snapshot.blobs))
        return snapshot

    SwarmClient.download = timed


def train(job: Job) -> None:
    """Run a job as a peer of the swarm."""
    for name in [name for name in os.environ if name.startswith("SWARM_") or name.endswith("INITIAL_PEERS")]:
        del os.environ[name]
    os.environ.update(SWARM_STARTING_PEERS=str(job.together), SWARM_INVITE=job.invite or "")
    _note_downloads(job)
    if job.spoils_by is not None:
        spoil(job.spoils_by)
    round_log.MAX_RECENT_BYTES = job.replay_bytes or round_log.MAX_RECENT_BYTES
    options = {"algorithm": DiLoCo(sync_every=5)} if job.algorithm == "diloco" else {}
    strategy = SwarmStrategy(job.target, **options)
    trainer = Trainer(accelerator="cpu", devices=1, strategy=strategy, max_epochs=-1, max_steps=job.steps, **_QUIET)
    trainer.fit(Module(job), job.batches())
