"""A module's weights and buffers, for a joiner. Frozen tensors that the joiner already holds are not sent."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from lightning_swarm.errors import SwarmMismatchError
from lightning_swarm.optimizer.tree import as_bytes
from lightning_swarm.swarm.spec import Spec
from lightning_swarm.swarm.staging import copy_in_pieces, to_host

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
    weights["rest"] = _not_parameters(module)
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
            copy_in_pieces(parameter.detach(), weights["parameters"][name])
    state = module.state_dict()
    state.update(weights["rest"])
    module.load_state_dict(state, strict=False)


def _not_parameters(module: Module) -> dict[str, Any]:
    return {
        name: value for name, value in module.state_dict(keep_vars=True).items() if not isinstance(value, Parameter)
    }
