"""Train one PyTorch Lightning model on machines that differ in speed, come and go, and share only the internet."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_swarm.errors import SwarmError, SwarmMismatchError, SwarmTimeoutError

if TYPE_CHECKING:
    from lightning_swarm.strategy import (
        Change,
        DiLoCo,
        MemoryOptions,
        NetworkOptions,
        OptimizerOptions,
        SwarmStats,
        SwarmStrategy,
    )

__all__ = [
    "Change",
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
    """Lightning takes seconds to import, which most commands need not wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("lightning_swarm.strategy"), name)


def __dir__() -> list[str]:
    return __all__
