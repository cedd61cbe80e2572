"""A module's weights and buffers, for a joiner or a visitor. Frozen tensors that a joiner holds are not sent."""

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
from lightning_swarm.training.state.serialization import as_bytes

_HASH_BYTES = 16 << 20


def describe_tensors(module: Module) -> dict[str, str]:
    """What two models must have in common."""
    return {
        f"the model's {name}": f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor)
    }


def frozen_digests(module: Module) -> dict[str, bytes]:
    digests = {}
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            digest = hashlib.sha256(ascii(name).encode())
            for piece in as_bytes(parameter).split(_HASH_BYTES):
                digest.update(to_host(piece, copy=False).data)
            digests[name] = digest.digest()
    return digests


def read_weights(module: Module, have: Collection[bytes]) -> dict[str, Any]:
    """A tied tensor stands once, under its first name."""
    # Parameters that a user's `state_dict` leaves out have to agree too.
    weights: dict[str, Any] = {"parameters": dict(module.named_parameters())}
    weights["tensors"] = describe_tensors(module)
    state, names = module.state_dict(keep_vars=True), {id(each): name for name, each in module.named_parameters()}
    weights["rest"] = {key: value for key, value in state.items() if id(value) not in names}
    # What it takes to write the `state_dict` without the module.
    weights["sources"] = {key: names.get(id(value)) for key, value in state.items()}
    weights["versions"] = getattr(state, "_metadata", None)
    for name, digest in frozen_digests(module).items() if have else ():
        if digest in have:
            del weights["parameters"][name]
    return weights


def load_weights(module: Module, weights: Mapping[str, Any]) -> None:
    own = describe_tensors(module)
    if own != weights["tensors"]:
        difference = Spec(own).difference(Spec(weights["tensors"]).encode(), "in the swarm")
        raise SwarmMismatchError(
            f"The swarm's model has changed its tensors during the run, as pruning does: {difference}. "
            "Such a run cannot be joined later. Make the change before training, or start all peers together."
        )
    for name, parameter in module.named_parameters():
        if name in weights["parameters"]:
            parameter.detach().copy_(weights["parameters"][name])
    state = module.state_dict()
    state.update(weights["rest"])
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
    """The positions of the blobs that hold a part of what `serialization.unflatten` made of them."""
    positions = {blob.ctypes.data: position for position, blob in enumerate(blobs) if blob.size}

    def walk(value: Any) -> Iterator[int]:
        if isinstance(value, Tensor | np.ndarray) and (tensor := torch.as_tensor(value)).numel():
            yield positions[tensor.data_ptr()]
        elif isinstance(value, dict | list | tuple | set):
            for item in value.items() if isinstance(value, dict) else value:
                yield from walk(item)

    return set(walk(part))
