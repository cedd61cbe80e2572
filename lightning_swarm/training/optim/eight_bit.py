"""Putting a bitsandbytes optimizer in the place of a torch one."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_swarm.errors import SwarmError

STATES = {"8bit": "{}8bit", "paged": "Paged{}", "paged_8bit": "Paged{}8bit"}
_WITHOUT_COUNTERPART = ("amsgrad", "maximize")


def load_bitsandbytes() -> Any:
    try:
        import bitsandbytes  # Only here, as it is optional and slow to import.
    except ImportError:
        raise ValueError("optimizer_state needs bitsandbytes. Install it with: pip install bitsandbytes") from None
    return bitsandbytes


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "is_paged")


def convert(optimizer: Optimizer, state: str) -> Optimizer:
    """The two share their list of groups, so that schedulers and the user's references go on working."""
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
    kind = getattr(load_bitsandbytes().optim, STATES[state].format(name))
    accepted = inspect.signature(kind).parameters
    settings = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    converted: Optimizer = kind([{"params": group["params"]} for group in groups], **settings)
    converted.param_groups = groups
    return converted


def fill_in_defaults(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group.update(optimizer.defaults | group)


def page_again(optimizer: Any) -> None:
    """bitsandbytes loads a paged optimizer's state into ordinary device memory."""
    for parameter, state in optimizer.state.items() if getattr(optimizer, "is_paged", False) else ():
        for key in {"state1", "state2"} & state.keys() if parameter.is_cuda else ():
            state[key] = optimizer.get_state_buffer(parameter, dtype=state[key].dtype).copy_(state[key])
