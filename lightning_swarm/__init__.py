"""Train one PyTorch Lightning model on machines that differ in speed, come and go, and share only the internet."""

from lightning_swarm.errors import SwarmError, SwarmMismatchError, SwarmTimeoutError
from lightning_swarm.strategy.algorithms import DiLoCo
from lightning_swarm.strategy.changes import Change
from lightning_swarm.strategy.options import MemoryOptions, NetworkOptions, OptimizerOptions
from lightning_swarm.strategy.stats import SwarmStats
from lightning_swarm.strategy.strategy import SwarmStrategy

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
