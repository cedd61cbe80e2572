"""The adapter to Lightning: its hooks, loops, devices and checkpoints.

It serves `lightning.pytorch` and `pytorch_lightning` alike. So only `strategy.py` and `lightning_swarm.pl` import
either at run time, and the other modules take Lightning's classes from the package of the Trainer at hand.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_swarm.strategy.strategy import SwarmStrategy

__all__ = ["SwarmStrategy"]


def __getattr__(name: str) -> Any:
    if name != "SwarmStrategy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightning_swarm.strategy.strategy import SwarmStrategy

    return SwarmStrategy
