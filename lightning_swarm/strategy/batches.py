"""Counting the samples in a batch, whatever shape the user gives it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_swarm.errors import SwarmError, printable

_FIX = "Set SwarmStrategy(batch_size=...) to the number of samples in one batch."
_MAX_DEPTH = 32


def count_samples(batch: Any, at_most: int | None) -> int:
    """`at_most` is the loader's own batch size, if it has one."""
    sizes: dict[int, str] = {}
    for size, where in _sizes(batch, "batch", 0):
        sizes.setdefault(size, where)
    if not sizes:
        raise SwarmError(f"Cannot tell the size of a batch of type {type(batch).__name__}: it has no tensor. {_FIX}")
    (size, where), *others = sizes.items()
    if others or (at_most and size > at_most):
        conflict = f"{others[0][1]} has {others[0][0]}" if others else f"the loader makes batches of {at_most}"
        raise SwarmError(
            f"The size of a batch is ambiguous: {printable(where)} has length {size}, but {printable(conflict)}. {_FIX}"
        )
    return size


def _sizes(value: Any, where: str, depth: int) -> Iterator[tuple[int, str]]:
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            yield len(value), where
    elif depth > _MAX_DEPTH:
        raise SwarmError(f"A batch is nested more than {_MAX_DEPTH} levels deep. {_FIX}")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _sizes(item, f"{where}[{key!r}]", depth + 1)
    elif isinstance(value, list | tuple):
        if value and all(isinstance(item, str | bytes | int | float) for item in value):
            yield len(value), where
        else:
            for position, item in enumerate(value):
                yield from _sizes(item, f"{where}[{position}]", depth + 1)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _sizes(getattr(value, field.name), f"{where}.{field.name}", depth + 1)
