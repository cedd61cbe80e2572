"""The strategy for scripts and libraries that `import lightning`."""

from lightning.pytorch.strategies import DDPStrategy

from lightning_swarm.strategy.base import SwarmStrategyBase


class SwarmStrategy(SwarmStrategyBase, DDPStrategy):
    __doc__ = SwarmStrategyBase.__doc__
