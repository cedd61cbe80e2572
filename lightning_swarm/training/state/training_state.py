"""The state of a run that needs no network, and the entry that it adds to a checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lightning_swarm.config.algorithms import DiLoCo
from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmError, printable
from lightning_swarm.training.algorithms.shared_weights import SharedWeights
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.optim.tracker import OptimizerTracker

CHECKPOINT_KEY = "lightning_swarm"
CHECKPOINT_FORMAT = 1


class TrainingState:
    """The clock, the optimizers and the shared weights, beside the model itself."""

    def __init__(self, loop: TrainingLoop, settings: Settings, clock: Clock) -> None:
        self.clock = clock
        self.optimizers = OptimizerTracker(loop, settings)
        self.shared = SharedWeights(loop.module, vectors_on_host=settings.optimizer.offload_optimizer)
        self.data_position = 0
        """The batches of the current pass that had been drawn when the loaded checkpoint was saved."""
        self._loop = loop
        self._settings = settings

    @property
    def finished(self) -> bool:
        """Whether the clock has reached one of the loop's limits."""
        limits = (self.clock.step, self._loop.max_steps), (self.clock.epoch, self._loop.max_epochs)
        return any(limit is not None and value >= limit for value, limit in limits)

    def set_epoch_length(self, samples: int | None) -> None:
        """Make an epoch this many samples long. None means that epochs have no end."""
        self.clock.set_epoch_length(samples, self._settings.target_batch_size, self._loop.epoch_limit)

    def checkpoint_entry(self, data_position: int) -> dict[str, Any]:
        """Return what a checkpoint holds under `CHECKPOINT_KEY`."""
        entry = {
            "format": CHECKPOINT_FORMAT,
            "clock": asdict(self.clock),
            "data_position": data_position,
            "optimization": self.optimizers.describe(),
            "plateau_steps": [],
        }
        return entry | ({"outer": self.shared.state_dict()} if isinstance(self._settings.algorithm, DiLoCo) else {})

    def load_clock(self, entry: Mapping[str, Any]) -> None:
        """Load the part of a checkpoint's entry that has to be known before optimizers are built."""
        if entry.get("format") != CHECKPOINT_FORMAT:
            raise SwarmError(
                f"This checkpoint has format {printable(entry.get('format'))}, and this version of lightning-swarm "
                f"reads format {CHECKPOINT_FORMAT}. Upgrade lightning-swarm."
            )
        vars(self.clock).update(entry["clock"])
        self.data_position = entry["data_position"]

    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        """Restore the optimizers and schedulers from a checkpoint. The module holds its weights already."""
        entry = checkpoint[CHECKPOINT_KEY]
        self.optimizers.restore(entry["optimization"], checkpoint, reconfigure=False)
        if isinstance(self._settings.algorithm, DiLoCo) and (outer := entry.get("outer")):
            self.shared.load_state_dict(outer)
