"""The strategy for scripts and libraries that `import lightning`."""

from lightning.pytorch.strategies import DDPStrategy

from lightning_swarm.strategy.base import SwarmStrategyBase


class SwarmStrategy(SwarmStrategyBase, DDPStrategy):
    """Trains one model together with other peers, under a Trainer of `lightning.pytorch`."""

    __doc__ = SwarmStrategyBase.__doc__  # So that `help` shows the options.
