"""Trains a GPT-2 of 124M parameters, from random weights on random tokens, and measures it."""

import gc
import logging
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_swarm import SwarmStrategy
from lightning_swarm.training.memory.estimate import estimate
from lightning_swarm.training.state.reconcile import digests

UNTIMED_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Job:
    swarm: dict[str, Any] | None = field(default_factory=dict)
    """The strategy's arguments, or None for plain Lightning."""
    batches: int = 8
    """In a step."""
    batch_size: int = 8
    tokens: int = 1024
    steps: int = 12


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_bytes: int
    estimated_bytes: int | None
    share: float | None
    checksum: int


class LanguageModel(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        with torch.device("cuda"):
            self.gpt = GPT2LMHeadModel(GPT2Config(use_cache=False))

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.gpt(tokens, labels=tokens).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


class Stopwatch(Callback):
    started: float | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.started is None and trainer.global_step == UNTIMED_STEPS:
            torch.cuda.synchronize()
            self.started = time.perf_counter()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started
        self.peak_bytes, self.checksum = torch.cuda.max_memory_allocated(), sum(digests(module.parameters()))


def prepare_process(threads: int) -> None:
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def run(job: Job) -> Result:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, stopwatch, target = torch.cuda.memory_allocated(), Stopwatch(), job.batches * job.batch_size
    strategy = None if job.swarm is None else SwarmStrategy(target, host_maddrs="/ip4/127.0.0.1/tcp/0", **job.swarm)
    trainer = Trainer(
        accelerator="cuda",
        devices=1,
        precision="bf16-mixed",
        max_steps=job.steps,
        callbacks=stopwatch,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **{"strategy": strategy} if strategy else {"accumulate_grad_batches": job.batches},
    )
    model, data = LanguageModel(), list(torch.randint(50257, (2 * job.steps * target, job.tokens)))
    trainer.fit(model, DataLoader(data, job.batch_size, pin_memory=True))
    needs = strategy and estimate(model, trainer.optimizers, strategy.settings, strategy.root_device)
    return Result(
        tokens_per_second=(job.steps - UNTIMED_STEPS) * target * job.tokens / stopwatch.seconds,
        peak_bytes=stopwatch.peak_bytes - before,
        estimated_bytes=needs and needs.weights + needs.to_come,
        share=strategy and strategy.stats.samples / strategy.stats.total_samples,
        checksum=stopwatch.checksum,
    )
