"""Logged values on their way into a round's sums, and back out as one value for the whole swarm."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

LOSS = ""
"""The loss that `training_step` returns travels among the logged values, under a name that nobody logs."""
_SUM, _WEIGHT, _MARK = "s", "w", "m"


class Means:
    """Values stay on their device until `sums`, so that logging costs no host synchronization in a batch."""

    def __init__(self) -> None:
        self._values: list[Tensor] = []
        self._labels: list[tuple[str, float | None]] = []
        self._marks: list[str] = []

    def add(self, name: str, value: Tensor, weight: float | None) -> None:
        """Values without a weight are added up, not averaged."""
        self._values.append(value.reshape(()) if value.ndim else value)
        self._labels.append((name, weight))

    def mark(self, text: str) -> None:
        """Have a short text reach every member with the round's result."""
        self._marks.append(_MARK + text)

    def sums(self) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float, dict.fromkeys(self._marks, 0.0))
        if self._values:
            device = self._values[0].device
            values = torch.stack([each if each.device == device else each.to(device) for each in self._values]).tolist()
            for (name, weight), value in zip(self._labels, values, strict=True):
                sums[_SUM + name] += value if weight is None else value * weight
                if weight is not None:
                    sums[_WEIGHT + name] += weight
        return dict(sums)


def read_means(sums: Mapping[str, float]) -> dict[str, float]:
    weights = {key[1:]: value for key, value in sums.items() if key.startswith(_WEIGHT)}
    totals = {key[1:]: value for key, value in sums.items() if key.startswith(_SUM)}
    return {name: total / weights.get(name, 1.0) for name, total in totals.items() if weights.get(name) != 0}


def read_marks(sums: Mapping[str, float]) -> list[str]:
    return [key[1:] for key in sums if key.startswith(_MARK)]
