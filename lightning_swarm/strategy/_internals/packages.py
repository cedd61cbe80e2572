"""Lightning's two import names, whose classes are alike but unrelated."""

import sys
from functools import cache
from typing import Any

_STRATEGY_HOMES = {"lightning.pytorch": "lightning_swarm", "pytorch_lightning": "lightning_swarm.pl"}


def package_of(instance: object) -> Any:
    """Return the module `lightning.pytorch` or `pytorch_lightning`, whichever the object's class derives from."""
    for kind in type(instance).__mro__:
        for name in _STRATEGY_HOMES:
            if kind.__module__.startswith(f"{name}."):
                return sys.modules[name]
    raise TypeError(f"{type(instance).__name__} is not one of Lightning's classes.")


def instantiate(mixin: type, base: type, *args: Any) -> Any:
    """Make an object of a class that derives from one of Lightning's, and overrides what `mixin` defines."""
    return _subclass(mixin, base)(*args)


def import_advice(strategy: object) -> str:
    """Say which imports to change, to a user whose Trainer is from the other package than the strategy."""
    own = package_of(strategy).__name__
    (other,) = _STRATEGY_HOMES.keys() - {own}
    return (
        f"This strategy is for {own}: import Trainer and LightningModule from there, not from {other}. "
        f"Or keep those imports, and use `from {_STRATEGY_HOMES[other]} import SwarmStrategy`."
    )


@cache
def _subclass(mixin: type, base: type) -> type:
    return type(mixin.__name__, (mixin, base), {"__module__": mixin.__module__})
