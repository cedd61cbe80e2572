"""Keeping an optimizer's state in host memory, without the optimizer's knowledge.

Optimizers make their state where the parameters are. So the parameters move to the host for the length of an update.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer


def is_on_host(tensor: Tensor) -> bool:
    """Whether a tensor is in host memory."""
    return tensor.is_cpu


@contextlib.contextmanager
def on_host(optimizer: Optimizer, *, for_update: bool) -> Iterator[None]:
    """Move an optimizer's parameters to the host for a while. Unless `for_update`, their values are not copied."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    offloaded = [p for p in parameters if not is_on_host(p) and (p.grad is not None or not for_update)]
    homes = [(parameter.data, parameter.grad) for parameter in offloaded]
    for parameter, (data, gradient) in zip(offloaded, homes, strict=True):
        parameter.grad = None
        parameter.data = _host_copy(data) if for_update else torch.empty_like(data, device="cpu")
        parameter.grad = _host_copy(gradient) if for_update and gradient is not None else None
        state = optimizer.state.get(parameter, {})
        state.update({key: value.cpu() for key, value in state.items() if isinstance(value, Tensor)})
    try:
        yield
    finally:
        for parameter, (data, gradient) in zip(offloaded, homes, strict=True):
            parameter.grad = None
            parameter.data = data.copy_(parameter.data) if for_update else data
            parameter.grad = gradient


def _host_copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)
