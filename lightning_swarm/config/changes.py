"""Planned changes to what is trained."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_swarm.config import checks


@dataclass(frozen=True, kw_only=True)
class Change:
    """What to change when the swarm reaches a step or an epoch.

    Args:
        step: Make the change when `global_step` is this, before the next update.
        epoch: Make the change at the start of this epoch.
        freeze: Names of modules or parameters to stop training. `*` matches anything.
        unfreeze: Names of modules or parameters to start training. Those in no optimizer become a new group.
        lr: The base learning rate of that new group. Unset, it is the optimizer's.
        optimizer: Makes the optimizer to go on with, from the parameters that are then trained.
        scheduler: Makes the scheduler to go on with, from the optimizer. It starts at the rates of that moment.
            Unset, the present one goes on.
        interval: Whether the new scheduler moves with each step or each epoch.
        monitor: The logged value that a new `ReduceLROnPlateau` watches.
        optimizer_index: Which optimizer is meant, if there are several.
    """

    step: int | None = None
    epoch: int | None = None
    freeze: list[str] = field(default_factory=list)
    unfreeze: list[str] = field(default_factory=list)
    lr: float | None = None
    optimizer: Callable[[Iterable], Optimizer] | None = None
    scheduler: Callable[[Optimizer], LRScheduler] | None = None
    interval: Literal["step", "epoch"] = "step"
    monitor: str | None = None
    optimizer_index: int = 0

    def __post_init__(self) -> None:
        if (self.step is None) == (self.epoch is None):
            raise ValueError("A Change needs either step or epoch, to say when it happens.")
        for name in ("step" if self.epoch is None else "epoch", "optimizer_index"):
            checks.store(self, **{name: checks.count(name, getattr(self, name), minimum=0)})
        checks.store(self, freeze=checks.names("freeze", self.freeze), unfreeze=checks.names("unfreeze", self.unfreeze))
        if not (self.freeze or self.unfreeze or self.optimizer or self.scheduler):
            raise ValueError("A Change needs at least one of freeze, unfreeze, optimizer and scheduler.")
        for name, example in ("optimizer", "partial(Adam, lr=1e-3)"), ("scheduler", "partial(StepLR, step_size=10)"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise checks.bad_value(name, f"a function that makes one, such as {example}", getattr(self, name))
        if self.lr is not None and not (isinstance(self.lr, Real) and 0 <= self.lr < math.inf):
            raise checks.bad_value("lr", "a number of at least 0", self.lr)
        if self.lr is not None and (self.optimizer or not self.unfreeze):
            raise ValueError("lr is the rate of the group that unfreeze adds. A new optimizer takes its own rate.")
        if self.interval not in ("step", "epoch"):
            raise checks.bad_value("interval", '"step" or "epoch"', self.interval)


def check_changes(value: Any) -> list[Change]:
    """Check the argument `changes`, whose items may be dictionaries."""
    if value is not None and (isinstance(value, str | Mapping) or not isinstance(value, Sequence)):
        raise checks.bad_value("changes", "a list of Change", value)
    return [checks.options("An item of changes", item, Change) for item in value or ()]
