"""What is measured."""

from dataclasses import dataclass

BATCH_SIZE = 32
MLP_269K = (784, 256, 256, 10)
MLP_1M = (784, 1000, 250, 10)
MLP_100M = (784, *[4000] * 7, 10)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    contenders: tuple[str, ...]
    widths: tuple[int, ...]
    target: int
    steps: int
    sleeps: tuple[float, ...]
    """For each peer, the seconds of sleep in a batch, which stand for an accelerator's compute time."""
    warm_up: int = 10
    pinned: bool = False

    @property
    def peers(self) -> int:
        return len(self.sleeps)

    @property
    def batches_each(self) -> int:
        """For contenders that give every peer the same share."""
        return self.target // BATCH_SIZE // self.peers


_ALL = ("swarm", "ddp", "torchft", "hivemind")
SCENARIOS = {
    "lone-1M": Scenario(contenders=("swarm", "plain"), widths=MLP_1M, target=256, steps=300, sleeps=(0,)),
    "lone-100M": Scenario(contenders=("swarm", "plain"), widths=MLP_100M, target=128, steps=6, warm_up=1, sleeps=(0,)),
    "equal": Scenario(contenders=(*_ALL, "limit"), widths=MLP_269K, target=256, steps=60, sleeps=(0.02, 0.02)),
    "uneven": Scenario(
        contenders=(*_ALL, "limit"), widths=MLP_269K, target=512, steps=14, warm_up=3, sleeps=(0.02, 0.08)
    ),
    "real-compute": Scenario(contenders=_ALL, widths=MLP_1M, target=2048, steps=40, sleeps=(0, 0), pinned=True),
    "large": Scenario(
        contenders=("swarm", "stream", "ddp", "hivemind"), widths=MLP_100M, target=64, steps=5, warm_up=2, sleeps=(0, 0)
    ),
}
