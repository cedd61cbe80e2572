"""Makes this process send what no healthy peer would."""

from typing import Any

from msgspec.structs import replace

from lightning_swarm.protocol.member import Contribution
from lightning_swarm.training.gradients.encoder import VectorEncoder


def spoil(factor: float = 1.0, lie: bool = False, **fields: object) -> None:
    """Scale each update after the peer's own checks. With `lie`, it declares the norm that the update had."""
    encode = VectorEncoder.encode

    def faulty(self: VectorEncoder, report: Any, vector: Any, **options: Any) -> Contribution:
        if vector is None:
            return encode(self, report, vector, **options)
        honest, spoilt = (
            encode(self, report, vector, **options),
            encode(self, report, vector * factor, **options),
        )
        return Contribution(replace((honest if lie else spoilt).report, **fields), spoilt.vector)

    VectorEncoder.encode = faulty
