"""What reaches the Trainer's loggers."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_swarm.patches import Patches


class ExtraFigures:
    """Figures that join the next row that Lightning logs. Callbacks do not see them."""

    def __init__(self, trainer: Trainer, patches: Patches, for_step: Callable[[], Mapping[str, float]]) -> None:
        """`for_step` is asked whenever Lightning logs a training step."""
        self._trainer = trainer
        self._for_step = for_step
        self._pending: dict[str, Tensor] = {}
        if trainer.loggers:
            patches.wrap(trainer._logger_connector, "update_train_step_metrics", self._log_step)
            patches.wrap(trainer._logger_connector, "log_metrics", self._log)

    def add(self, figures: Mapping[str, float]) -> None:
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


def claim_log_folder(logger: Any) -> None:
    """Peers that start together in one folder would all pick the same version, and write into each other's logs."""
    while getattr(logger, "_version", "") is None and "://" not in str(logger.root_dir):
        try:
            os.makedirs(logger.log_dir)
        except FileExistsError:
            logger._version = None
