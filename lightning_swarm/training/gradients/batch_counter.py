"""Accounting for every batch that this peer runs."""

from collections import Counter, deque
from dataclasses import dataclass
from statistics import median_low

from lightning_swarm.errors import SwarmError, log
from lightning_swarm.protocol.messages import Pace

NOT_FINITE, LATE, OUTDATED, REFUSED = "not finite", "late", "outdated", "refused"
MAX_FRUITLESS_BATCHES = 1000
MAX_SPOILT_STEPS = 20
_EXPLANATIONS = {
    NOT_FINITE: "its gradient was not finite",
    LATE: "the step closed without it. If that happens often, raise matchmaking_time",
    OUTDATED: "it was computed on weights that the swarm has replaced",
    REFUSED: "the swarm refused the update that it was part of",
}


@dataclass(frozen=True)
class Work:
    """A number of batches, and their samples."""

    batches: int = 0
    samples: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.batches + other.batches, self.samples + other.samples)


class BatchCounter:
    """Counts this peer's batches as open, merged or dropped, and times them."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.merged_samples = 0
        self.samples = self.batches = 0
        """Gathered for the open step, over all ranks."""
        self._fruitless = self._spoilt_steps = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=5)

    @property
    def pace(self) -> Pace | None:
        """The size and the median duration of the last batches, over all ranks."""
        if not self._recent:
            return None
        sizes, seconds = zip(*self._recent, strict=True)
        return Pace(max(sizes), max(median_low(seconds), 1e-6))

    def count(self, outcomes: list[int | None], size: int, seconds: float, *, overflow_expected: bool) -> None:
        """Count one batch on each rank. An outcome is the samples kept, or None for a batch that was not finite."""
        kept = [samples for samples in outcomes if samples]
        self.samples += sum(kept)
        self.batches += len(kept)
        self._recent.append((size * len(outcomes), seconds))
        self._drop(NOT_FINITE, outcomes.count(None), quietly=overflow_expected)
        self._fruitless = 0 if kept else self._fruitless + 1
        if self._fruitless >= MAX_FRUITLESS_BATCHES:
            cause = "training_step returns None. Return a loss"
            if None in outcomes:
                cause = "the gradients are not finite. Check the data for NaN, or lower the learning rate"
            raise SwarmError(f"None of the last {self._fruitless} batches gave a usable gradient: {cause}.")

    def close_step(self, dropped_as: str | None) -> None:
        """End the open step, and count its batches as merged, or as dropped for the given reason."""
        self._spoilt_steps = self._spoilt_steps + bool(self.batches) if dropped_as == NOT_FINITE else 0
        if self._spoilt_steps >= MAX_SPOILT_STEPS:
            raise SwarmError(
                f"A batch that was not finite has cost all of this step's batches {self._spoilt_steps} times in a row. "
                "Switch reuse_grad_buffers off, and it will cost only itself."
            )
        self.account(self.hand_over(), dropped_as)

    def hand_over(self) -> Work:
        """End the open step, and leave it to the caller to `account` for its work."""
        work = Work(self.batches, self.samples)
        self.samples = self.batches = 0
        return work

    def account(self, work: Work, dropped_as: str | None, *, quietly: bool = False) -> None:
        """Count work as merged, or as dropped for the given reason."""
        if dropped_as:
            self._drop(dropped_as, work.batches, quietly=quietly)
        else:
            self.merged_samples += work.samples

    def _drop(self, reason: str, batches: int, *, quietly: bool = False) -> None:
        if batches:
            if reason not in self.dropped and not quietly:
                log.warning(f"Swarm: dropped a batch, as {_EXPLANATIONS[reason]}. strategy.stats counts further ones.")
            self.dropped[reason] += batches
