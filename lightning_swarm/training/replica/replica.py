"""The processes of one peer, one for each device. Only the first, the leader, talks to the swarm."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Replica:
    """A team of one. The first methods are collectives: all ranks call them, in the same order."""

    rank = 0
    size = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on the leader alone, and give every rank its result or its error."""
        return action()

    def gather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        pass

    def reduce_to_rank_zero(self, tensor: Tensor) -> None:
        """Leave the sum over the ranks on the leader, and zeros on the others."""

    def collective(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Watch over a collective that the caller runs itself."""
        return contextlib.nullcontext()

    # Each rank calls the methods below on its own.

    def check(self) -> None:
        """Raise if another rank has failed. For the leader to call while it waits."""

    def announce_failure(self, error: BaseException) -> None:
        pass

    def close(self) -> None:
        pass
