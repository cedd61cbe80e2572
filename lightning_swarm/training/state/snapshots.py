"""Capturing the whole training state on a member, and loading it on a joiner."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_swarm.errors import log, printable
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.names import renamed_for
from lightning_swarm.training.state import serialization, weights
from lightning_swarm.training.state.training_state import TrainingState

State = dict[str, Any]

# No optimizer keeps anywhere near this much for a weight, so a larger download is refused before it is allocated.
_MAX_BYTES_PER_VALUE = 128
_MAX_OTHER_BYTES = 256 << 20


class Snapshots:
    """Turns the weights, the optimizers and the loop's own state into arrays of bytes, and back."""

    def __init__(self, loop: TrainingLoop, state: TrainingState) -> None:
        self._loop = loop
        self._state = state
        self._told_of: set[str] = set()

    @property
    def max_bytes(self) -> int:
        """A size that no snapshot or vector of this model exceeds."""
        models = self._loop.module, self._loop.derived_models()
        values = sum(tensor.numel() for model in models for tensor in [*model.parameters(), *model.buffers()])
        return _MAX_BYTES_PER_VALUE * values + _MAX_OTHER_BYTES

    def frozen_digests(self) -> list[bytes]:
        """Return the digests of the frozen tensors that this peer holds, and need not be sent."""
        return list(weights.frozen_digests(self._loop.module).values())

    def capture(self, have: Collection[bytes]) -> list[np.ndarray]:
        """Copy the state, less the frozen tensors whose digests are in `have`."""
        with self._loop.saving(), self._state.shared.in_module():
            blobs, left_out = serialization.flatten(self._read(have))
        for key in set(left_out) - self._told_of:
            self._told_of.add(key)
            log.warning(
                f"Swarm: the state entry {printable(key)} is neither data nor tensors, so joiners keep their own."
            )
        return blobs

    def load(self, snapshot: State, *, reconfigure: bool) -> None:
        """Load everything but the clock. With `reconfigure`, the loop builds its optimizers anew first."""
        weights.load_weights(self._loop.module, snapshot["weights"])
        self._state.shared.load_state_dict(snapshot["outer"])
        self._state.optimizers.restore(snapshot["optimization"], snapshot, reconfigure=reconfigure)
        for key, model in self._loop.derived_models().items():
            if key in snapshot["derived_models"]:
                model.load_state_dict(renamed_for(model, snapshot["derived_models"][key]))
        self._loop.load_state_dict(snapshot["loop"])

    def _read(self, have: Collection[bytes]) -> State:
        state = self._state
        return {
            "clock": asdict(state.clock),
            "weights": weights.read_weights(self._loop.module, have),
            "outer": state.shared.state_dict(),
            "optimization": state.optimizers.describe(),
            **state.optimizers.states(),
            "derived_models": {key: model.state_dict() for key, model in self._loop.derived_models().items()},
            "loop": self._loop.state_dict(),
        }
