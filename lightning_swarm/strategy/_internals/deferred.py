"""Manual optimization: what `training_step` does to its optimizers for each batch happens once, with the step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_swarm.patches import Patches
from lightning_swarm.strategy._internals.packages import package_of
from lightning_swarm.training.gradients.collector import Call

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SCHEDULER = "scheduler"


def clip_gradients(trainer: Trainer, optimizer: Optimizer, value: float, algorithm: str) -> None:
    """Clip unscaled gradients as the plain precision plugin does, which unlike AMP's accepts fused optimizers."""
    pl = package_of(trainer)
    algorithm = pl.utilities.GradClipAlgorithmType(algorithm)
    pl.plugins.Precision.clip_gradients(trainer.precision_plugin, optimizer, value, algorithm)


class DeferredCalls:
    """Records the clipping and the scheduler steps of a `training_step`, and replays them with the swarm's step."""

    def __init__(self, trainer: Trainer) -> None:
        self.calls: list[Call] = []
        self._trainer = trainer
        self._held = Patches()
        self._holding = False

    def hold_schedulers(self) -> None:
        """Start a new record, and until `release`, record `scheduler.step()` instead of running it."""
        self.release()
        self.calls = []
        self._hold()

    def release(self) -> None:
        """Give the schedulers their own `step` back."""
        self._held.close()
        self._holding = False

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Release the schedulers within the context, so that their `state_dict` holds no patch."""
        was_holding = self._holding
        self.release()
        yield
        if was_holding:
            self._hold()

    def _hold(self) -> None:
        self._holding = True
        for index, config in enumerate(self._trainer.lr_scheduler_configs):
            self._held.set(config.scheduler, "step", partial(self._note_scheduler_step, index))

    def note_clipping(self, optimizer: Optimizer, value: float, algorithm: str) -> None:
        """Record a call of `self.clip_gradients`."""
        index = [id(each.param_groups) for each in self._trainer.optimizers].index(id(optimizer.param_groups))
        self.calls.append(
            (package_of(self._trainer).utilities.GradClipAlgorithmType(algorithm).value, index, [float(value)])
        )

    def clipping(self, calls: list[Call], optimizer: Optimizer) -> Callable[[], None]:
        """Return a function that replays the recorded clipping of one optimizer."""

        def clip() -> None:
            for kind, index, values in calls:
                if kind != _SCHEDULER and self._trainer.optimizers[index] is optimizer:
                    clip_gradients(self._trainer, optimizer, values[0], kind)

        return clip

    def step_schedulers(self, calls: list[Call]) -> None:
        """Replay the recorded scheduler steps."""
        for kind, index, values in calls:
            if kind == _SCHEDULER:
                scheduler: Any = self._trainer.lr_scheduler_configs[index].scheduler
                scheduler.step(*values)

    def _note_scheduler_step(self, index: int, *args: Any, **kwargs: Any) -> None:
        values = [value.item() if hasattr(value, "item") else value for value in [*args, *kwargs.values()]]
        self.calls.append((_SCHEDULER, index, values))
