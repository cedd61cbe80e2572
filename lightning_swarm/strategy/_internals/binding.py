"""What ties a strategy to one Trainer, and how a copy or the next Trainer gets a strategy without it."""

import sys
from typing import TYPE_CHECKING, Any

from lightning_swarm.errors import SwarmError
from lightning_swarm.strategy._internals.packages import import_advice, package_of

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

# What a Trainer's constructor puts into its strategy.
_PLACEMENT = (
    "_accelerator",
    "_precision_plugin",
    "_checkpoint_io",
    "cluster_environment",
    "_parallel_devices",
    "_launcher",
)
# What running a model adds.
_MODEL = ("_lightning_module", "_model", "_optimizers", "_lightning_optimizers", "lr_scheduler_configs")


class Rebindable(_Base):
    """A mixin for a `DDPStrategy` that can be copied at any time, and passed to one Trainer after another.

    A Trainer's constructor calls no hook before it judges the strategy. So two members recognize it as their caller.
    """

    _running = False
    """Whether a call of `fit`, `validate`, `test` or `predict` is under way."""

    @property
    def _accelerator(self) -> Any:
        # The first thing that a new Trainer reads. It would take the last one's choices for the user's, and refuse.
        if _asking_trainer() and vars(self)["_accelerator"] is not None:
            if self._running:
                raise SwarmError("This SwarmStrategy is in use by a running Trainer. Give the new one its own.")
            vars(self).update(self._blank(*_PLACEMENT))
        return vars(self)["_accelerator"]

    @_accelerator.setter
    def _accelerator(self, accelerator: Any) -> None:
        # A Trainer does not check the class of a strategy that it takes from the registry.
        if accelerator is not None and package_of(accelerator) is not package_of(self):
            raise ValueError(import_advice(self))
        vars(self)["_accelerator"] = accelerator

    def __repr__(self) -> str:
        # The other package's Trainer rejects this class with its repr, which is the only place to explain.
        return f"{self} [{import_advice(self)}]" if _asking_trainer() else str(self)

    def __str__(self) -> str:
        return type(self).__name__

    def __getstate__(self) -> dict[str, Any]:
        # A strategy that is a hyperparameter must not put a second model into checkpoints.
        # While it runs, its precision plugin is patched.
        return vars(self) | self._blank(*_MODEL, "_launcher", *_PLACEMENT * self._running) | {"_running": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.cluster_environment is not None:
            self._configure_launcher()

    def _apply_layer_sync(self, module: Any) -> None:
        if self._layer_sync:
            self._layer_sync.apply(module)

    def _blank(self, *names: str) -> dict[str, Any]:
        blank = vars(package_of(self).strategies.DDPStrategy())
        return {name: blank[name] for name in names}


def _asking_trainer() -> bool:
    """Whether the function that calls this one was called by the constructor of a Trainer."""
    return sys._getframe(2).f_globals.get("__name__", "").endswith(".trainer.connectors.accelerator_connector")
