"""The weighted sum of this peer's gradients since the last step, as one flat vector."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Costs one pass and one host synchronization, however many tensors there are: a sum keeps NaN and infinity."""
    sums = [tensor.sum(dtype=torch.float32 if tensor.itemsize < 4 else None) for tensor in tensors]
    return not sums or math.isfinite(torch.stack(sums).sum().item())


class Accumulator:
    """Holds a slot for each parameter of each optimizer. Sums are kept in at least fp32, as halves would stall."""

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
        return [list(map(id, each)) for each in parameters] == [list(map(id, each)) for each in self._parameters]

    def clear(self) -> None:
        # Slots are overwritten by their first gradient, which saves a pass to zero them.
        self._used = [[False] * len(each) for each in self._parameters]
        self._stale = True

    def begin_batch(self, weight: float) -> None:
        """`weight` is what `add` is expected to be given."""

    def release(self) -> None:
        """Leave the parameters as they were."""

    def take_gradients(self, optimizer: int) -> list[Tensor | None]:
        gradients = []
        for parameter in self._parameters[optimizer]:
            gradient, parameter.grad = parameter.grad, None
            gradients.append(gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient)
        return gradients

    @torch.no_grad()
    def add(self, optimizer: int, gradients: list[Tensor | None], weight: float) -> None:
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
        self._unit = 1.0
        """What the vector must be multiplied by. Autograd knows no weights, so it is kept in the batch's own unit."""
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._note_gradient, position))
            for position, parameter in enumerate(parameters[0])
        ]

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_batch(self, weight: float) -> None:
        self._convert_to(weight)
        for parameter, slot in zip(self._parameters[0], self._slots[0], strict=True):
            parameter.grad = slot

    def take_gradients(self, optimizer: int) -> list[Tensor | None]:
        gradients, slots = super().take_gradients(optimizer), self._slots[optimizer]
        return [None if g is s and not used else g for g, s, used in zip(gradients, slots, self._used[0], strict=True)]

    def add(self, optimizer: int, gradients: list[Tensor | None], weight: float) -> None:
        if self._stale:  # The layout changed in training_step, so the gradients were made elsewhere.
            self._convert_to(weight)
        self._unit = weight  # It differs from the expected one if the user has unscaled the gradients.
        others = [None if g is slot else g for g, slot in zip(gradients, self._slots[optimizer], strict=True)]
        super().add(optimizer, others, 1.0)

    def seal(self) -> None:
        self._convert_to(1.0)

    def _convert_to(self, unit: float) -> None:
        if self._stale:
            self.vector.zero_()
        elif unit != self._unit:
            self.vector.mul_(self._unit / unit)
        self._unit, self._stale = unit, False

    def _note_gradient(self, position: int, _: Tensor) -> None:
        self._used[0][position] = True
