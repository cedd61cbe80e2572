"""Collecting what this peer's batches contribute to the open step: gradients, logged values and sample counts."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.errors import SwarmError
from lightning_swarm.protocol.messages import Fingerprint
from lightning_swarm.training import device
from lightning_swarm.training.gradients.accumulator import Accumulator, InPlaceAccumulator, find_overflow
from lightning_swarm.training.gradients.batch_counter import NOT_FINITE, BatchCounter
from lightning_swarm.training.gradients.scaling import LossScaling
from lightning_swarm.training.metrics.means import LOSS, Means
from lightning_swarm.training.optim.layout import Layout
from lightning_swarm.training.replica.replica import Replica

Call = tuple[str, int, list[int | float]]
"""Something that a manual `training_step` asked for, which has to happen once, with the step."""


@dataclass(kw_only=True)
class BatchOutcome:
    """What a batch has produced besides gradients."""

    skipped: bool = False
    loss: Tensor | None = None
    values: Sequence[tuple[str, Tensor, bool]] = ()
    """Logged values: the name, the value, and whether it is averaged or else summed."""
    calls: Sequence[Call] = ()

    def __post_init__(self) -> None:
        # Detached, so that no graph outlives its batch.
        self.loss = self.loss.detach() if isinstance(self.loss, Tensor) and self.loss.numel() == 1 else None


@dataclass
class _Batch:
    """A batch that has been accumulated, and is not yet known to be finite."""

    size: int
    host_seconds: float
    outcome: BatchOutcome
    has_gradient: list[tuple[int, list[bool]]]
    """For each optimizer that was stepped, its index and a flag for each of its parameters."""
    overflow: device.Readback
    replica_samples: int = 0


class GradientCollector:
    """Accumulates the open step's batches, and leaves out those that are not finite.

    On a GPU, a batch is counted only once the next one has been queued, so the device never idles for the check.
    `finish_batch`, `await_batches` and `close_step` are collectives.
    """

    layout: Layout

    def __init__(
        self,
        replica: Replica,
        scaling: LossScaling,
        target_batch_size: int,
        *,
        in_place: bool,
        on_overflow: Callable[[], None],
    ) -> None:
        self.scaling = scaling
        self.counter = BatchCounter()
        self.accumulator = Accumulator([])
        self._replica = replica
        self._target = target_batch_size
        self._in_place = in_place
        self._on_overflow = on_overflow
        self._collected: list[tuple[int, list[Tensor | None], float | Tensor]] = []
        self._in_flight: deque[_Batch] = deque()
        self._open_step()

    @property
    def expected_samples(self) -> int:
        """The samples of the open step over all ranks, if every batch in flight turns out finite."""
        return self.counter.samples + sum(batch.replica_samples for batch in self._in_flight)

    def use(self, layout: Layout) -> None:
        """Accumulate for this layout from now on."""
        self.layout = layout
        if not self.accumulator.serves(layout.trained):
            assert not self.expected_samples
            self.release()  # The old one goes first, so that there are never two.
            dtypes = {parameter.dtype for parameter in layout.trained[0]}
            in_place = self._in_place and len(layout.trained) == 1 and dtypes in ({torch.float32}, {torch.float64})
            self.accumulator = (InPlaceAccumulator if in_place else Accumulator)(layout.trained)

    def release(self) -> None:
        """Free the accumulator, and leave the parameters as they were."""
        self.accumulator.release()
        self.accumulator = Accumulator([])

    def begin_batch(self, size: int) -> None:
        """Prepare for the forward pass of a batch of `size` samples."""
        self._size, self._start = size, device.record_event(self._replica.device)
        if self._in_place:
            self.accumulator.begin_batch(self.scaling.factor * size / self._target)

    def collect(self, optimizer: Optimizer) -> None:
        """Take an optimizer's gradients. They count only once the whole batch has turned out finite."""
        if optimizer not in self.layout.optimizers:
            raise SwarmError(
                "training_step stepped an optimizer that was not in trainer.optimizers when the batch began. "
                "Replace optimizers in a hook such as on_train_batch_start."
            )
        index = self.layout.optimizers.index(optimizer)
        self._collected.append((index, self.accumulator.take_gradients(index), self.scaling.take_factor(optimizer)))

    def finish_batch(self, outcome: BatchOutcome, elapsed: Callable[[], float]) -> None:
        """Accumulate the collected gradients. `elapsed` gives the seconds that the host has spent on the batch."""
        collected, self._collected = self._collected, []
        gradients = [gradient for _, each, _ in collected for gradient in each if gradient is not None]
        overflow = find_overflow(gradients, self._replica.device)
        if gradients:
            self.scaling.update(overflow)
        for index, each, factor in () if outcome.skipped else collected:
            # Dividing by the target now saves a pass over the result whenever the step hits it exactly.
            self.accumulator.add(index, each, factor * self._size / self._target, overflow)
        for parameter in [*self.layout.untrained, *(self.layout.trained[0] if outcome.skipped else ())]:
            parameter.grad = None
        has_gradient = [(index, [gradient is not None for gradient in each]) for index, each, _ in collected]
        batch = _Batch(self._size, elapsed(), outcome, has_gradient, device.Readback(overflow, self._start))
        self._in_flight.append(batch)
        self.started = True
        # The first batch is waited for, as the swarm needs this peer's speed.
        self._count_batches(keep=int(device.is_asynchronous(self._replica.device) and self.counter.pace is not None))
        if self._in_flight:
            batch.replica_samples = sum(filter(None, self._replica.agree_on_batch(batch.size * (not outcome.skipped))))

    def await_batches(self) -> None:
        """Wait for the device, and count every batch."""
        self._count_batches(keep=0)

    def close_step(self, drop_reason: str | None) -> None:
        """Account for the open step's batches, as merged or as dropped, and start an empty step."""
        self.await_batches()
        self.counter.close_step(drop_reason)
        self.accumulator.clear()
        self._open_step()

    def _open_step(self) -> None:
        self.means = Means()
        self.fingerprints: list[Fingerprint] = []
        self.calls: list[Call] = []
        self.optimizer_samples: Counter[int] = Counter()
        """By the index of each optimizer that has a gradient."""
        self.started = False
        """Whether this peer has run a batch for the open step."""

    def _count_batches(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            if self._count(self._in_flight.popleft()) and isinstance(self.accumulator, InPlaceAccumulator):
                while self._in_flight:  # These were added to the spoilt sum.
                    self._count(self._in_flight.popleft())
                self.close_step(NOT_FINITE)
                self.started = True

    def _count(self, batch: _Batch) -> bool:
        """Return whether the batch overflowed on any rank."""
        overflowed, device_seconds = batch.overflow.wait()
        kept = not (overflowed or batch.outcome.skipped)
        outcomes = self._replica.agree_on_batch(None if overflowed else batch.size * kept)
        # The host prepares a batch while the device runs the last one, so the slower of the two sets the pace.
        seconds = max(batch.host_seconds, device_seconds)
        self.counter.count(outcomes, batch.size, seconds, overflow_expected=self.scaling.active)
        if kept:
            self.calls = list(batch.outcome.calls)
            for index, flags in batch.has_gradient:
                self.accumulator.mark_used(index, flags)
                self.optimizer_samples[index] += batch.size
            for name, value, is_mean in batch.outcome.values:
                self.means.add(name, value, batch.size if is_mean else None)
            if batch.outcome.loss is not None:
                self.means.add(LOSS, batch.outcome.loss, batch.size)
        if None in outcomes:
            self._on_overflow()
        return None in outcomes
