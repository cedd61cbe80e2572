"""Nested state as arrays of bytes, and back, without pickle. Only plain data and tensors can be rebuilt."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from lightning_swarm.errors import SwarmError, printable
from lightning_swarm.exchange.staging import to_host

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"counter": Counter, "dict": dict}


class _NotDataError(Exception):
    pass


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes in row-major order, without a copy where it is stored so."""
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def flatten(state: Mapping[str, Any]) -> tuple[list[np.ndarray], list[str]]:
    """Return a copy of `state`, and the keys that were left out because they hold neither data nor tensors."""
    blobs: list[np.ndarray] = []
    left_out: list[str] = []

    def describe(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is int and not -(2**63) <= value < 2**64:
            return ["int", hex(value)]
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return ["array", describe(torch.tensor(value))]
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            # In memory order, since some optimizers read their state through raw pointers.
            order = list(range(value.ndim) if value.is_contiguous() else value.dim_order())
            blobs.append(to_host(as_bytes(value.permute(order)), copy=True))
            return ["tensor", [len(blobs), str(value.dtype), list(value.shape), order]]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value)]
        if isinstance(value, Mapping):
            items = []
            for key, item in value.items():
                try:
                    items.append([describe(key), describe(item)])
                except _NotDataError:
                    left_out.append(str(key))
            return ["counter" if isinstance(value, Counter) else "dict", items]
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return [tag, list(map(describe, value))]
        raise _NotDataError

    outline = msgspec.msgpack.encode(describe(state))
    return [np.frombuffer(bytearray(outline), np.uint8), *blobs], left_out


def unflatten(blobs: list[np.ndarray]) -> Any:
    """Rebuild what `flatten` took apart. The tensors of the result share the memory of `blobs`."""

    def rebuild(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        tag, content = node
        if tag == "tensor":
            position, dtype, shape, order = content
            if not math.prod(shape):
                return torch.empty(shape, dtype=_DTYPES[dtype])
            stored = torch.from_numpy(blobs[position]).view(_DTYPES[dtype]).view([shape[axis] for axis in order])
            return stored.permute([order.index(axis) for axis in range(len(shape))])
        if tag == "array":
            return rebuild(content).numpy()
        if tag == "dtype":
            return _DTYPES[content]
        if tag == "int":
            return int(content, 16)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]({rebuild(key): rebuild(item) for key, item in content})
        return _SEQUENCES[tag](map(rebuild, content))

    try:
        return rebuild(msgspec.msgpack.decode(blobs[0].data))
    except (msgspec.DecodeError, ValueError, TypeError, LookupError, RuntimeError, AttributeError) as error:
        raise SwarmError(f"A peer sent a state that cannot be read ({printable(error)}).") from None
