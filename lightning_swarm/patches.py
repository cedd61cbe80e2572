"""Replacing attributes of single objects for a while. No class or module is ever changed."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_swarm.errors import SwarmError

_ABSENT = object()
_LIBRARIES = {
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "torchmetrics": "torchmetrics",
    "torch": "PyTorch",
}


class Patches(contextlib.ExitStack):
    """Replaces attributes until it is closed. It refuses a patch that nothing would read."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Replace an attribute, which must exist."""
        _check_target(owner, name)
        self.callback(_put, owner, name, vars(owner).get(name, _ABSENT))
        _put(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method with `wrapper`, which gets the original as its first argument."""
        _check_target(owner, name)
        self.set(owner, name, partial(wrapper, getattr(owner, name)))


def overwrite(owner: object, **values: object) -> None:
    """Assign to attributes for good. Unlike a plain assignment, this fails if one does not exist."""
    for name, value in values.items():
        _check_target(owner, name)
        _put(owner, name, value)


def _check_target(owner: object, name: str) -> None:
    # A property takes precedence over the object's own attributes, so a patch would be ignored.
    is_property = isinstance(getattr(type(owner), name, None), property)
    if not is_property and hasattr(owner, name):
        return
    packages = [kind.__module__.partition(".")[0] for kind in type(owner).__mro__]
    package = next((each for each in packages if each in _LIBRARIES), packages[0])
    library = f"{_LIBRARIES.get(package, package)} {getattr(sys.modules.get(package), '__version__', '')}".strip()
    raise SwarmError(
        f"Cannot patch {type(owner).__name__}.{name}, which {'is a property' if is_property else 'does not exist'}. "
        f"{library} has probably renamed or changed it. Install a version that lightning-swarm supports "
        "(`pip check` names a conflict), or upgrade lightning-swarm."
    )


def _put(owner: object, name: str, value: object) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
