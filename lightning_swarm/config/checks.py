"""Checks of single option values. Each error states the rule."""

import difflib
import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, TypeVar

from lightning_swarm.errors import printable

T = TypeVar("T")


def bad_value(name: str, rule: str, value: object) -> ValueError:
    """Return the error for an option that breaks a rule."""
    return ValueError(f"{name} must be {rule}, but got {printable(repr(value))}.")


def count(name: str, value: Any, minimum: int = 1) -> int:
    """Return a whole number of at least `minimum`."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or not minimum <= value < 2**53:
        raise bad_value(name, f"a whole number of at least {minimum}", value)
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    """Return a whole number of at least 1, or None."""
    return None if value is None else count(name, value)


def seconds(name: str, value: Any) -> float:
    """Return a duration above 0."""
    return positive(name, value, "a number of seconds above 0")


def positive(name: str, value: Any, rule: str = "a number above 0") -> float:
    """Return a finite number above 0."""
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise bad_value(name, rule, value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Return True or False."""
    if not isinstance(value, bool):
        raise bad_value(name, "True or False", value)
    return value


def path(name: str, value: Any) -> str | None:
    """Return a path as text, or None."""
    if value is not None and not (isinstance(value, str | os.PathLike) and str(value).strip()):
        raise bad_value(name, "the path of a file", value)
    return None if value is None else str(value).strip()


def names(name: str, value: Any) -> list[str]:
    """Return a list of names, given one or several."""
    items = [value] if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(item, str) and item.strip() for item in items):
        raise bad_value(name, "a list of names", value)
    return [item.strip() for item in items]


def known_keys(owner: str, keys: Iterable[Any], known: Collection[str]) -> None:
    """Refuse a key that is not known, and suggest the nearest one that is."""
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0.0)[0]
            raise ValueError(f"{owner} has no option {printable(repr(key))}. Did you mean {nearest!r}?")


def options(name: str, value: Any, kind: type[T]) -> T:
    """Accept an options class as itself, or as a dictionary."""
    if isinstance(value, kind):
        return value
    if value is not None and not isinstance(value, Mapping):
        raise bad_value(name, f"a dictionary or a {kind.__name__}", value)
    known_keys(name, value or {}, [field.name for field in fields(kind)])  # type: ignore[arg-type]
    return kind(**(value or {}))


def store(instance: object, **values: object) -> None:
    """Put checked values into a frozen dataclass."""
    vars(instance).update(values)
