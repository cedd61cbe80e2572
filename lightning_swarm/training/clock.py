"""The one clock that all peers of a run share."""

import math
from dataclasses import dataclass


@dataclass
class Clock:
    """The run's step, epoch and sample counts."""

    step: int = 0
    epoch: int = 0
    position: int = 0
    """The steps taken in this epoch."""
    samples: int = 0
    """The samples in all steps so far."""
    samples_per_epoch: int | None = None
    steps_per_epoch: int | None = None
    """None if epochs have no end."""

    @property
    def in_last_step_of_epoch(self) -> bool:
        """Whether the open step ends an epoch."""
        return self.position + 1 == self.steps_per_epoch

    def tick(self, samples: int) -> None:
        """Count a step, after which the run has `samples` in all."""
        self.step += 1
        self.position += 1
        self.samples = samples
        self._roll_over()

    def set_epoch_length(self, samples: int | None, target_batch_size: int, limit: int | float) -> None:
        """Derive an epoch's steps from its samples. `limit` shortens it to a number of steps, or a fraction."""
        steps = None if samples is None else math.ceil(samples / target_batch_size)
        if isinstance(limit, int):
            steps = min(limit, steps or limit)
        elif steps is not None:
            steps = max(1, int(steps * limit))
        elif limit != 1.0:
            raise ValueError(
                f"limit_train_batches={limit} is a fraction of an epoch whose length is unknown. "
                "Set samples_per_epoch, or give a whole number of steps."
            )
        self.samples_per_epoch, self.steps_per_epoch = samples, steps
        self._roll_over()

    def _roll_over(self) -> None:
        if self.steps_per_epoch is not None and self.position >= self.steps_per_epoch:
            self.epoch, self.position = self.epoch + 1, 0
