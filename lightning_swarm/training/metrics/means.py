"""Logged values on their way into a round's report, and back out as one value for the whole swarm."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_swarm.protocol.messages import LOSS, Total
from lightning_swarm.protocol.reports import add_totals

__all__ = ["LOSS", "Means", "read_means"]


class Means:
    """Collects scalars. They stay on their device until `totals`, so that logging costs no synchronization."""

    def __init__(self) -> None:
        self._values: list[Tensor] = []
        self._labels: list[tuple[str, float | None]] = []

    def add(self, name: str, value: Tensor, weight: float | None) -> None:
        """Add a value to a weighted mean. Values without a weight are summed, not averaged."""
        self._values.append(value.reshape(()) if value.ndim else value)
        self._labels.append((name, weight))

    def totals(self) -> dict[str, Total]:
        """Read all values from the device at once, and add them up by name."""
        if not self._values:
            return {}
        device = self._values[0].device
        values = torch.stack([each if each.device == device else each.to(device) for each in self._values]).tolist()
        return add_totals(
            {name: Total(value if weight is None else value * weight, weight)}
            for (name, weight), value in zip(self._labels, values, strict=True)
        )


def read_means(totals: Mapping[str, Total]) -> dict[str, float]:
    """Return the mean of each total that has a weight, and the sum of each that has none."""
    return {name: total.sum / (total.weight or 1.0) for name, total in totals.items() if total.weight != 0}
