"""Lightning's hooks: the clock, data, precision, devices and checkpoints."""

from lightning_swarm.config.algorithms import DiLoCo
from lightning_swarm.config.changes import Change
from lightning_swarm.config.options import MemoryOptions, NetworkOptions, OptimizerOptions
from lightning_swarm.strategy.strategy import SwarmStrategy
from lightning_swarm.telemetry.stats import SwarmStats

__all__ = ["Change", "DiLoCo", "MemoryOptions", "NetworkOptions", "OptimizerOptions", "SwarmStats", "SwarmStrategy"]
