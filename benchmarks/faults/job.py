"""What one peer trains, and the journal in which it says how that goes. Needs only torch and numpy."""

import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.tasks import TASKS, Batch, loss_of, mlp

BATCH_SIZE = 32
PEERS = 4
PATIENCE = 4.0
"""The swarm's default `heartbeat_timeout`, which the other contenders get as their timeouts."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """The model, data and faults of one peer, and its place in the swarm."""

    contender: str = "swarm"
    widths: tuple[int, ...] = (784, 256, 256, 10)
    target: int = 12 * BATCH_SIZE
    sleep: float = 0.15
    """Seconds in each batch, which stand for an accelerator's compute time."""
    trains_last_layer_only: bool = False
    task: str | None = None
    """One of `TASKS`, in place of `widths` and random data."""
    steps: int = -1
    seed: int = 0
    algorithm: str = "exact"
    spoils_by: float | None = None
    replay_bytes: int | None = None
    lifetime: int = 900
    """The peer ends by itself after this many seconds."""

    number: int = 0
    together: int = 1
    address: str = ""
    invite: str | None = None
    journal: str = ""

    @classmethod
    def from_arguments(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))

    @property
    def own_seed(self) -> int:
        return 1000 * self.seed + self.number

    def model(self) -> nn.Module:
        if self.task:
            return TASKS[self.task].model(self.seed)
        torch.manual_seed(self.own_seed * (self.together == 1))  # A joiner has nothing in common with the swarm.
        model = mlp(self.widths)
        model[:-1].requires_grad_(not self.trains_last_layer_only)
        return model

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.01, momentum=0.9)

    def batches(self) -> Iterator[Batch]:
        if self.task:
            yield from TASKS[self.task].batches(BATCH_SIZE, self.own_seed)
        random = torch.Generator().manual_seed(self.own_seed)
        while True:
            inputs = torch.randn(BATCH_SIZE, self.widths[0], generator=random)
            yield inputs, inputs[:, : self.widths[-1]].argmax(1)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        time.sleep(self.sleep)
        return loss_of(model, batch)

    def note(self, kind: str, **facts: object) -> None:
        with open(self.journal, "a") as file:
            print(json.dumps({"kind": kind, "time": time.monotonic(), **facts}), file=file)


def asked_to_leave() -> threading.Event:
    """Return an event that SIGTERM sets."""
    asked = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    return asked
