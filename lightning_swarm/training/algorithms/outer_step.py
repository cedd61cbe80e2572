"""DiLoCo's outer step: Nesterov momentum on the mean of the peers' differences from the shared weights."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

# From trials, which docs/algorithms.md describes.
_FULL_SPAN = 25
_FULL_LR, _FULL_MOMENTUM, _SPARSE_LR, _FULL_KEEP = 0.7, 0.6, 2.0, 0.5


@dataclass(frozen=True)
class OuterRates:
    """The hyperparameters of one outer step."""

    lr: float
    momentum: float
    keep: float
    """The part that a peer keeps of its progress since it sent its difference."""


def choose_rates(steps: int, samples: Collection[float], *, sparse: bool) -> OuterRates:
    """Return the default rates. Momentum grows with the local steps, and one peer gets the plain mean."""
    squares = sum(each * each for each in sorted(samples))
    crowd = min(1.0, sum(sorted(samples)) ** 2 / squares - 1) if squares else 0.0
    strength, keep = crowd * min(1.0, (steps - 1) / (_FULL_SPAN - 1)), 1 + (_FULL_KEEP - 1) * crowd
    if sparse:
        return OuterRates(1 + (_SPARSE_LR - 1) * crowd, 0.0, keep)
    return OuterRates(1 + (_FULL_LR - 1) * strength, _FULL_MOMENTUM * strength, keep)


def outer_step(shared: Tensor, velocity: Tensor, difference: Tensor, rates: OuterRates) -> None:
    """Update `shared` and `velocity`, using up `difference`. Nothing is fused, so any hardware gives the same bits."""
    velocity.mul_(rates.momentum).add_(difference)
    shared.sub_(difference.add_(velocity * rates.momentum).mul_(rates.lr))
