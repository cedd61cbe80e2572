"""The strategy for scripts and libraries that `import pytorch_lightning`."""

from pytorch_lightning.strategies import DDPStrategy

from lightning_swarm.strategy.base import SwarmStrategyBase

__all__ = ["SwarmStrategy"]


# To mypy, the base derives from the DDPStrategy of lightning.pytorch.
class SwarmStrategy(SwarmStrategyBase, DDPStrategy):  # type: ignore[misc]
    """Trains one model together with other peers, under a Trainer of `pytorch_lightning`."""

    __doc__ = SwarmStrategyBase.__doc__  # So that `help` shows the options.
