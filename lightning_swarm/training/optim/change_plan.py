"""Making the planned changes. They do what a hook could do, and are noticed in the same way."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_swarm.config.changes import Change
from lightning_swarm.errors import printable
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.names import plain_name
from lightning_swarm.training.optim.schedulers import optimizer_of


class ChangePlan:
    """The changes that the user has planned, and which of them have been made."""

    def __init__(self, changes: Sequence[Change], loop: TrainingLoop) -> None:
        self.made: list[int] = []
        self._changes = changes
        self._loop = loop

    def check(self) -> None:
        """Raise at the start if a change could not be made, and not hours later when it is due."""
        for change in self._changes:
            _select([*change.freeze, *change.unfreeze], self._loop.module)
            if change.optimizer_index >= len(self._loop.optimizers):
                raise ValueError(
                    f"A Change has optimizer_index={change.optimizer_index}, but there is no such optimizer."
                )

    def due(self, step: int, epoch: int) -> list[int]:
        """Return the numbers of the changes that are due and not yet made."""
        return [
            number
            for number, change in enumerate(self._changes)
            if number not in self.made and step >= (change.step or 0) and epoch >= (change.epoch or 0)
        ]

    def make(self, number: int) -> None:
        """Make a change, unless it has been made."""
        if number in self.made or number >= len(self._changes):
            return
        self.made.append(number)
        change, loop = self._changes[number], self._loop
        module, optimizers = loop.module, list(loop.optimizers)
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
            loop.optimizers = optimizers
        elif added:
            optimizer.add_param_group({"params": added} | ({} if change.lr is None else {"lr": change.lr}))
        if change.scheduler:
            for group in optimizer.param_groups:
                group.pop("initial_lr", None)
            scheduler = change.scheduler(optimizer)
            plateau = isinstance(scheduler, ReduceLROnPlateau)
            if plateau and change.monitor is None:
                raise ValueError("A Change to ReduceLROnPlateau needs monitor, the name of a logged value.")
            configs = [each for each in loop.schedulers if not optimizer_of(each.scheduler, [old])]
            config = loop.scheduler_config(
                scheduler, interval=change.interval, reduce_on_plateau=plateau, monitor=change.monitor
            )
            loop.schedulers = [*configs, config]


def _parameters(optimizer: Optimizer) -> list[Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _select(patterns: Sequence[str], module: Module) -> list[Parameter]:
    selected: dict[int, Parameter] = {}
    named = [(plain_name(name), each) for name, each in module.named_parameters(remove_duplicate=False)]
    for pattern in map(plain_name, patterns):
        found = {id(p): p for name, p in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            children = ", ".join(name for name, _ in module.named_children())
            raise ValueError(
                f"A Change names {printable(repr(pattern))}, which matches no parameter. The model's parts: {children}."
            )
        selected |= found
    return list(selected.values())
