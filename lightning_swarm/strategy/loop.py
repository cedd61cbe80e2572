"""Lightning's Trainer, as the training loop that the engine works with."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.nn import Module, ModuleDict
from torch.optim import Optimizer
from typing_extensions import override

from lightning_swarm.strategy._internals.deferred import DeferredCalls
from lightning_swarm.strategy._internals.loops import Loops
from lightning_swarm.strategy._internals.packages import package_of
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.loop import TrainingLoop

if TYPE_CHECKING:
    from lightning.pytorch import Callback


def _forwarded(name: str) -> Any:
    """A property that reads and writes an attribute of the strategy."""
    return property(
        lambda self: getattr(self._trainer.strategy, name),
        lambda self, value: setattr(self._trainer.strategy, name, value),
    )


class LightningLoop(TrainingLoop):
    """Reads everything from the Trainer when it is asked, as hooks and the Tuner may change it at any time."""

    limits_are_final = True
    how_to_step = (
        "In manual optimization, call it in training_step on what self.optimizers() returns, without "
        "use_pl_optimizer=False."
    )
    optimizers = _forwarded("optimizers")
    schedulers = _forwarded("lr_scheduler_configs")
    max_steps: Any = property(lambda self: _limit(self._trainer.max_steps))
    max_epochs: Any = property(lambda self: _limit(self._trainer.max_epochs))
    epoch_limit: Any = property(lambda self: self._trainer.limit_train_batches)
    steps_schedulers: Any = property(lambda self: self.module.automatic_optimization)
    is_trial: Any = property(lambda self: bool(self._trainer.fast_dev_run))
    validating: Any = property(lambda self: self._trainer.validating)

    def __init__(self, loops: Loops) -> None:
        self.module = loops.trainer.lightning_module
        self.deferred = DeferredCalls(loops.trainer)
        self._pl = package_of(loops.trainer)
        self.scheduler_config = self._pl.utilities.types.LRSchedulerConfig
        self._loops = loops
        self._trainer = loops.trainer

    @override
    def optimizer_wrappers(self) -> Sequence[Any]:
        return self._loops.refresh_optimizer_wrappers()

    @override
    def reconfigure(self) -> None:
        self._trainer.strategy.setup_optimizers(self._trainer)

    @override
    def adopt(self, optimizer: Optimizer) -> None:
        self._loops.move_state_to_device(optimizer)

    @override
    def follow(self, clock: Clock) -> None:
        self._loops.set_epoch_length(clock.steps_per_epoch)
        self._loops.start_at(clock, in_epoch=False)

    @override
    def validates_after(self, clock: Clock) -> bool:
        return self._loops.validates_after(clock)

    @override
    def seconds_left(self) -> float | None:
        times = [
            each.time_remaining() for each in self._trainer.callbacks if isinstance(each, self._pl.callbacks.Timer)
        ]
        return min((seconds for seconds in times if seconds is not None), default=None)

    @override
    def check_interrupt(self) -> None:
        if self._trainer.received_sigterm:
            raise self._pl.utilities.exceptions.SIGTERMException

    @override
    def derived_models(self) -> ModuleDict:
        # Those that callbacks hold, which a callback's `state_dict` leaves out.
        held = {
            f"{callback.state_key} {name}".replace(".", " "): value
            for callback in self._trainer.callbacks
            for name, value in vars(callback).items()
            if isinstance(value, Module)
        }
        own = set(self.module.modules()) if held else ()
        return ModuleDict({key: model for key, model in held.items() if model not in own})

    @override
    def saving(self) -> contextlib.AbstractContextManager[None]:
        return self.deferred.released()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._shared_callbacks().items()}

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, callback in self._shared_callbacks().items():
            if state.get(key):
                # A copy, since callbacks keep and change what they are given, and the state may be loaded again.
                callback.load_state_dict(callback.state_dict() | copy.deepcopy(state[key]))

    def _shared_callbacks(self) -> dict[str, Callback]:
        """Checkpoint paths and elapsed time belong to one machine."""
        local = self._pl.callbacks.Checkpoint | self._pl.callbacks.Timer
        return {each.state_key: each for each in self._trainer.callbacks if not isinstance(each, local)}


def _limit(value: int | None) -> int | None:
    return None if value == -1 else value
