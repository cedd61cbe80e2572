"""What is measured."""

from dataclasses import dataclass, field
from typing import Any

MLP_269K = (784, 256, 256, 10)
MLP_1M = (784, 1000, 250, 10)
MLP_100M = (784, *[4000] * 7, 10)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    target: int
    steps: int
    sleeps: tuple[float, ...]
    """For each peer, the seconds of sleep in a batch, which stand for an accelerator's compute time."""
    contenders: tuple[str, ...] = ()
    widths: tuple[int, ...] = MLP_269K
    task: str | None = None
    """If set, that is trained in place of an MLP, and its held-out loss is measured."""
    lr_factor: float = 1.0
    seed: int = 0
    batch_size: int = 32
    warm_up: int = 10
    """Further steps at the start, which are not timed."""
    pinned: bool = False
    mbit: float | None = None
    round_trip: float = 0.0
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By contender."""

    @property
    def peers(self) -> int:
        return len(self.sleeps)

    @property
    def batches_each(self) -> int:
        """For contenders that give every peer the same share."""
        return self.target // self.batch_size // self.peers


_ALL = ("swarm", "ddp", "torchft", "hivemind")
SCENARIOS = {
    "lone-1M": Scenario(contenders=("swarm", "plain"), widths=MLP_1M, target=256, steps=300, sleeps=(0,)),
    "lone-100M": Scenario(contenders=("swarm", "plain"), widths=MLP_100M, target=128, steps=6, warm_up=1, sleeps=(0,)),
    "equal": Scenario(contenders=(*_ALL, "limit"), target=256, steps=60, sleeps=(0.02, 0.02)),
    "uneven": Scenario(contenders=(*_ALL, "limit"), target=512, steps=14, warm_up=3, sleeps=(0.02, 0.08)),
    "real-compute": Scenario(contenders=_ALL, widths=MLP_1M, target=2048, steps=40, sleeps=(0, 0), pinned=True),
    "large": Scenario(
        contenders=("swarm", "stream", "ddp", "hivemind"),
        widths=MLP_100M,
        target=64,
        steps=5,
        warm_up=2,
        sleeps=(0, 0),
        # Below this, its rounds find no group, and it steps on local gradients.
        options={"hivemind": {"matchmaking_time": 1.0}},
    ),
    "slow-link": Scenario(
        contenders=("swarm", "ddp-fp32", "ddp-fp16", "ddp-powersgd", "torchft", "hivemind"),
        target=512,
        steps=6,
        warm_up=3,
        sleeps=(0.02,) * 4,
        mbit=20,
        options={
            "swarm": {"grad_compression": "4bit", "steps": 30},
            "ddp-powersgd": {"steps": 30},
            "hivemind": {"matchmaking_time": 0.5, "fp16": True},
        },
    ),
}
