"""What the engine needs from the training loop that drives it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.nn import Module, ModuleDict
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_swarm.config import checks
from lightning_swarm.training.clock import Clock


@dataclass
class SchedulerConfig:
    """A scheduler, and when it steps. The fields are those of Lightning's `LRSchedulerConfig`."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


class TrainingLoop:
    """A plain PyTorch loop: its model, optimizers and limits. Lightning's adapter overrides what differs."""

    scheduler_config: Any = SchedulerConfig
    """The class of the items of `schedulers`."""
    limits_are_final = False
    """Whether `max_steps` and `max_epochs` end the run. A plain loop may go on with higher ones."""
    max_steps: int | None = None
    max_epochs: int | None = None
    epoch_limit: int | float = 1.0
    """Shortens an epoch to a number of steps, or to a fraction of them."""
    steps_schedulers = True
    """False if the user's code steps the schedulers, so that their course cannot be foreseen."""
    is_trial = False
    """Whether the run is meant to be too short to learn."""
    validating = False
    """Whether the module is in evaluation mode for the moment only."""
    how_to_step = "Call step() on the CollaborativeOptimizer instead."

    def __init__(self, module: Module, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        self.module = module
        self.optimizers = optimizers
        self.schedulers = schedulers

    def optimizer_wrappers(self) -> Sequence[Any]:
        """Bring the objects through which the user reaches the optimizers up to date, and return them."""
        return ()

    def reconfigure(self) -> None:
        """Build the optimizers and schedulers anew, if the loop knows how."""

    def adopt(self, optimizer: Optimizer) -> None:
        """Prepare an optimizer that the user has put in during the run."""

    def follow(self, clock: Clock) -> None:
        """Set the loop's own counters from a clock that has jumped."""

    def validates_after(self, clock: Clock) -> bool:
        """Whether validation follows the open step."""
        return False

    def seconds_left(self) -> float | None:
        """How long the run may still take, if its time is limited."""
        return None

    def check_interrupt(self) -> None:
        """Raise if the loop has been told to stop. Called again and again while the peer waits."""

    def derived_models(self) -> ModuleDict:
        """Models that follow the trained one, such as a moving average of its weights."""
        return ModuleDict()

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the optimizers' and schedulers' states can be read."""
        return contextlib.nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """The loop's own state that a joiner takes over."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over another peer's `state_dict`."""


def scheduler_configs(given: Any, interval: str, optimizers: Sequence[Optimizer]) -> list[SchedulerConfig]:
    """Check a plain loop's `scheduler` argument: None, a scheduler, a list of them, or a function that makes one."""
    if interval not in ("step", "epoch"):
        raise checks.bad_value("scheduler_interval", '"step" or "epoch"', interval)
    given = [given(optimizer) for optimizer in optimizers] if callable(given) else given
    schedulers = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    if not all(hasattr(each, "optimizer") and hasattr(each, "step") for each in schedulers):
        raise checks.bad_value("scheduler", "a scheduler, a list of them, or a function that makes one", given)
    if not schedulers and any(hasattr(optimizer.step, "_wrapped_by_lr_sched") for optimizer in optimizers):
        raise ValueError(
            "The optimizer has a scheduler that the swarm was not given, so peers that join would start it afresh. "
            "Pass it as scheduler=..., and remove the call of its step()."
        )
    return [
        SchedulerConfig(each, interval=interval, reduce_on_plateau=isinstance(each, ReduceLROnPlateau))
        for each in schedulers
    ]
