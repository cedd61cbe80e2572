"""Manual optimization: what `training_step` does to its optimizers for each batch happens once, with the step."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.optim import Optimizer

from lightning_swarm.patches import Patches
from lightning_swarm.training.gradients.collector import Call

_SCHEDULER = "scheduler"


class DeferredCalls:
    def __init__(self, trainer: Trainer) -> None:
        self.calls: list[Call] = []
        self._trainer = trainer
        self._held = Patches()
        self._holding = False

    def hold_schedulers(self) -> None:
        """From now until `release`, calls are only noted. A step repeats those of its last `training_step`."""
        self.release()
        self.calls = []
        self._hold()

    def release(self) -> None:
        self._held.close()
        self._holding = False

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """A scheduler's state would otherwise include the stand-in for its `step`."""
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
        index = [id(each.param_groups) for each in self._trainer.optimizers].index(id(optimizer.param_groups))
        self.calls.append((GradClipAlgorithmType(algorithm).value, index, [float(value)]))

    def clipping(self, calls: list[Call], optimizer: Optimizer) -> Callable[[], None]:
        def clip() -> None:
            for kind, index, values in calls:
                if kind != _SCHEDULER and self._trainer.optimizers[index] is optimizer:
                    plugin = self._trainer.precision_plugin
                    Precision.clip_gradients(plugin, optimizer, values[0], GradClipAlgorithmType(kind))

        return clip

    def step_schedulers(self, calls: list[Call]) -> None:
        for kind, index, values in calls:
            if kind == _SCHEDULER:
                scheduler: Any = self._trainer.lr_scheduler_configs[index].scheduler
                scheduler.step(*values)

    def _note_scheduler_step(self, index: int, *args: Any, **kwargs: Any) -> None:
        values = [value.item() if hasattr(value, "item") else value for value in [*args, *kwargs.values()]]
        self.calls.append((_SCHEDULER, index, values))
