"""What reaches the Trainer's loggers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_swarm.patches import Patches
from lightning_swarm.strategy._internals.packages import package_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class ExtraFigures:
    """Adds the swarm's figures to the next row that Lightning logs. Callbacks do not see them."""

    def __init__(self, trainer: Trainer, patches: Patches, for_step: Callable[[], Mapping[str, float]]) -> None:
        """`for_step` is asked whenever Lightning logs a training step."""
        self._trainer = trainer
        self._for_step = for_step
        self._pending: dict[str, Tensor] = {}
        if trainer.loggers:
            patches.wrap(trainer._logger_connector, "update_train_step_metrics", self._log_step)
            patches.wrap(trainer._logger_connector, "log_metrics", self._log)

    def add(self, figures: Mapping[str, float]) -> None:
        """Log these figures with the next row."""
        self._pending |= {
            name: torch.tensor(value, dtype=torch.float64, device="cpu") for name, value in figures.items()
        }

    def _log_step(self, log_step: Callable[[], None]) -> None:
        if self._trainer._logger_connector.should_update_logs:
            self.add(self._for_step())
        log_step()

    def _log(self, log: Callable[..., None], metrics: Mapping[str, Tensor], step: int | None = None) -> None:
        pending, self._pending = self._pending, {}
        log({**pending, **metrics}, step=step)


def claim_log_folders(trainer: Trainer) -> None:
    """Create the loggers' version folders now, or peers that start together in one folder would pick the same."""
    loggers = package_of(trainer).loggers
    for logger in trainer.loggers:
        if isinstance(logger, loggers.CSVLogger | loggers.TensorBoardLogger):
            while logger._version is None and "://" not in str(logger.root_dir):
                try:
                    os.makedirs(logger.log_dir)
                except FileExistsError:
                    logger._version = None
