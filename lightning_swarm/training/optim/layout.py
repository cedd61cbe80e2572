"""What is trained: which parameters are in which group of which optimizer, and which are frozen."""

import contextlib
import operator
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from lightning_swarm.errors import SwarmError, printable
from lightning_swarm.protocol.spec import pack, unpack
from lightning_swarm.training.names import named_parameters

_NOT_IN_OPTIMIZER = -1
# The checksum of the parameters' names and shapes; which are trainable; each optimizer's class and group numbers.
_Signature = tuple[int, list[bool], list[tuple[str, list[int]]]]
_UNSUPPORTED = {
    torch.optim.LBFGS: "it evaluates the loss several times in one step, on one batch. Use a first-order optimizer",
    torch.optim.SparseAdam: "the swarm's mean gradient is dense. Use Adam",
}


class Layout:
    """Records the optimizers' groups and `requires_grad` at one moment, so that edits in place can be found."""

    def __init__(self, module: Module, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.parameters = named_parameters(module)
        self._groups = [[(group, list(group["params"])) for group in each.param_groups] for each in optimizers]
        self._flags = [parameter.requires_grad for parameter in self.parameters.values()]
        self._identity = _identity(optimizers)

    def matches(self, optimizers: Sequence[Optimizer]) -> bool:
        """Return whether the optimizers and the parameters' flags are still as recorded."""
        flags = [parameter.requires_grad for parameter in self.parameters.values()]
        return flags == self._flags and _identity(optimizers) == self._identity

    def trains_alike(self, other: "Layout") -> bool:
        """Return whether both train the same parameters in the same groups, if in other optimizer objects."""
        same_objects = all(map(operator.is_, self.parameters.values(), other.parameters.values()))
        return same_objects and self.signature == other.signature

    def check(self) -> None:
        """Raise if an optimizer or a parameter cannot train in a swarm."""
        known = {id(parameter) for parameter in self.parameters.values()}
        for optimizer, groups in zip(self.optimizers, self._groups, strict=True):
            name = type(optimizer).__name__
            for kind, reason in _UNSUPPORTED.items():
                if isinstance(optimizer, kind):
                    raise SwarmError(f"{name} cannot train in a swarm: {reason}.")
            for parameter in (parameter for _, parameters in groups for parameter in parameters):
                if id(parameter) not in known:
                    raise SwarmError(
                        f"{name} holds a tensor of shape {list(parameter.shape)} that is not a parameter of the "
                        "LightningModule, so peers cannot share it. Make it, or its module, an attribute of the "
                        "LightningModule."
                    )
                if parameter.is_complex():
                    raise SwarmError("Complex parameters cannot train in a swarm. Store them with torch.view_as_real.")

    @cached_property
    def trained(self) -> list[list[Parameter]]:
        """For each optimizer, the parameters that it moves, in the module's order."""
        parameters = list(self.parameters.values())
        return [
            [p for p, flag, group in zip(parameters, self._flags, numbers, strict=True) if flag and group >= 0]
            for numbers in self._group_numbers
        ]

    @cached_property
    def untrained(self) -> list[Parameter]:
        """The parameters that no optimizer moves."""
        trained = {id(parameter) for parameters in self.trained for parameter in parameters}
        return [parameter for parameter in self.parameters.values() if id(parameter) not in trained]

    @cached_property
    def signature(self) -> bytes:
        """Bytes that are equal on two peers exactly if their flat gradients have the same layout."""
        return pack(self._signature)

    def difference(self, signature: bytes) -> str:
        """Describe the first difference from another peer's `signature`."""
        checksum, flags, optimizers = self._signature
        their_checksum, their_flags, their_optimizers = unpack(signature, _Signature)
        if checksum != their_checksum:
            return "parameters were added to the model, removed or reshaped"
        kinds, their_kinds = (" and ".join(kind for kind, _ in each) for each in (optimizers, their_optimizers))
        if kinds != their_kinds:
            return f"the optimizer is {kinds} here, but {printable(their_kinds)} in the swarm"
        for position, name in enumerate(self.parameters):
            here, there = _role(position, flags, optimizers), _role(position, their_flags, their_optimizers)
            if here != there:
                return f"{name} is {here} here, but {there} in the swarm"
        return "the parameter groups differ"

    @contextlib.contextmanager
    def imposed(self, module: Module, optimizers: list[Optimizer]) -> Iterator[None]:
        """Go back to this layout within the context, changing `optimizers` in place."""
        later = Layout(module, optimizers)
        self._impose(optimizers)
        try:
            yield
        finally:
            later._impose(optimizers)

    def _impose(self, optimizers: list[Optimizer]) -> None:
        optimizers[:] = self.optimizers
        for optimizer, groups in zip(self.optimizers, self._groups, strict=True):
            optimizer.param_groups[:] = [group for group, _ in groups]
            for group, parameters in groups:
                group["params"] = list(parameters)
        for parameter, flag in zip(self.parameters.values(), self._flags, strict=True):
            parameter.requires_grad_(flag)

    @cached_property
    def _group_numbers(self) -> list[list[int]]:
        numbers = [{id(p): n for n, (_, members) in enumerate(groups) for p in members} for groups in self._groups]
        return [[each.get(id(p), _NOT_IN_OPTIMIZER) for p in self.parameters.values()] for each in numbers]

    @cached_property
    def _signature(self) -> _Signature:
        shapes = ascii([(name, list(parameter.shape)) for name, parameter in self.parameters.items()])
        kinds = [type(optimizer).__name__ for optimizer in self.optimizers]
        return zlib.crc32(shapes.encode()), self._flags, list(zip(kinds, self._group_numbers, strict=True))


def _identity(optimizers: Sequence[Optimizer]) -> list[Any]:
    return [
        (id(optimizer), [(id(group), list(map(id, group["params"]))) for group in optimizer.param_groups])
        for optimizer in optimizers
    ]


def _role(position: int, flags: list[bool], optimizers: list[tuple[str, list[int]]]) -> str:
    places = [f"group {numbers[position]} of {kind}" for kind, numbers in optimizers if numbers[position] >= 0]
    return f"{'trainable' if flags[position] else 'frozen'} and in {' and '.join(places) or 'no optimizer'}"


def carry_state_by_name(old: Layout, new: Layout) -> None:
    """Move optimizer state from each replaced parameter to the one that now has its name."""
    for name, parameter in new.parameters.items():
        replaced = old.parameters.get(name, parameter)
        for optimizer in new.optimizers:
            if replaced is not parameter and replaced in optimizer.state:
                state = optimizer.state.pop(replaced)
                if replaced.shape == parameter.shape:
                    optimizer.state.setdefault(parameter, state)
