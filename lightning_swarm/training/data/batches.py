"""Counting and recognizing the samples in a batch, whatever shape the user gives it."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_swarm.errors import SwarmError, printable

_FIX = "Set SwarmStrategy(batch_size=...) to the number of samples in one batch."
_MAX_DEPTH = 32
_PRINTED_COLUMNS, _PRINTED_VALUES = 4, 64


def count_samples(batch: Any, at_most: int | None) -> int:
    """Return the number of samples in a batch. `at_most` is the loader's own batch size, if it has one."""
    sizes: dict[int, str] = {}
    for column, where in _columns(batch, "batch", 0):
        sizes.setdefault(len(column), where)
    if not sizes:
        raise SwarmError(f"Cannot tell the size of a batch of type {type(batch).__name__}: it has no tensor. {_FIX}")
    (size, where), *others = sizes.items()
    if others or (at_most and size > at_most):
        conflict = f"{others[0][1]} has {others[0][0]}" if others else f"the loader makes batches of {at_most}"
        raise SwarmError(
            f"The size of a batch is ambiguous: {printable(where)} has length {size}, but {printable(conflict)}. {_FIX}"
        )
    return size


def fingerprint(batch: Any) -> int | None:
    """Hash a few values of a batch, alike on any machine. Tensors on an accelerator are not read."""
    values: list[object] = []
    with contextlib.suppress(SwarmError, RuntimeError):  # Some tensors, such as sparse ones, cannot be read so.
        for column, _ in itertools.islice(_columns(batch, "batch", 0), _PRINTED_COLUMNS):
            if isinstance(column, list | tuple):
                values.append(zlib.crc32(ascii(column[:_PRINTED_VALUES]).encode()))
            elif column.is_cpu if isinstance(column, Tensor) else column.dtype.kind in "biuf":
                flat = column.reshape(-1)
                # An odd stride, or every value might be the same corner of an image.
                values += flat[:: len(flat) // _PRINTED_VALUES | 1].tolist()
    return hash(tuple(values)) % 2**32 if values else None


def _columns(value: Any, where: str, depth: int) -> Iterator[tuple[Any, str]]:
    """The parts of a batch that have an entry for each sample."""
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            yield value, where
    elif depth > _MAX_DEPTH:
        raise SwarmError(f"A batch is nested more than {_MAX_DEPTH} levels deep. {_FIX}")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _columns(item, f"{where}[{key!r}]", depth + 1)
    elif isinstance(value, list | tuple):
        if value and all(isinstance(item, str | bytes | int | float) for item in value):
            yield value, where
        else:
            for position, item in enumerate(value):
                yield from _columns(item, f"{where}[{position}]", depth + 1)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _columns(getattr(value, field.name), f"{where}.{field.name}", depth + 1)
