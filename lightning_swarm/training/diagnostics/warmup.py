"""How long the learning rate warms up."""

import contextlib
import copy
import itertools
from types import SimpleNamespace
from typing import Any

from torch.optim import lr_scheduler

from lightning_swarm.training.clock import Clock
from lightning_swarm.training.loop import TrainingLoop

# Bounds the time that looking ahead takes. Each parameter group counts.
_MAX_RATES = 20_000
_MIN_RISES = 5


def predict_warmup(loop: TrainingLoop, clock: Clock, last_step: int | None) -> int | None:
    """Return the step at which the rate first peaks, 0 if it does not rise, or None if that cannot be known."""
    configs = [config for config in loop.schedulers if not config.reduce_on_plateau]
    if not configs:
        return 0
    if len(configs) > 1 or not loop.steps_schedulers:
        return None
    config = configs[0]
    unit = config.frequency * (1 if config.interval == "step" else clock.steps_per_epoch or 0)
    optimizer = config.scheduler.optimizer
    groups = [group | {"lr": float(group["lr"])} for group in optimizer.param_groups]
    stand_in = SimpleNamespace(param_groups=groups, defaults=optimizer.defaults, step=optimizer.step, _opt_called=True)
    if not unit or (scheduler := _copy_onto(config.scheduler, stand_in)) is None:
        return None
    start = clock.step - clock.step % unit
    peak, peak_step = max(group["lr"] for group in groups), 0
    with contextlib.suppress(Exception):  # A schedule need not be defined past the run's end.
        for step in itertools.islice(itertools.count(start + unit, unit), _MAX_RATES // len(groups)):
            scheduler.step()
            rate = max(float(group["lr"]) for group in groups)
            if rate > peak * (1 + 1e-9):
                peak, peak_step = rate, step
            elif rate < peak or peak_step or (last_step and step >= last_step):
                break
        else:
            return None if peak_step else 0
    return peak_step


def _copy_onto(scheduler: Any, optimizer: Any) -> Any:
    """Only torch's own schedulers are known to touch nothing but themselves and the optimizer's groups."""
    if type(scheduler).__module__ != lr_scheduler.__name__:
        return None
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if hasattr(twin, "_schedulers"):
        twin._schedulers = [_copy_onto(each, optimizer) for each in twin._schedulers]
    return None if None in getattr(twin, "_schedulers", ()) else twin


class Rise:
    """Follows the rate of a run from its first step."""

    def __init__(self) -> None:
        self._rate: float | None = None
        self._rises = 0
        self._has_fallen = False

    def goes_on(self, step: int, rate: float) -> bool:
        """Whether the rate has just risen again, and has never fallen."""
        before, self._rate = self._rate, rate
        if before is None:
            self._has_fallen = step > 1  # A joiner cannot tell a warm-up from a later cycle.
            return False
        self._has_fallen |= rate < before
        self._rises += rate > before
        return rate > before and not self._has_fallen and self._rises >= _MIN_RISES
