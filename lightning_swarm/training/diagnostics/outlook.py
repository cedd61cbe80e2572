"""What a run has ahead of it: the line at its start, and the warnings that follow from its length."""

import math
import time

from lightning_swarm.errors import log
from lightning_swarm.protocol.messages import Pace
from lightning_swarm.training.diagnostics.warmup import Rise, predict_warmup
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.state.training_state import TrainingState

FEW_STEPS = 30
# The line waits for whichever comes first, so that it has a speed to go by.
_TIMED_STEPS, _TIMED_SECONDS = 10, 2.0


class Outlook:
    """Says how long the run will take, and warns if that is too short for it to learn."""

    def __init__(self, loop: TrainingLoop, state: TrainingState, target_batch_size: int, ranks: int) -> None:
        self.told = False
        self._loop = loop
        self._state = state
        self._clock = state.clock
        self._target = target_batch_size
        self._ranks = ranks
        self._last_step = self._planned_steps() if loop.limits_are_final else None
        self._warmup = predict_warmup(loop, state.clock, self._last_step)
        self._rise = Rise() if self._warmup is None else None
        self._first_batch: float | None = None
        self._first_step: tuple[float, int] | None = None

    def after_batch(self, pace: Pace | None, *, stepped: bool) -> None:
        """Say the line once the speed is known. The first batch and the first step are slow, and are not timed."""
        if pace is None:
            return
        now, step, target = time.monotonic(), self._clock.step, self._target
        self._first_batch = self._first_batch or now
        alone = math.ceil(target / pace.samples) * pace.seconds
        if stepped:
            since, first = self._first_step = self._first_step or (now, step)
            if step > first and (now - since > _TIMED_SECONDS or step - first >= _TIMED_STEPS or self._state.finished):
                self._tell(pace, (now - since) / (step - first), "at the present speed")
            elif self._state.finished:
                self._tell(pace, alone, "for this peer alone")
        elif self._first_step is None and now - self._first_batch > _TIMED_SECONDS:
            self._tell(pace, alone, "for this peer alone")

    def jumped(self) -> None:
        """Begin timing the steps anew."""
        self._first_step = None

    def after_step(self, rate: float) -> None:
        """Warn of a long warm-up in a schedule that could not be worked out ahead."""
        step = self._clock.step
        if self._rise and self._last_step and self._rise.goes_on(step, rate) and 2 * step > self._last_step:
            self._rise = None
            self._warn_of_warmup(f"more than {step:,}", self._last_step)

    def _planned_steps(self) -> int | None:
        loop, per_epoch = self._loop, self._clock.steps_per_epoch
        by_epochs = loop.max_epochs * per_epoch if per_epoch and loop.max_epochs else None
        return min((limit for limit in (loop.max_steps, by_epochs) if limit is not None), default=None)

    def _tell(self, pace: Pace, step_seconds: float, basis: str) -> None:
        self.told = True
        clock, target = self._clock, self._target
        size, steps = pace.samples // self._ranks, self._last_step
        batches = math.ceil(target / size)
        if (seconds := self._loop.seconds_left()) is not None:
            in_time = clock.step + int(max(0.0, seconds) / step_seconds)
            steps = min(in_time, steps or in_time)
        line = f"Swarm: a step is {target:,} samples, or {_count(batches, 'batch', 'batches')} of {size:,}."
        if steps is None:
            line += " The run has no last step, and" * self._loop.limits_are_final
            line += f" 1,000 steps take about {duration(1000 * step_seconds)} {basis}."
        else:
            left = duration((steps - clock.step) * step_seconds)
            line += f" The run has {_count(steps, 'step', 'steps')}, with about {left} to go {basis}."
        log.info(line + (f" The learning rate warms up until step {self._warmup:,}." if self._warmup else ""))
        if steps is None or self._loop.is_trial:
            return
        if steps < FEW_STEPS:
            limit = "max_time" if steps != self._last_step else "max_epochs"
            log.warning(
                f"Swarm: the run has too few steps to learn much: {steps}. The weights change once in {target:,} "
                f"samples, and not in every batch. Raise {'max_steps' if steps == self._loop.max_steps else limit}, "
                "or lower target_batch_size."
            )
        if self._warmup and 2 * self._warmup > steps:
            self._warn_of_warmup(f"{self._warmup:,}", steps)

    def _warn_of_warmup(self, warmup: str, steps: int) -> None:
        log.warning(
            f"Swarm: the warm-up takes most of the run: the learning rate rises for {warmup} steps, and the run has "
            f"{steps:,}. Schedulers count steps of {self._target:,} samples, not batches. "
            f"Shorten the warm-up to about {max(1, steps // 10):,} steps, or train for longer."
        )


def duration(seconds: float) -> str:
    """Format a time in a unit that suits its length."""
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"
