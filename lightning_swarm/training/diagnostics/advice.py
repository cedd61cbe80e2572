"""What would help a run that spends much of its time waiting, worked out from what its steps took."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from lightning_swarm.config.algorithms import Delayed, DiLoCo
from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import log
from lightning_swarm.exchange.compressors import COMPRESSIONS
from lightning_swarm.telemetry.status import ClientStatus

WAITING_SHARE = 0.3
MIN_STEPS, MIN_SECONDS = 10, 30.0
_MIN_MERGES = 4
_SKIPPED_STEPS = 2
# An exchange that is smaller or slower than this is held up by round trips, and one that is faster by the processor.
_MIN_BYTES, _MIN_BYTES_A_SECOND, _MAX_BYTES_A_SECOND = 30e3, 60e3, 125e6
_LARGER_STEP = 4


class Cost(NamedTuple):
    """What a step took."""

    seconds: float
    waited: float
    exchanging: float
    """The part of `waited` in which tensors were on their way. The rest went to other peers' batches, and messages."""
    bytes: float


class Adviser:
    """Says once what would shorten the waits. It measures only steps of plain training, with the same members."""

    def __init__(self, settings: Settings, read_status: Callable[[], ClientStatus]) -> None:
        self._settings = settings
        self._read_status = read_status
        self._told = False
        self._costs: list[Cost] = []
        self._seconds = 0.0
        self._began: tuple[object, Cost] | None = None
        self._calm_steps = 0

    def begin_step(self, step: int, *, at_milestone: bool) -> None:
        """Start measuring a step, unless it is one that has to wait."""
        overlapped_from, self._began = self._settings.algorithm.first_overlapped_step, None
        # Where rounds overlap training, they are still waited for in the warm-up and before validation.
        exceptional = overlapped_from is not None and (step < overlapped_from or at_milestone)
        if not self._told and not exceptional:
            self._began = self._situation(), self._totals()

    def jumped(self) -> None:
        """Forget the step that is being measured."""
        self._began, self._calm_steps = None, 0

    def end_step(self) -> None:
        """Record the step, and give advice if enough steps have mostly waited."""
        if self._began is None:
            return
        (situation, before), self._began = self._began, None
        self._calm_steps = self._calm_steps + 1 if situation and situation == self._situation() else 0
        if self._calm_steps <= _SKIPPED_STEPS:
            return
        self._costs.append(Cost._make(now - then for now, then in zip(self._totals(), before, strict=True)))
        self._seconds += self._costs[-1].seconds
        span = self._settings.algorithm.steps_per_round
        if len(self._costs) >= max(MIN_STEPS, _MIN_MERGES * span) and self._seconds >= MIN_SECONDS:
            costs, self._costs, self._seconds = self._costs, [], 0.0
            self._judge(costs)

    def _judge(self, costs: list[Cost]) -> None:
        seconds, waited, *_ = totals = Cost._make(map(sum, zip(*costs, strict=True)))
        worst = max(cost.waited for cost in costs)  # One long wait, as for a frozen peer, proves nothing.
        if waited - worst > WAITING_SHARE * (seconds - worst):
            self._told = True
            log.info(
                f"Swarm: this peer spent {waited / seconds:.0%} of the last {len(costs):,} steps waiting, "
                + advise(Cost._make(total / len(costs) for total in totals), self._settings)
            )

    def _situation(self) -> object:
        """None unless it is one of plain training."""
        status = self._read_status()
        plain = len(status.members) >= max(2, self._settings.min_peers) and not status.resting
        return (status.members, status.replays) if plain and not status.uploading else None

    def _totals(self) -> Cost:
        status = self._read_status()
        moved = max(status.bytes_sent, status.bytes_received)
        return Cost(time.monotonic(), status.seconds_waited, status.seconds_in_transfers, moved)


def _bytes_per_value(name: str) -> float:
    return COMPRESSIONS[name].codec.row_bytes / COMPRESSIONS[name].codec.block if name in COMPRESSIONS else 4.0


def advise(step: Cost, settings: Settings) -> str:
    """Return the cause of an average step's wait, and what to set."""
    computing = max(step.seconds - step.waited, 1e-6)

    def gain(seconds: float) -> str:
        return f"up to {step.seconds / seconds:.1f}x as fast"

    def diloco(round_seconds: float, busy: float, at_least: int = DiLoCo.sync_every) -> str:
        steps = max(at_least, 5 * math.ceil(1.2 * round_seconds / busy / 5))
        return f"algorithm=DiLoCo(sync_every={steps}) ({gain(busy)}, at up to a tenth more loss on short runs)"

    def either(cause: str, *choices: str) -> str:
        return f"{cause}. On every peer, set {', or '.join(choices)}."

    if isinstance(algorithm := settings.algorithm, DiLoCo):
        return either("for merges", diloco(algorithm.sync_every * step.seconds, computing, 2 * algorithm.sync_every))
    if step.exchanging < step.waited / 4:
        larger = f"target_batch_size={_LARGER_STEP * settings.target_batch_size}"
        cause = "mostly for slower peers to finish their batches, which compression cannot help"
        fewer_steps = f"{larger} ({gain(computing + step.waited / _LARGER_STEP)} in samples, with fewer steps)"
        return f"{either(cause, fewer_steps)} Or give the slower peers smaller batches."
    delayed = isinstance(algorithm, Delayed)
    # A delayed exchange has been under way all through the step.
    speed = step.bytes / (step.seconds if delayed else step.exchanging)
    by_bytes = step.bytes > _MIN_BYTES and _MIN_BYTES_A_SECOND < speed < _MAX_BYTES_A_SECOND
    cause, saving = "for exchanges that compression would not shorten", 1.0
    if by_bytes:
        cause = f"for {step.bytes / 1e6:.3g} MB a step to travel at {speed * 8 / 1e6:.3g} Mbit/s"
        saving = _bytes_per_value(settings.grad_codec) / _bytes_per_value("4bit")
    # Where exchanges are most of the wait, the rest is for peers whose exchange ends later, and goes with it.
    removable = step.exchanging if by_bytes and step.exchanging < step.waited / 2 else step.waited
    busy, exchange = max(computing, step.seconds - removable), step.seconds if delayed else removable
    choices = []
    if saving > 1:
        shorter = max(busy, exchange / saving) if delayed else busy + exchange / saving
        choices.append(f'grad_compression="4bit" ({gain(shorter)}, at under 1% more loss)')
    # Not delayed steps: in trials they cost more loss than DiLoCo, which hides more.
    instead = " in place of the present setting" * (delayed or settings.grad_codec != "none")
    return either(cause, *choices, diloco(exchange / saving, busy) + instead)
