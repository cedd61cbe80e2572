"""DiLoCo's shared weights, which all peers agree on while each module's own weights move between merges."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightning_swarm.training.algorithms.outer_step import OuterRates, outer_step
from lightning_swarm.training.names import named_parameters, plain_keys, plain_name
from lightning_swarm.training.state.reconcile import digests


class SharedWeights:
    """Keeps the shared weights and the outer momentum on the host, and computes with one tensor at a time.

    It holds nothing for a parameter whose shared value is the module's.
    """

    def __init__(self, module: Module, *, vectors_on_host: bool) -> None:
        self._module = module
        self._vectors_on_host = vectors_on_host
        self._moving: set[Parameter] = set()
        """The parameters trained since the last pseudo-gradient was taken."""
        self._shared: dict[Parameter, Tensor] = {}
        self._sent: dict[Parameter, Tensor] = {}
        """The local weights at the time of the pseudo-gradient that is being exchanged."""
        self._velocity: dict[Parameter, Tensor] = {}

    @property
    def diverged(self) -> bool:
        """Whether the module's weights may differ from the shared ones."""
        return bool(self._shared)

    def track(self, parameters: Iterable[Parameter]) -> None:
        """Copy the shared values of parameters that are about to be trained locally."""
        self._moving.update(parameters)
        for parameter in self._moving - self._shared.keys():
            self._shared[parameter] = self._copy(parameter)

    def moved(self) -> tuple[list[Parameter], bytes]:
        """Return the parameters of the next pseudo-gradient, and a mask of them among all of the module's."""
        everyone = list(self._module.parameters())
        return [each for each in everyone if each in self._moving], bytes(each in self._moving for each in everyone)

    def digest(self, parameters: list[Parameter]) -> int:
        """Return a checksum of these parameters' shared values."""
        return sum(digests(self._shared[parameter].to(parameter.device) for parameter in parameters))

    def new_vector(self, parameters: list[Parameter], dtype: torch.dtype) -> Tensor:
        """Allocate a flat vector with room for these parameters."""
        device = "cpu" if self._vectors_on_host or not parameters else parameters[0].device
        return torch.empty(sum(parameter.numel() for parameter in parameters), dtype=dtype, device=device)

    def take_difference(self, parameters: list[Parameter], dtype: torch.dtype) -> Tensor:
        """Return the pseudo-gradient: the shared weights less the local ones, as a flat vector."""
        vector = self.new_vector(parameters, dtype)
        for parameter, part in _parts(parameters, vector):
            self._sent[parameter] = self._copy(parameter)
            part.copy_(self._shared[parameter]).sub_(parameter.detach().to(part.device))
        self._moving = set()
        return vector

    def merge(self, parameters: list[Parameter], mean: Tensor, rates: OuterRates) -> None:
        """Apply the outer step for the swarm's mean pseudo-gradient, and rebase the module on the result."""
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
        """Set the module to the shared weights, plus the fraction `keep` of its progress since it last sent."""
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
        """Reset the outer momentum."""
        self._velocity = {}

    @contextlib.contextmanager
    def in_module(self) -> Iterator[None]:
        """Put the shared weights into the module within the context, and its own back afterwards."""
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
        """Return the outer momentum and the names of the locally trained parameters, but no weights."""
        named = named_parameters(self._module).items()
        return {
            "velocity": {name: self._velocity[each] for name, each in named if each in self._velocity},
            "moving": [name for name, each in named if each in self._moving],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a `state_dict`, and take the weights that the module holds as the shared ones."""
        named, velocity = named_parameters(self._module), plain_keys(state["velocity"])
        self.settle(keep_own=True)
        self._moving = {named[name] for name in map(plain_name, state["moving"]) if name in named}
        self._velocity = {
            named[name]: values.to("cpu", copy=True) for name, values in velocity.items() if name in named
        }

    def _copy(self, parameter: Parameter) -> Tensor:
        return parameter.detach().to("cpu", copy=True)


def _parts(parameters: list[Parameter], vector: Tensor) -> Iterator[tuple[Parameter, Tensor]]:
    for parameter, part in zip(parameters, vector.split([each.numel() for each in parameters]), strict=True):
        yield parameter, part.view(parameter.shape)
