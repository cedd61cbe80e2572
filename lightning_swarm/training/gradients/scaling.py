"""Loss scaling, which stays each peer's own affair: gradients are unscaled on their way into the accumulator."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.training import device as devices


class LossScaling:
    """Drives a `GradScaler` without ever showing it a user's optimizer, so that changing those cannot upset it."""

    def __init__(self, scaler: Any, device: torch.device) -> None:
        self.active = scaler is not None and scaler.is_enabled()
        self.gradients_are_scaled = True
        self._scaler = scaler
        self._check_for_overflow = scaler.unscale_ if self.active else None
        self._unscaled: set[int] = set()
        self._probe = torch.zeros((), device=device, requires_grad=True)
        self._probe_optimizer = torch.optim.SGD([self._probe], lr=0.0)

    def unscale(self, optimizer: Optimizer) -> None:
        """Stands in for `GradScaler.unscale_`. A second call, or one on the swarm's mean, does nothing."""
        if self.gradients_are_scaled and id(optimizer.param_groups) not in self._unscaled:
            self._unscaled.add(id(optimizer.param_groups))
            gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            if gradients:
                torch._foreach_div_(gradients, self._scale())

    @property
    def factor(self) -> float | Tensor:
        """What unscales a gradient. On a GPU it stays a tensor, as reading it would wait for the device."""
        if not self.active:
            return 1.0
        if devices.is_asynchronous(self._probe.device):
            return self._scale().reciprocal()
        return 1 / self._scaler.get_scale()

    def take_factor(self, optimizer: Optimizer) -> float | Tensor:
        """Return what an optimizer's gradients, about to be taken from it, must still be multiplied by."""
        if id(optimizer.param_groups) in self._unscaled:
            self._unscaled.remove(id(optimizer.param_groups))
            return 1.0
        return self.factor

    def update(self, overflow: Tensor) -> None:
        """Let the scaler adapt to whether a batch has overflowed."""
        self._unscaled.clear()
        if self._check_for_overflow:
            self._probe.grad = self._scaler.scale(torch.zeros_like(self._probe).masked_fill_(overflow, torch.inf))
            self._check_for_overflow(self._probe_optimizer)
            self._scaler.update()

    def _scale(self) -> Tensor:
        return self._scaler.scale(torch.ones_like(self._probe))
