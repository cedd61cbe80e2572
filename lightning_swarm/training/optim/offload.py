"""Keeping an optimizer's state in host memory, without the optimizer's knowledge.

Optimizers make their state where the parameters are. So the parameters visit the host for the length of an update.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


@contextlib.contextmanager
def on_host(optimizer: Optimizer, *, for_update: bool) -> Iterator[None]:
    """Unless `for_update`, only the parameters' place changes, as loading a state needs, and no value is copied."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    visitors = [p for p in parameters if not is_on_host(p) and (p.grad is not None or not for_update)]
    homes = [(parameter.data, parameter.grad) for parameter in visitors]
    for parameter, (data, gradient) in zip(visitors, homes, strict=True):
        parameter.grad = None
        parameter.data = _host_copy(data) if for_update else torch.empty_like(data, device="cpu")
        parameter.grad = _host_copy(gradient) if for_update and gradient is not None else None
        state = optimizer.state.get(parameter, {})
        state.update({key: value.cpu() for key, value in state.items() if isinstance(value, Tensor)})
    try:
        yield
    finally:
        for parameter, (data, gradient) in zip(visitors, homes, strict=True):
            parameter.grad = None
            parameter.data = data.copy_(parameter.data) if for_update else data
            parameter.grad = gradient


def _host_copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)
