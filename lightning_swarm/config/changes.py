"""Planned changes to what is trained. They do what a hook could do, and are noticed in the same way."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_swarm.config import checks
from lightning_swarm.errors import printable
from lightning_swarm.training.optim.schedulers import optimizer_of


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
    if value is not None and (isinstance(value, str | Mapping) or not isinstance(value, Sequence)):
        raise checks.bad_value("changes", "a list of Change", value)
    return [checks.options("An item of changes", item, Change) for item in value or ()]


class Plan:
    def __init__(self, changes: Sequence[Change], trainer: Trainer) -> None:
        self.made: list[int] = []
        self._changes = changes
        self._trainer = trainer

    def check(self) -> None:
        """Fail at the start, and not hours later when a change is due."""
        for change in self._changes:
            _select([*change.freeze, *change.unfreeze], self._trainer.lightning_module)
            if change.optimizer_index >= len(self._trainer.optimizers):
                raise ValueError(
                    f"A Change has optimizer_index={change.optimizer_index}, but there is no such optimizer."
                )

    def due(self, step: int, epoch: int) -> list[int]:
        return [
            number
            for number, change in enumerate(self._changes)
            if number not in self.made and step >= (change.step or 0) and epoch >= (change.epoch or 0)
        ]

    def make(self, number: int) -> None:
        if number in self.made or number >= len(self._changes):
            return
        self.made.append(number)
        change, trainer = self._changes[number], self._trainer
        module, optimizers = trainer.lightning_module, list(trainer.optimizers)
        old = optimizer = optimizers[change.optimizer_index]
        for parameter in _select(change.freeze, module):
            parameter.requires_grad_(False)
        unfrozen = [parameter.requires_grad_(True) for parameter in _select(change.unfreeze, module)]
        held = {id(parameter) for each in optimizers for parameter in _parameters(each)}
        added = [parameter for parameter in unfrozen if id(parameter) not in held]
        if change.optimizer:
            optimizer = change.optimizer(
                [parameter for parameter in _parameters(old) if parameter.requires_grad] + added
            )
            optimizers[change.optimizer_index] = optimizer
            trainer.optimizers = optimizers
        elif added:
            optimizer.add_param_group({"params": added} | ({} if change.lr is None else {"lr": change.lr}))
        if change.scheduler:
            for group in optimizer.param_groups:
                group.pop("initial_lr", None)
            scheduler = change.scheduler(optimizer)
            plateau = isinstance(scheduler, ReduceLROnPlateau)
            if plateau and change.monitor is None:
                raise ValueError("A Change to ReduceLROnPlateau needs monitor, the name of a logged value.")
            configs = [each for each in trainer.lr_scheduler_configs if not optimizer_of(each.scheduler, [old])]
            config = LRSchedulerConfig(
                scheduler, interval=change.interval, reduce_on_plateau=plateau, monitor=change.monitor
            )
            trainer.strategy.lr_scheduler_configs = [*configs, config]


def _parameters(optimizer: Optimizer) -> list[Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _select(patterns: Sequence[str], module: Module) -> list[Parameter]:
    selected: dict[int, Parameter] = {}
    named = list(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        found = {id(p): p for name, p in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            children = ", ".join(name for name, _ in module.named_children())
            raise ValueError(
                f"A Change names {printable(repr(pattern))}, which matches no parameter. The model's parts: {children}."
            )
        selected |= found
    return list(selected.values())
