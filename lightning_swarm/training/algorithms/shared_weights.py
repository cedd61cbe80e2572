"""The weights that peers agree on under DiLoCo, beside a module whose own move on between merges."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightning_swarm.training.algorithms.outer_step import OuterRates, outer_step
from lightning_swarm.training.state.reconcile import digests


class SharedWeights:
    """Keeps the shared weights and the outer momentum on the host, and computes with one tensor at a time.

    It holds nothing for a parameter whose shared value is the module's.
    """

    def __init__(self, module: Module, *, vectors_on_host: bool) -> None:
        self._module = module
        self._vectors_on_host = vectors_on_host
        self._moving: set[Parameter] = set()
        """Trained since the last difference was taken."""
        self._shared: dict[Parameter, Tensor] = {}
        self._sent: dict[Parameter, Tensor] = {}
        """The local values whose difference is on its way."""
        self._velocity: dict[Parameter, Tensor] = {}

    @property
    def diverged(self) -> bool:
        """Whether the module's weights may differ from the shared ones."""
        return bool(self._shared)

    def track(self, parameters: Iterable[Parameter]) -> None:
        """Call this before the parameters move."""
        self._moving.update(parameters)
        for parameter in self._moving - self._shared.keys():
            self._shared[parameter] = self._copy(parameter)

    def moved(self) -> tuple[list[Parameter], bytes]:
        """The parameters of the next difference, and a byte for each of the module's that says if it is one."""
        everyone = list(self._module.parameters())
        return [each for each in everyone if each in self._moving], bytes(each in self._moving for each in everyone)

    def digest(self, parameters: list[Parameter]) -> int:
        return sum(digests(self._shared[parameter].to(parameter.device) for parameter in parameters))

    def new_vector(self, parameters: list[Parameter], dtype: torch.dtype) -> Tensor:
        device = "cpu" if self._vectors_on_host or not parameters else parameters[0].device
        return torch.empty(sum(parameter.numel() for parameter in parameters), dtype=dtype, device=device)

    def take_difference(self, parameters: list[Parameter], dtype: torch.dtype) -> Tensor:
        vector = self.new_vector(parameters, dtype)
        for parameter, part in _parts(parameters, vector):
            self._sent[parameter] = self._copy(parameter)
            part.copy_(self._shared[parameter]).sub_(parameter.detach().to(part.device))
        self._moving = set()
        return vector

    def merge(self, parameters: list[Parameter], mean: Tensor, rates: OuterRates) -> None:
        self._velocity = {each: self._velocity[each] for each in parameters if each in self._velocity}
        for parameter, part in _parts(parameters, mean):
            if parameter not in self._shared:
                self._shared[parameter] = self._copy(parameter)
            if parameter not in self._velocity:
                self._velocity[parameter] = torch.zeros_like(part, device="cpu")
            if parameter not in self._sent:
                self._sent[parameter] = self._shared[parameter].clone()
            shared, velocity = self._shared[parameter].to(part.device), self._velocity[parameter].to(part.device)
            outer_step(shared, velocity, part, rates)
            self._shared[parameter].copy_(shared)
            self._velocity[parameter].copy_(velocity)
        self.rebase(rates.keep)

    def rebase(self, keep: float) -> None:
        """Put the module on the shared weights, plus a part of the progress that it has not sent."""
        for parameter, sent in self._sent.items():
            local = parameter.data
            progress = local.sub_(sent.to(local.device)).mul_(keep) if keep else local.zero_()
            progress.add_(self._shared[parameter].to(local.device))
        self._sent = {}
        self._shared = {each: shared for each, shared in self._shared.items() if each in self._moving}

    def settle(self, *, keep_own: bool = False) -> None:
        """Leave the shared weights in the module. Until the next `track`, whatever it holds counts as shared."""
        for parameter, shared in {} if keep_own else self._shared.items():
            parameter.data.copy_(shared)
        self._shared, self._sent, self._moving = {}, {}, set()

    def forget_velocity(self) -> None:
        self._velocity = {}

    @contextlib.contextmanager
    def in_module(self) -> Iterator[None]:
        # Through `.data`, which autograd does not notice: this may happen between a forward and a backward pass.
        own = {parameter: self._copy(parameter) for parameter in self._shared}
        for parameter, shared in self._shared.items():
            parameter.data.copy_(shared)
        try:
            yield
        finally:
            for parameter, values in own.items():
                parameter.data.copy_(values)

    def state_dict(self) -> dict[str, Any]:
        """What goes with the shared weights themselves."""
        named = list(self._module.named_parameters())
        return {
            "velocity": {name: self._velocity[each] for name, each in named if each in self._velocity},
            "moving": [name for name, each in named if each in self._moving],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The module holds the shared weights."""
        named = dict(self._module.named_parameters())
        self.settle(keep_own=True)
        self._moving = {named[name] for name in state["moving"] if name in named}
        self._velocity = {
            named[name]: values.to("cpu", copy=True) for name, values in state["velocity"].items() if name in named
        }

    def _copy(self, parameter: Parameter) -> Tensor:
        return parameter.detach().to("cpu", copy=True)


def _parts(parameters: list[Parameter], vector: Tensor) -> Iterator[tuple[Parameter, Tensor]]:
    for parameter, part in zip(parameters, vector.split([each.numel() for each in parameters]), strict=True):
        yield parameter, part.view(parameter.shape)
