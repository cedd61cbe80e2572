"""What peers must have in common to form one swarm, and how to tell them where they differ."""

import zlib
from dataclasses import dataclass
from typing import Any

import msgspec

from lightning_swarm.errors import SwarmMismatchError, printable
from lightning_swarm.protocol.messages import PROTOCOL_VERSION

_MAX_PACKED_BYTES = 64 << 20
# Every version writes this fact first and under this name, so that any two can tell each other apart.
_VERSION_FACT = "the lightning-swarm protocol"


def pack(value: object) -> bytes:
    """Encode and compress plain data."""
    return zlib.compress(msgspec.msgpack.encode(value))


def unpack(data: bytes, kind: Any) -> Any:
    """Decode what another peer has packed as the type `kind`, or raise `SwarmMismatchError`."""
    try:
        return msgspec.msgpack.decode(zlib.decompressobj().decompress(data, _MAX_PACKED_BYTES), type=kind)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError):
        raise SwarmMismatchError("A peer sent a description that cannot be read. Use one version everywhere.") from None


@dataclass(frozen=True)
class Spec:
    """The facts about the model and the settings that all members must agree on, by name."""

    facts: dict[str, str]

    @property
    def _all_facts(self) -> dict[str, str]:
        return {_VERSION_FACT: f"version {PROTOCOL_VERSION}", **self.facts}

    def encode(self) -> bytes:
        """Pack the facts and the protocol's version. Peers are compatible if these bytes are equal."""
        return pack(self._all_facts)

    def difference(self, encoded: bytes, where: str) -> str:
        """Describe the first fact in which another peer's spec differs. `where` says where that peer is."""
        ours, theirs = self._all_facts, _read_facts(encoded)
        if theirs is None:
            return "it runs another version of lightning-swarm"
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                here, there = ours.get(name, "missing"), theirs.get(name, "missing")
                return printable(f"{name} is {here} here, but {there} {where}", 500)
        return "the model's tensors are in another order"

    def refusal(self, encoded: bytes) -> SwarmMismatchError:
        """Return the error for a peer that cannot join a swarm with the spec `encoded`."""
        fix = "Use the same model and settings on every peer, or another run_id to train apart."
        if (_read_facts(encoded) or {}).get(_VERSION_FACT) != self._all_facts[_VERSION_FACT]:
            fix = "Install one version of lightning-swarm everywhere."
        return SwarmMismatchError(f"This peer cannot join the swarm: {self.difference(encoded, 'in the swarm')}. {fix}")


def _read_facts(encoded: bytes) -> dict[str, str] | None:
    try:
        return unpack(encoded, dict[str, str])
    except SwarmMismatchError:
        return None
