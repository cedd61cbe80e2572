"""The states of torchmetrics objects as plain data, and a metric's value on several of them together.

The only module that uses the private names of torchmetrics.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_swarm.patches import Patches
from lightning_swarm.training.state.serialization import as_bytes


class Array(msgspec.Struct, array_like=True):
    """A tensor as plain data."""

    dtype: str
    shape: list[int]
    data: bytes


State = list[list[Array]]
"""For each state of a metric and of those inside it, in order: its tensor, or the tensors in its list."""


class NotPoolableError(Exception):
    """A metric's state cannot be sent. The message says why."""


def read_state(metric: Metric, max_bytes: int) -> State:
    """Return a metric's state as plain data, or raise `NotPoolableError`."""
    states = []
    for owner, name, reduction in _states(metric):
        value = getattr(owner, name)
        tensors = value if isinstance(value, list) else [value]
        if not owner.update_called:
            raise NotPoolableError("it is empty when the epoch ends. Leave reset() to Lightning")
        if not all(isinstance(each, Tensor) and each.layout == torch.strided for each in tensors):
            raise NotPoolableError("its state is not made of dense tensors")
        states.append((tensors, reduction is dim_zero_cat and len(tensors) > 1))
    if (size := sum(tensor.nbytes for tensors, _ in states for tensor in tensors)) > max_bytes:
        raise NotPoolableError(
            f"its state of {size:,} bytes is over the {max_bytes:,} that are left for it. "
            "Give it a state of fixed size, as thresholds=200 does for curves"
        )
    return [[*map(_to_array, [dim_zero_cat(tensors)] if join else tensors)] for tensors, join in states]


def state_bytes(state: State) -> int:
    """Return the size of a state's tensors."""
    return sum(len(array.data) for arrays in state for array in arrays)


def compute_pooled(metric: Metric, parts: Sequence[State]) -> Any:
    """Merge states as torchmetrics does between processes. The metric is left as it was."""
    with Patches() as patches:
        for (owner, name, reduction), *arrays in zip(_states(metric), *parts, strict=True):
            tensors = [_to_tensor(array).to(owner.device) for each in arrays for array in each]
            is_list = isinstance(owner._defaults[name], list)
            merged = tensors if is_list or reduction is dim_zero_cat else torch.stack(tensors)
            patches.set(owner, name, reduction(merged) if reduction and tensors else merged)
        for owner in _metrics(metric):
            patches.set(owner, "_computed", None)
            patches.set(owner, "_to_sync", False)
        return metric.compute()


def _metrics(metric: Metric) -> list[Metric]:
    return [module for module in metric.modules() if isinstance(module, Metric)]


def _states(metric: Metric) -> list[tuple[Metric, str, Any]]:
    return [(owner, name, reduction) for owner in _metrics(metric) for name, reduction in owner._reductions.items()]


def _to_array(tensor: Tensor) -> Array:
    return Array(str(tensor.dtype).removeprefix("torch."), list(tensor.shape), as_bytes(tensor).cpu().numpy().tobytes())


def _to_tensor(array: Array) -> Tensor:
    dtype = vars(torch).get(array.dtype)
    if not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor of an unknown type")
    data = torch.from_numpy(np.frombuffer(array.data, np.uint8).copy())
    return (data.view(dtype) if array.data else data.to(dtype)).view(array.shape)
