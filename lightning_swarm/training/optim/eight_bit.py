"""Putting a bitsandbytes optimizer in the place of a torch one."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.config.options import OPTIMIZER_STATES, load_bitsandbytes
from lightning_swarm.errors import SwarmError

_WITHOUT_COUNTERPART = ("amsgrad", "maximize")


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    """Whether the optimizer is one of bitsandbytes'."""
    return hasattr(optimizer, "is_paged")


def convert(optimizer: Optimizer, state: str) -> Optimizer:
    """Return the bitsandbytes counterpart. The two share their groups, so schedulers and references keep working."""
    name, groups = type(optimizer).__name__, optimizer.param_groups
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise SwarmError(
            f'optimizer_state="{state}" works with torch\'s Adam and AdamW, and not with {name}. '
            "Leave it unset, and return a bitsandbytes optimizer from configure_optimizers."
        )
    unlike = [key for key in _WITHOUT_COUNTERPART if any(group.get(key) for group in groups)]
    if name == "Adam" and any(group["weight_decay"] for group in groups):
        unlike.append("weight_decay")  # bitsandbytes always decays as AdamW does.
    if unlike:
        raise SwarmError(f'optimizer_state="{state}" would change what {name}\'s {unlike[0]} does. Use plain AdamW.')
    kind = getattr(load_bitsandbytes().optim, OPTIMIZER_STATES[state].format(name))
    accepted = inspect.signature(kind).parameters
    settings = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    converted: Optimizer = kind([{"params": group["params"]} for group in groups], **settings)
    converted.param_groups = groups
    return converted


def fill_in_defaults(optimizer: Optimizer) -> None:
    """Give groups that were made for a torch optimizer the settings that bitsandbytes expects."""
    for group in optimizer.param_groups:
        group.update(optimizer.defaults | group)


def load_state(optimizer: Any, state: dict[str, Any]) -> None:
    """Load a bitsandbytes optimizer's state, reusing its paged buffers, which nothing could free."""
    paged = {
        (parameter, key): value
        for parameter, entries in optimizer.state.items()
        for key, value in entries.items()
        if getattr(value, "is_paged", False)
    }
    optimizer.state.clear()
    optimizer.load_state_dict(state, move_to_device=False)  # It would put paged state into ordinary device memory.
    for parameter, entries in optimizer.state.items():
        for key, value in entries.items():
            if optimizer.is_paged and parameter.is_cuda and key in ("state1", "state2"):
                buffer = paged.get((parameter, key))
                if buffer is None or buffer.dtype != value.dtype:
                    buffer = optimizer.get_state_buffer(parameter, dtype=value.dtype)
                # The kernels read memory in order, whatever the strides.
                entries[key] = buffer
                _in_memory_order(buffer).copy_(_in_memory_order(value))
            elif isinstance(value, Tensor):
                entries[key] = value.to(parameter.device)


def _in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided([dense.numel()], [1])
