"""The processes of one peer, one for each device. Only rank 0 talks to the swarm."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from lightning_swarm.protocol.messages import Report
from lightning_swarm.training.gradients.accumulator import Accumulator
from lightning_swarm.training.optim.layout import Layout

T = TypeVar("T")


class Replica:
    """One copy of the model, on a single device. `DistributedReplica` spreads it over several ranks.

    The methods down to `collective` are collectives: all ranks call them, in the same order.
    """

    rank = 0
    size = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def agree_on_batch(self, samples: int | None) -> list[int | None]:
        """Return the samples that each rank keeps of its batch. None stands for a batch that was not finite."""
        return self.gather(samples)

    def flatten_gradients(self, accumulator: Accumulator, layout: Layout, report: Report) -> Report:
        """Leave the sum of all ranks' gradients in rank 0's accumulator, and return one report for all of them."""
        if report.samples:  # Otherwise the vector is not read.
            accumulator.seal()
        return report

    def install_result(self, vector: Tensor) -> None:
        """Give every rank the vector that rank 0 holds."""
        self.broadcast([vector])

    def load_state(self, download: Callable[[], list[np.ndarray] | None]) -> list[np.ndarray] | None:
        """Run `download` on rank 0, and give every rank the snapshot that it returns."""
        return download()

    def broadcast_module(self, module: Module) -> None:
        """Give every rank the parameters and buffers of rank 0."""
        self.broadcast([*module.parameters(), *module.buffers()])

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with those of rank 0."""

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone, and give every rank its result or its error."""
        return action()

    def gather(self, value: T) -> list[T]:
        """Return the small value of each rank."""
        return [value]

    def collective(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Put a deadline on a collective that the caller runs itself."""
        return contextlib.nullcontext()

    def check(self) -> None:
        """Raise if another rank has failed. Rank 0 calls this while it waits."""

    def announce_failure(self, error: BaseException) -> None:
        """Let the other ranks know why this one ends."""

    def close(self) -> None:
        """Release the connections between the ranks."""
