"""Replacing attributes of single objects for a while. No class or module is ever changed."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class Patches(contextlib.ExitStack):
    def set(self, owner: object, name: str, value: object) -> None:
        self.callback(_put, owner, name, vars(owner).get(name, _ABSENT))
        _put(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method with `wrapper`, which gets the original as its first argument."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))


def _put(owner: object, name: str, value: object) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
