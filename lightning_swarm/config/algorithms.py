"""The choice between exact steps, delayed steps and DiLoCo."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from lightning_swarm.config import checks
from lightning_swarm.training.algorithms.diloco import MergeRecipe

Compression = Literal["4bit", "8bit", "fp16", "sparse"]
_COMPRESSIONS = ("4bit", "8bit", "fp16", "sparse")


@dataclass(frozen=True)
class DiLoCo:
    """For slow links: peers take steps on their own samples, and merge their progress while they go on.

    Args:
        sync_every: The steps between two merges. Peers also merge before validation, and when an epoch or the run ends.
        warmup_steps: This many steps at the start are exact ones.
        compression: How differences travel. None is fp32, and "sparse" sends only the largest 2%.
        outer_lr: The rate of the step on the mean difference. Unset, it follows from sync_every and the peers.
        outer_momentum: That step's momentum. Unset, it follows from them too.
    """

    sync_every: int = 10
    warmup_steps: int = 0
    compression: Compression | None = "4bit"
    outer_lr: float | None = None
    outer_momentum: float | None = None

    def __post_init__(self) -> None:
        compression = self.compression.strip().lower() if isinstance(self.compression, str) else self.compression
        if compression not in (None, *_COMPRESSIONS):
            raise checks.bad_value("compression", f"None, {', '.join(map(repr, _COMPRESSIONS))}", self.compression)
        lr, momentum = self.outer_lr, self.outer_momentum
        if lr is not None and not (isinstance(lr, Real) and 0 < lr < math.inf):
            raise checks.bad_value("outer_lr", "a number above 0", lr)
        if momentum is not None and not (isinstance(momentum, Real) and 0 <= momentum < 1):
            raise checks.bad_value("outer_momentum", "a number from 0 to below 1", momentum)
        checks.store(
            self,
            sync_every=checks.count("sync_every", self.sync_every),
            warmup_steps=checks.count("warmup_steps", self.warmup_steps, minimum=0),
            compression=compression,
            outer_lr=None if lr is None else float(lr),
            outer_momentum=None if momentum is None else float(momentum),
        )

    @property
    def recipe(self) -> MergeRecipe:
        return MergeRecipe(
            first_step=self.warmup_steps,
            span=self.sync_every,
            codec=self.compression or "none",
            lr=self.outer_lr,
            momentum=self.outer_momentum,
        )


def choose_algorithm(given: Any, *, local_updates: bool, delayed: bool, grad_codec: str) -> DiLoCo | None:
    if given is not None and not isinstance(given, DiLoCo | Mapping):
        raise checks.bad_value("algorithm", "None, for exact gradient averaging, or DiLoCo(...)", given)
    if given is None:
        plain_averaging = DiLoCo(1, 0, None if grad_codec == "none" else grad_codec, 1.0, 0.0)  # type: ignore[arg-type]
        algorithm = plain_averaging if local_updates else None
    else:
        algorithm = checks.options("algorithm", given, DiLoCo)
        if local_updates:
            raise ValueError("use_local_updates is one setting of DiLoCo. Give either that or algorithm.")
        if grad_codec != "none" and not algorithm.warmup_steps:
            raise ValueError(
                "Under DiLoCo, grad_compression serves only the warm-up, and warmup_steps is 0. "
                "Leave it out. DiLoCo's own compression is 4-bit by default."
            )
    if algorithm and delayed and not local_updates:
        raise ValueError(
            "DiLoCo overlaps its exchange already. Leave out delay_grad_averaging and delay_optimizer_step."
        )
    return algorithm
