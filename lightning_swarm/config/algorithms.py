"""The algorithms that users choose from, each with its own settings."""

from dataclasses import dataclass
from numbers import Real

from lightning_swarm.config import checks
from lightning_swarm.exchange.compressors import COMPRESSIONS


@dataclass(frozen=True)
class Exact:
    """Every step waits for the swarm's mean gradient."""

    first_overlapped_step = None
    steps_per_round = 1

    def __str__(self) -> str:
        return "exact"


@dataclass(frozen=True)
class Delayed:
    """Every step applies the mean gradient of the step before, which has travelled meanwhile."""

    first_overlapped_step = 0
    steps_per_round = 1

    def __str__(self) -> str:
        return "delayed"


@dataclass(frozen=True)
class DiLoCo:
    """For slow links: peers take steps on their own samples, and merge their progress while they go on.

    Args:
        sync_every: The steps between two merges. Peers also merge before validation, and when an epoch or the run ends.
        warmup_steps: This many steps at the start are exact ones.
        compression: How differences travel: as for grad_compression, or "sparse", which sends only the largest 2%.
            None is fp32.
        outer_lr: The rate of the step on the mean difference. Unset, it follows from sync_every and the peers.
        outer_momentum: That step's momentum. Unset, it follows from them too.
    """

    sync_every: int = 10
    warmup_steps: int = 0
    compression: str | None = "4bit"
    outer_lr: float | None = None
    outer_momentum: float | None = None

    def __post_init__(self) -> None:
        compression = self.compression.strip().lower() if isinstance(self.compression, str) else self.compression
        if compression not in (None, *COMPRESSIONS):
            raise checks.bad_value("compression", f"None, {', '.join(map(repr, COMPRESSIONS))}", self.compression)
        lr, momentum = self.outer_lr, self.outer_momentum
        if momentum is not None and not (isinstance(momentum, Real) and 0 <= momentum < 1):
            raise checks.bad_value("outer_momentum", "a number from 0 to below 1", momentum)
        checks.store(
            self,
            sync_every=checks.count("sync_every", self.sync_every),
            warmup_steps=checks.count("warmup_steps", self.warmup_steps, minimum=0),
            compression=compression,
            outer_lr=None if lr is None else checks.positive("outer_lr", lr),
            outer_momentum=None if momentum is None else float(momentum),
        )

    @property
    def first_overlapped_step(self) -> int:
        """The first step after which training goes on while a round is under way."""
        return self.warmup_steps

    @property
    def steps_per_round(self) -> int:
        """The steps that such a round covers."""
        return self.sync_every


AlgorithmConfig = Exact | Delayed | DiLoCo
