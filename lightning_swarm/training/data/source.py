"""This peer's training data over the life of a run: the current stream, its order and its saved position."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from lightning_swarm.patches import Patches
from lightning_swarm.runtime.watchdog import Watchdog
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.data.stream import BatchStream, reseed
from lightning_swarm.training.replica.replica import Replica


class DataSource:
    """Holds the stream of batches, which a loop may replace when it reloads its data."""

    def __init__(
        self,
        replica: Replica,
        clock: Clock,
        batch_size: int | None,
        *,
        may_reorder: bool,
        only_distributed: bool = False,
    ) -> None:
        """`may_reorder` lets a joiner change its loaders' order.

        `only_distributed` limits that to loaders whose `DistributedSampler` splits the data among this peer's ranks.
        """
        self._stream: BatchStream | None = None
        self._replica = replica
        self._clock = clock
        self._batch_size = batch_size
        self._may_reorder = may_reorder
        self._only_distributed = only_distributed
        self._order_seed: int | None = None
        self._patches = Patches()

    @property
    def loaded(self) -> bool:
        """Whether there is a stream yet."""
        return self._stream is not None

    @property
    def stream(self) -> BatchStream:
        """The current stream."""
        assert self._stream is not None
        return self._stream

    def waiting(self, watchdog: Watchdog) -> AbstractContextManager[None]:
        """Return a reusable context that puts a deadline on drawing a batch."""
        rank = f" on rank {self._replica.rank}" * (self._replica.size > 1)
        advice = "Try the loader on its own, and with num_workers=0."
        return watchdog.waiting(f"a batch from the training loader{rank}", advice)

    def open(
        self,
        watchdog: Watchdog,
        loaders: list[Any],
        batches: Iterator[Any] | None,
        length: int | None,
        restart: Callable[[bool], Iterator[Any]],
    ) -> BatchStream:
        """Draw from these loaders from now on. The arguments are those of `BatchStream`."""
        first_pass = self._clock.epoch - (batches is None)
        stream = BatchStream(loaders, batches, length, restart, self._batch_size, first_pass, self.waiting(watchdog))
        self._stream = stream
        self._diverge(self._clock.step)
        return stream

    def take_own_order(self) -> None:
        """Reseed a joiner's random generators and loader. The first peer keeps its seed, and trains as if alone."""
        if self._order_seed is None:
            self._order_seed = self._replica.on_rank_zero(lambda: secrets.randbits(62))
            reseed(self._order_seed + self._replica.rank)
            self._diverge(0)

    def close(self) -> None:
        """Give the loaders their own samplers back."""
        self._patches.close()

    def _diverge(self, offset: int) -> None:
        if self._stream is None or self._order_seed is None or not self._may_reorder:
            return
        if not self._only_distributed or self._stream.is_split_among(self._replica.size):
            self._stream.diverge(self._order_seed + offset, self._patches)
