"""The numbers that an update depends on besides the gradient: learning rates, momenta, weight decay and the like."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Rates = list[dict[str, float | tuple[float, ...]]]
"""For each group of each optimizer, in order."""


def set_rate(group: dict[str, Any], key: str, value: Any) -> None:
    """Set a group's hyperparameter, in place if it is a tensor."""
    if isinstance(group.get(key), Tensor):
        group[key].fill_(value)
    else:
        group[key] = value


def read_rates(optimizers: Sequence[Optimizer]) -> Rates:
    """Return every numeric hyperparameter of every group."""
    rates: Rates = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            rates.append({})
            for key in sorted(optimizer.defaults):
                value: Any = group.get(key)
                if _is_number(value):
                    rates[-1][key] = float(value)
                elif isinstance(value, tuple | list) and all(map(_is_number, value)):
                    rates[-1][key] = tuple(map(float, value))
    return rates


def impose_rates(optimizers: Sequence[Optimizer], rates: Rates) -> str | None:
    """Adopt the swarm's rates. Describe the first that was different, if any was."""
    differences = []
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for number, (group, ours, theirs) in enumerate(zip(groups, read_rates(optimizers), rates, strict=False)):
        for key, value in ours.items():
            if theirs.get(key, value) != value:
                set_rate(group, key, theirs[key])
                differences.append(f"{key} of parameter group {number} is {value} here, but {theirs[key]} in the swarm")
    return differences[0] if differences else None


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, float | int | Real) and not isinstance(value, bool)
