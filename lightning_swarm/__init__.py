"""Train one PyTorch model on machines that differ in speed, come and go, and share only the internet."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_swarm.errors import SwarmError, SwarmMismatchError, SwarmTimeoutError

if TYPE_CHECKING:
    from lightning_swarm.config.algorithms import DiLoCo
    from lightning_swarm.config.changes import Change
    from lightning_swarm.config.options import MemoryOptions, NetworkOptions, OptimizerOptions
    from lightning_swarm.strategy import SwarmStrategy
    from lightning_swarm.telemetry.stats import SwarmStats
    from lightning_swarm.training.collaborative import CollaborativeOptimizer

_HOMES = {
    "Change": "config.changes",
    "CollaborativeOptimizer": "training.collaborative",
    "DiLoCo": "config.algorithms",
    "MemoryOptions": "config.options",
    "NetworkOptions": "config.options",
    "OptimizerOptions": "config.options",
    "SwarmStats": "telemetry.stats",
    "SwarmStrategy": "strategy",
}
__all__ = [
    "Change",
    "CollaborativeOptimizer",
    "DiLoCo",
    "MemoryOptions",
    "NetworkOptions",
    "OptimizerOptions",
    "SwarmError",
    "SwarmMismatchError",
    "SwarmStats",
    "SwarmStrategy",
    "SwarmTimeoutError",
]


def __getattr__(name: str) -> Any:
    """Import a public name on first use. Lightning takes seconds to import, and most commands do not need it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
