"""The whole training state, on its way from a member to a joiner."""

import copy
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, Timer
from torch.nn import Module, ModuleDict

from lightning_swarm.errors import log, printable
from lightning_swarm.strategy.fit import Fit
from lightning_swarm.training.rounds import Rounds
from lightning_swarm.training.state import serialization, weights

State = dict[str, Any]

# No optimizer keeps anywhere near this much for a weight, so a larger download is refused before it is allocated.
_MAX_BYTES_PER_VALUE = 128
_MAX_OTHER_BYTES = 256 << 20


def callback_models(trainer: Any) -> ModuleDict:
    """Models that callbacks hold, such as a moving average of the weights. Their `state_dict` leaves those out."""
    own = set(trainer.lightning_module.modules())
    return ModuleDict(
        {
            f"{callback.state_key} {name}".replace(".", " "): value
            for callback in trainer.callbacks
            for name, value in vars(callback).items()
            if isinstance(value, Module) and value not in own
        }
    )


def max_state_bytes(trainer: Any) -> int:
    models = trainer.lightning_module, callback_models(trainer)
    values = sum(tensor.numel() for model in models for tensor in [*model.parameters(), *model.buffers()])
    return _MAX_BYTES_PER_VALUE * values + _MAX_OTHER_BYTES


class Snapshots:
    def __init__(self, fit: Fit, rounds: Rounds) -> None:
        self._trainer = fit.loops.trainer
        self._module = self._trainer.lightning_module
        self._clock = fit.clock
        self._optimization = fit.optimization
        self._shared = fit.shared
        self._rounds = rounds
        self._told_of: set[str] = set()

    def capture(self, have: Collection[bytes]) -> list[np.ndarray]:
        with self._shared.in_module():
            blobs, left_out = serialization.flatten(self._state(have))
        for key in set(left_out) - self._told_of:
            self._told_of.add(key)
            log.warning(
                f"Swarm: the state entry {printable(key)} is neither data nor tensors, so joiners keep their own."
            )
        return blobs

    def download(self) -> State | None:
        """None if no member has the state any longer."""
        replica = self._rounds.replica
        blobs: list[np.ndarray] = []

        def fetch() -> list[int] | None:
            snapshot = self._rounds.swarm.download(list(weights.frozen_digests(self._module).values()))
            blobs.extend(snapshot.blobs if snapshot else ())
            return None if snapshot is None else [blob.size for blob in blobs]

        sizes = replica.on_rank_zero(fetch)
        if sizes is None:
            return None
        blobs = blobs or [np.empty(size, np.uint8) for size in sizes]
        replica.broadcast(map(torch.from_numpy, blobs))
        return serialization.unflatten(blobs)

    def load(self, state: State, *, reconfigure: bool) -> None:
        weights.load_weights(self._module, state["weights"])
        self._shared.load_state_dict(state["outer"])
        self._optimization.restore(state["optimization"], state, reconfigure=reconfigure)
        for key, model in callback_models(self._trainer).items():
            if key in state["callback_models"]:
                model.load_state_dict(state["callback_models"][key])
        for key, callback in self._shared_callbacks().items():
            if state["callbacks"].get(key):
                # A copy, since callbacks keep and change what they are given, and the state may be loaded again.
                callback.load_state_dict(callback.state_dict() | copy.deepcopy(state["callbacks"][key]))

    def _state(self, have: Collection[bytes]) -> State:
        return {
            "clock": asdict(self._clock),
            "weights": weights.read_weights(self._module, have),
            "outer": self._shared.state_dict(),
            "optimization": self._optimization.describe(),
            **self._optimization.states(),
            "callback_models": {key: each.state_dict() for key, each in callback_models(self._trainer).items()},
            "callbacks": {key: callback.state_dict() for key, callback in self._shared_callbacks().items()},
        }

    def _shared_callbacks(self) -> dict[str, Callback]:
        """Checkpoint paths and elapsed time belong to one machine."""
        return {each.state_key: each for each in self._trainer.callbacks if not isinstance(each, Checkpoint | Timer)}
