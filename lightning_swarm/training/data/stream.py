"""This peer's endless supply of batches, in an order of its own."""

import random
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_swarm.errors import SwarmError
from lightning_swarm.patches import Patches
from lightning_swarm.training.data.batches import count_samples

# A source that cannot be shuffled is entered at a random batch instead.
_MAX_SKIPPED_BATCHES = 256
_MAX_SKIP_SECONDS = 5.0


def reseed(seed: int) -> None:
    """Seed `random`, numpy and torch, so that peers whose scripts seed alike shuffle and augment differently."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class BatchStream:
    """Draws batches from the training loaders without end, and counts the samples in each."""

    def __init__(
        self,
        loaders: list[Any],
        batches: Iterator[Any] | None,
        length: int | None,
        restart: Callable[[bool], Iterator[Any]],
        batch_size: int | None,
        first_pass: int,
        waiting: AbstractContextManager[None],
    ) -> None:
        """`batches` is a pass that has begun, if one has.

        `restart` begins another pass over `loaders`, with new worker processes if it is passed True.
        """
        self.size = 0
        """The samples in the latest batch."""
        self.position = 0
        """The batches drawn in this pass."""
        self.latest: Any = None
        """The latest batch, as the loader gave it."""
        self.length = _stated_length(loaders) if length is None else length
        """The batches in a pass, if that is known."""
        self._loaders = loaders
        self._batches = batches
        self._restart = restart
        self._batch_size = batch_size
        self._pass = first_pass
        self._waiting = waiting
        self._peeked: list[Any] = []
        self._skip = 0
        self._skip_seconds = float("inf")
        self._diverged = self._new_workers = False
        sizes = [getattr(loader, "batch_size", None) for loader in loaders]
        self._at_most = max(sizes) if all(isinstance(size, int) for size in sizes) else None  # type: ignore[type-var]

    def next(self) -> Any:
        """Return the next batch, starting another pass if need be, and set `size`."""
        if self._skip:
            deadline = time.monotonic() + self._skip_seconds
            while self._skip and time.monotonic() < deadline:
                self._skip -= 1
                self._draw()
            self._skip = 0
        self.latest = None
        batch = self.latest = self._peeked.pop() if self._peeked else self._draw()
        self.size = self._batch_size or count_samples(batch, self._at_most)
        return batch

    def count_samples(self, ranks: int) -> int | None:
        """Return the length of the training set, if it has one."""
        if self.length is None:
            return None
        loader, *others = self._loaders
        if not others and isinstance(loader, DataLoader) and (loader.batch_size or loader.batch_sampler):
            whole = isinstance(loader.dataset, IterableDataset) or hasattr(loader.sampler, "num_replicas")
            source = loader.dataset if whole else loader.sampler
            if isinstance(source, Sized):
                return len(source)
        self._peeked = [self.next()]
        return self.length * self.size * ranks

    def rewind(self) -> None:
        """Make the next batch the first of a new pass."""
        self._batches, self._peeked = None, []

    def resume_at(self, position: int) -> None:
        """Go on where a checkpoint left off, if the loader has a fixed order and cannot do that itself."""
        fixed = all(_sequential(loader) and not hasattr(loader, "state_dict") for loader in self._loaders)
        if fixed and self.length and not self.position:
            self._skip = position % self.length

    def is_split_among(self, ranks: int) -> bool:
        """Return whether a `DistributedSampler` makes this many parts. With more, the user splits by peer."""
        samplers = [part for loader in self._loaders for part in _samplers(loader)]
        return any(isinstance(part, DistributedSampler) and part.num_replicas == ranks for part in samplers)

    def diverge(self, seed: int, patches: Patches) -> None:
        """Change the order, so as to draw other samples than a peer with the same loaders. They stay aligned."""
        if any(isinstance(loader, Iterator) for loader in self._loaders):
            return  # What is skipped of a generator would be lost.
        self._diverged = self._new_workers = True
        self._batches, self._peeked, self._pass, self._skip = None, [], seed % 2**30, 0
        if not all([_shuffle(loader, seed, patches) for loader in self._loaders]):  # noqa: C419, each must be called
            choices = min(_MAX_SKIPPED_BATCHES, (self.length or _MAX_SKIPPED_BATCHES + 1) - 1)
            self._skip, self._skip_seconds = 1 + seed % max(1, choices), _MAX_SKIP_SECONDS

    def _draw(self) -> Any:
        with self._waiting:
            for _ in range(2):
                if self._batches is None:
                    self._begin_pass()
                for batch in self._batches or ():
                    self.position += 1
                    if batch is not None:
                        return batch
                self._batches = None
        raise SwarmError(
            "The training data has run out, and starting it again gave no batch. A swarm cycles through it as needed: "
            "use a DataLoader or an iterable that can be iterated again, and not a generator."
        )

    def _begin_pass(self) -> None:
        self._pass += 1
        self.position = 0
        for loader in self._loaders:
            for part in [*_samplers(loader), getattr(loader, "dataset", loader) if self._diverged else None]:
                if part is not None and hasattr(part, "set_epoch"):
                    part.set_epoch(self._pass)
        self._batches, self._new_workers = self._restart(self._new_workers), False


def _stated_length(loaders: list[Any]) -> int | None:
    """Return the batches in a pass of GluonTS's loader, which has no `__len__`."""
    is_slice = len(loaders) == 1 and type(loaders[0]).__name__ == "IterableSlice"
    return getattr(loaders[0], "length", None) if is_slice else None


def _samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]


def _sampler_owner(loader: Any) -> Any:
    """The object whose `sampler` decides the order, for a standard loader of a map-style dataset."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if loader.batch_sampler is None:
        return loader
    return loader.batch_sampler if type(loader.batch_sampler) is BatchSampler else None


def _sequential(loader: Any) -> bool:
    return type(getattr(_sampler_owner(loader), "sampler", None)) is SequentialSampler


def _shuffle(loader: Any, seed: int, patches: Patches) -> bool:
    """Reseed or shuffle a loader, and return whether its order is now known to be this peer's own."""
    for part in (loader, *_samplers(loader)):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            generator.manual_seed(seed)
        # The seed, as Fabric sets the epoch from a count of its own. A subclass need not have one.
        if isinstance(part, DistributedSampler) and "seed" in vars(part):
            patches.set(part, "seed", seed % 2**30)
            if type(part) is DistributedSampler:
                patches.set(part, "shuffle", True)
    owner = _sampler_owner(loader)
    if owner is None:
        return False
    if type(owner.sampler) is SequentialSampler:
        generator = torch.Generator().manual_seed(seed)
        patches.set(owner, "sampler", RandomSampler(owner.sampler.data_source, generator=generator))
    return hasattr(owner.sampler, "generator") or getattr(owner.sampler, "shuffle", False) is True
