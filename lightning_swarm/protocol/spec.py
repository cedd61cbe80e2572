"""What peers must have in common to form one swarm, and how to tell them where they differ."""

import zlib
from dataclasses import dataclass
from typing import Any

import msgspec

from lightning_swarm.errors import SwarmMismatchError, printable
from lightning_swarm.protocol.messages import PROTOCOL_VERSION

_MAX_PACKED_BYTES = 64 << 20


def pack(value: object) -> bytes:
    """Write a description compactly."""
    return zlib.compress(msgspec.msgpack.encode(value))


def unpack(data: bytes, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(zlib.decompressobj().decompress(data, _MAX_PACKED_BYTES), type=kind)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError):
        raise SwarmMismatchError("A peer sent a description that cannot be read. Use one version everywhere.") from None


@dataclass(frozen=True)
class Spec:
    facts: dict[str, str]

    @property
    def _all_facts(self) -> dict[str, str]:
        return {"the lightning-swarm protocol": f"version {PROTOCOL_VERSION}", **self.facts}

    def encode(self) -> bytes:
        return pack(self._all_facts)

    def difference(self, encoded: bytes, where: str) -> str:
        ours = self._all_facts
        try:
            theirs = unpack(encoded, dict[str, str])
        except SwarmMismatchError:
            return "it runs another version of lightning-swarm"
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                here, there = ours.get(name, "missing"), theirs.get(name, "missing")
                return printable(f"{name} is {here} here, but {there} {where}", 500)
        return "the model's tensors are in another order"

    def refusal(self, encoded: bytes) -> SwarmMismatchError:
        return SwarmMismatchError(
            f"This peer cannot join the swarm: {self.difference(encoded, 'in the swarm')}. "
            "Use the same model and settings on every peer, or another run_id to train apart."
        )
