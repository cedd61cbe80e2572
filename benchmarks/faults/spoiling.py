"""Makes this process send what no healthy peer would."""

from typing import Any

from msgspec.structs import replace

from lightning_swarm.protocol.member import Offer
from lightning_swarm.training.gradients.encoder import Packer


def spoil(factor: float = 1.0, lie: bool = False, **fields: object) -> None:
    """Scale each update after the peer's own checks. With `lie`, it declares the length that the update had."""
    offer = Packer.offer

    def faulty(self: Packer, report: Any, vector: Any, **options: Any) -> Offer:
        if vector is None:
            return offer(self, report, vector, **options)
        honest, spoilt = offer(self, report, vector, **options), offer(self, report, vector * factor, **options)
        return Offer(replace((honest if lie else spoilt).report, **fields), spoilt.vector)

    Packer.offer = faulty
