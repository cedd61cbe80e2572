"""What the user has logged with `self.log`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_swarm.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LoggedValues:
    """Reads what the user has logged, and puts the swarm's values in its place."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self.trainer = trainer
        self._epoch = trainer.fit_loop.epoch_loop
        self._patches = patches
        self._seen: dict[str, Tensor] = {}

    def take_step_values(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield what `training_step` has just logged for the step: the name, the value, and whether to average it."""
        for result in self._epoch._results.values():
            meta, value = result.meta, result._forward_cache
            fresh = isinstance(value, Tensor) and value is not self._seen.get(meta.name)
            if fresh and meta.fx == "training_step" and meta.on_step and value.numel() == 1:
                if meta.name not in self._seen:
                    self._move_only_if_needed(result, value.device)
                self._seen[meta.name] = value
                if meta.is_mean_reduction or meta.is_sum_reduction:
                    yield meta.name, self._own_share(result, value), meta.is_mean_reduction

    def set_step_values(self, values: Mapping[str, float]) -> None:
        """Replace the values logged for the step with the swarm's, for callbacks, bars and loggers."""
        tensors = self._tensors(values)
        self.trainer._logger_connector._callback_metrics.update(tensors)
        for result in self._epoch._results.values():
            if result.meta.fx == "training_step" and result.meta.on_step and result.meta.name in tensors:
                result._forward_cache = self._seen[result.meta.name] = tensors[result.meta.name]

    def epoch_values(self) -> Iterator[tuple[str, Tensor, float | None]]:
        """Yield each scalar of `callback_metrics`, with its number of samples, or None for a sum over batches."""
        metrics, results = self.trainer.callback_metrics, dict(self._epoch_results())
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                result = results.get(name)
                if result is not None and result.meta.fx == "training_step" and result.meta.is_sum_reduction:
                    yield name, self._own_share(result, value), None
                else:
                    yield name, value, float(getattr(result, "cumulated_batch_size", 1))

    def epoch_metrics(self) -> dict[str, Metric]:
        """Return the torchmetrics objects behind `epoch_values`, which has to be read first."""
        results = self._epoch_results()
        return {name: result.value for name, result in results if not result.is_tensor and not result.has_reset}

    def set_epoch_values(self, values: Mapping[str, float]) -> None:
        """Replace the values logged for the epoch with the swarm's, for callbacks, bars and loggers."""
        connector, tensors = self.trainer._logger_connector, self._tensors(values)
        connector._callback_metrics.update(tensors)
        for name, result in self._epoch_results():
            result._computed = tensors.get(name, result._computed)
        for logged in (connector._logged_metrics, *self._epoch.val_loop._logged_outputs):
            logged.update({name: tensors[name] for name in logged.keys() & tensors.keys()})

    def _own_share(self, result: Any, value: Tensor) -> Tensor:
        """Return this rank's part of a value. With `sync_dist`, every rank holds the sum over all of them."""
        return value / self.trainer.world_size if result.meta.is_sum_reduction and result.meta.sync.should else value

    def _move_only_if_needed(self, result: Any, device: torch.device) -> None:
        """`self.log` searches all of a result's attributes for tensors to move, which is most of its time."""

        def to(move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal device
            if args == (device,):
                return result
            device = args[0] if args else kwargs.get("device", device)
            return move(*args, **kwargs)

        self._patches.wrap(result, "to", to)

    def _epoch_results(self) -> Iterator[tuple[str, Any]]:
        results = self.trainer._results
        if results is None:
            return
        for result in results.values():
            if result.meta.on_epoch and result._computed is not None:
                for name in results._forked_name(result, on_step=False):
                    yield name, result

    def _tensors(self, values: Mapping[str, float]) -> dict[str, Tensor]:
        return dict(
            zip(values, torch.tensor(list(values.values()), device=self.trainer.strategy.root_device), strict=True)
        )
