"""The adapter to Lightning: its hooks, loops, devices and checkpoints."""

from lightning_swarm.strategy.strategy import SwarmStrategy

__all__ = ["SwarmStrategy"]
