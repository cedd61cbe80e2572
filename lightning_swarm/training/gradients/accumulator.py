"""The weighted sum of this peer's gradients since the last step, as one flat vector."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from operator import or_

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.sgd import sgd

from lightning_swarm.training import device as devices


def find_overflow(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return a flag on `device` that is true if any value is not finite. It costs one pass, and no synchronization."""
    sums: list[Tensor] = []  # A sum keeps NaN and infinity.
    for dtype in {tensor.dtype for tensor in tensors}:
        alike, wide = [each for each in tensors if each.dtype == dtype], torch.promote_types(dtype, torch.float32)
        # One launch for all tensors is quicker on a GPU, and a plain sum on a CPU.
        sums += [each.sum(dtype=wide) for each in alike] if alike[0].is_cpu else torch._foreach_norm(alike, 1, wide)
    total = torch.stack(sums).sum() if sums else torch.zeros((), device=device)
    return (total - total).isnan()  # Half the operations of `isfinite`.


def _add_unless(skip: Tensor, sums: list[Tensor], addends: list[Tensor], weight: float | Tensor) -> None:
    """Fused SGD is torch's one kernel that can skip an addition by a flag on the device."""
    plain = {"weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0, "nesterov": False, "maximize": True}
    sgd(sums, addends, [None] * len(sums), fused=True, found_inf=skip.float(), lr=weight, **plain)  # type: ignore[arg-type]


class Accumulator:
    """Sums gradients in a slot for each parameter of each optimizer, in at least fp32, as halves would stall."""

    def __init__(self, parameters: list[list[Parameter]]) -> None:
        self._parameters = parameters
        everyone = [parameter for each in parameters for parameter in each]
        double = any(parameter.dtype == torch.float64 for parameter in everyone)
        size = sum(parameter.numel() for parameter in everyone)
        # numpy asks for huge pages, which makes each pass over a large vector on the host quicker.
        host = torch.from_numpy(np.empty(size, np.float64 if double else np.float32))
        self.vector = host if all(p.is_cpu for p in everyone) else torch.empty_like(host, device=everyone[0].device)
        self._parts = self.vector.split([sum(parameter.numel() for parameter in each) for each in parameters])
        self._slots = [
            [slot.view(p.shape) for slot, p in zip(part.split([p.numel() for p in each]), each, strict=True)]
            for part, each in zip(self._parts, parameters, strict=True)
        ]
        self.clear()

    def serves(self, parameters: list[list[Parameter]]) -> bool:
        """Whether the slots are those of exactly these parameters."""
        return [list(map(id, each)) for each in parameters] == [list(map(id, each)) for each in self._parameters]

    def clear(self) -> None:
        """Start a new sum."""
        # Slots are overwritten by their first gradient, which saves a pass to zero them.
        self._used = [[False] * len(each) for each in self._parameters]
        self._stale = True

    def begin_batch(self, weight: float | Tensor) -> None:
        """Prepare for a backward pass. `weight` is what `add` is expected to be given."""

    def release(self) -> None:
        """Leave the parameters as they were."""

    def has_new_gradients(self) -> bool:
        """Whether a backward pass has made gradients that have not been taken."""
        return any(parameter.grad is not None for each in self._parameters for parameter in each)

    def take_gradients(self, optimizer: int) -> list[Tensor | None]:
        """Remove an optimizer's gradients from its parameters, and return them."""
        gradients = []
        for parameter in self._parameters[optimizer]:
            gradient, parameter.grad = parameter.grad, None
            gradients.append(gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient)
        return gradients

    @torch.no_grad()
    def add(self, optimizer: int, gradients: list[Tensor | None], weight: float | Tensor, overflow: Tensor) -> None:
        """Add weighted gradients to the sum, unless the flag `overflow` is set. `mark_used` has to follow if not."""
        if devices.is_asynchronous(self.vector.device):
            self._add_without_reading(optimizer, gradients, weight, overflow)
        elif not overflow:
            self._add_finite(optimizer, gradients, float(weight))

    def mark_used(self, optimizer: int, flags: list[bool]) -> None:
        """Note which of an optimizer's parameters got a gradient in a batch that counts."""
        self._used[optimizer] = list(map(or_, self._used[optimizer], flags))

    def _add_without_reading(
        self, optimizer: int, gradients: list[Tensor | None], weight: float | Tensor, overflow: Tensor
    ) -> None:
        Accumulator.seal(self)
        slots, addends = [], []
        for slot, gradient in zip(self._slots[optimizer], gradients, strict=True):
            if gradient is None:
                continue
            if gradient.dtype == slot.dtype and gradient.stride() == slot.stride():
                slots.append(slot)
                addends.append(gradient)
            else:  # One at a time, so that the converted copies take little memory.
                _add_unless(overflow, [slot], [torch.empty_like(slot).copy_(gradient)], weight)
        _add_unless(overflow, slots, addends, weight)

    def _add_finite(self, optimizer: int, gradients: list[Tensor | None], weight: float) -> None:
        used, slots, addends = self._used[optimizer], [], []
        for position, (slot, gradient) in enumerate(zip(self._slots[optimizer], gradients, strict=True)):
            if gradient is None:
                continue
            if used[position] or not self._stale:
                slots.append(slot)
                addends.append(gradient)
            elif gradient.dtype == slot.dtype:
                torch.mul(gradient, weight, out=slot)
            else:
                slot.copy_(gradient).mul_(weight)
            used[position] = True
        if slots:
            torch._foreach_add_(slots, addends, alpha=weight)

    @property
    def flags(self) -> bytes:
        """A byte for each slot, which is 1 if it has had a gradient."""
        return bytes(flag for used in self._used for flag in used)

    def seal(self) -> None:
        """Make the whole vector valid."""
        if self._stale:
            slots = (slot for each in self._slots for slot in each)
            if unused := [slot for slot, flag in zip(slots, self.flags, strict=True) if not flag]:
                torch._foreach_zero_(unused)
            self._stale = False

    @contextlib.contextmanager
    def as_gradients(self, optimizer: int, flags: bytes, scale: float) -> Iterator[None]:
        """Show the vector as `.grad`. A parameter that got no gradient anywhere has None, so it does not decay."""
        parameters = self._parameters[optimizer]
        if scale != 1:
            self._parts[optimizer].mul_(scale)
        own = [parameter.grad for parameter in parameters]
        first = sum(map(len, self._parameters[:optimizer]))
        for parameter, slot, flag in zip(parameters, self._slots[optimizer], flags[first:], strict=False):
            alike = parameter.dtype == slot.dtype and parameter.stride() == slot.stride()
            parameter.grad = None if not flag else slot if alike else torch.empty_like(parameter).copy_(slot)
        try:
            yield
        finally:
            for parameter, gradient in zip(parameters, own, strict=True):
                parameter.grad = gradient


class InPlaceAccumulator(Accumulator):
    """Lets autograd add into the slots, so that a batch's gradients never take memory of their own.

    The price is that a batch that is not finite spoils the sum.
    """

    def __init__(self, parameters: list[list[Parameter]]) -> None:
        super().__init__(parameters)
        self._unit: float | Tensor = 1.0
        """What the vector must be multiplied by. Autograd knows no weights, so it is kept in the batch's own unit."""
        self._backward_has_run = False
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._note_gradient, position))
            for position, parameter in enumerate(parameters[0])
        ]

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_batch(self, weight: float | Tensor) -> None:
        self._convert_to(weight)
        for parameter, slot in zip(self._parameters[0], self._slots[0], strict=True):
            parameter.grad = slot
        self._backward_has_run = False

    def has_new_gradients(self) -> bool:
        return self._backward_has_run

    def take_gradients(self, optimizer: int) -> list[Tensor | None]:
        gradients, slots = super().take_gradients(optimizer), self._slots[optimizer]
        return [None if g is s and not used else g for g, s, used in zip(gradients, slots, self._used[0], strict=True)]

    def add(self, optimizer: int, gradients: list[Tensor | None], weight: float | Tensor, overflow: Tensor) -> None:
        if self._stale:  # The layout changed in training_step, so the gradients were made elsewhere.
            self._convert_to(weight)
        self._unit = weight  # It differs from the expected one if the user has unscaled the gradients.
        others = [None if g is slot else g for g, slot in zip(gradients, self._slots[optimizer], strict=True)]
        if any(gradient is not None for gradient in others):
            super().add(optimizer, others, 1.0, overflow)

    def seal(self) -> None:
        self._convert_to(1.0)

    def _convert_to(self, unit: float | Tensor) -> None:
        if self._stale:
            self.vector.zero_()
        elif isinstance(ratio := self._unit / unit, Tensor) or ratio != 1:
            self.vector.mul_(ratio)
        self._unit, self._stale = unit, False

    def _note_gradient(self, position: int, _: Tensor) -> None:
        self._used[0][position] = self._backward_has_run = True
