"""A module's weights and buffers, for a joiner or for `pull`. Frozen tensors that a joiner holds are not sent."""

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from lightning_swarm.errors import SwarmError, SwarmMismatchError
from lightning_swarm.exchange.staging import to_host
from lightning_swarm.protocol.spec import Spec
from lightning_swarm.training.names import named_parameters, plain_keys, plain_name, renamed_for
from lightning_swarm.training.state.serialization import as_bytes

_HASH_BYTES = 16 << 20


def describe_tensors(module: Module) -> dict[str, str]:
    """Return the type and shape of each tensor, in which the models of all peers must agree."""
    return {
        f"the model's {plain_name(name)}": f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor)
    }


def frozen_digests(module: Module) -> dict[str, bytes]:
    """Return a hash of each frozen parameter, by name."""
    digests = {}
    for name, parameter in named_parameters(module).items():
        if not parameter.requires_grad:
            digest = hashlib.sha256(ascii(name).encode())
            for piece in as_bytes(parameter).split(_HASH_BYTES):
                digest.update(to_host(piece, copy=False).data)
            digests[name] = digest.digest()
    return digests


def read_weights(module: Module, have: Collection[bytes]) -> dict[str, Any]:
    """Collect the weights to send, less the frozen ones whose digests are in `have`. Tied ones are sent once."""
    # Parameters that a user's `state_dict` leaves out have to agree too.
    weights: dict[str, Any] = {"parameters": named_parameters(module), "tensors": describe_tensors(module)}
    own_state = module.state_dict(keep_vars=True)
    state, names = plain_keys(own_state), {id(each): name for name, each in weights["parameters"].items()}
    weights["rest"] = {key: value for key, value in state.items() if id(value) not in names}
    # What it takes to write the `state_dict` without the module.
    weights["sources"] = {key: names.get(id(value)) for key, value in state.items()}
    weights["versions"] = plain_keys(getattr(own_state, "_metadata", {})) or None
    for name, digest in frozen_digests(module).items() if have else ():
        if digest in have:
            del weights["parameters"][name]
    return weights


def load_weights(module: Module, weights: Mapping[str, Any]) -> None:
    """Copy what `read_weights` returned on another peer into the module."""
    own = describe_tensors(module)
    if own != weights["tensors"]:
        difference = Spec(own).difference(Spec(weights["tensors"]).encode(), "in the swarm")
        raise SwarmMismatchError(
            f"The swarm's model has changed its tensors during the run, as pruning does: {difference}. "
            "Such a run cannot be joined later. Make the change before training, or start all peers together."
        )
    for name, parameter in named_parameters(module).items():
        if name in weights["parameters"]:
            parameter.detach().copy_(weights["parameters"][name])
    state = module.state_dict()
    state.update(renamed_for(module, weights["rest"]))
    module.load_state_dict(state, strict=False)


def as_state_dict(weights: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the `state_dict` that `read_weights` saw, and the keys whose values could not travel."""
    state: Any = OrderedDict()
    try:
        for key, parameter in weights["sources"].items():
            if parameter is not None:
                state[key] = weights["parameters"][parameter]
            elif key in weights["rest"]:
                state[key] = weights["rest"][key]
        state._metadata = weights["versions"]
    except (LookupError, TypeError, AttributeError):
        raise SwarmError("A peer sent weights that cannot be read. Use one version everywhere.") from None
    return state, [str(key) for key in weights["sources"] if key not in state]


def blobs_under(part: Any, blobs: list[np.ndarray]) -> set[int]:
    """Return the positions of the blobs that hold `part`, a piece of what `serialization.unflatten` returned."""
    positions = {blob.ctypes.data: position for position, blob in enumerate(blobs) if blob.size}

    def walk(value: Any) -> Iterator[int]:
        if isinstance(value, Tensor | np.ndarray) and (tensor := torch.as_tensor(value)).numel():
            yield positions[tensor.data_ptr()]
        elif isinstance(value, dict | list | tuple | set):
            for item in value.items() if isinstance(value, dict) else value:
                yield from walk(item)

    return set(walk(part))
