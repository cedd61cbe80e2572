"""A name identifies one connection of a peer to a swarm: whether it is a client, its start time, and its libp2p id.

The least name coordinates, which is the oldest peer that accepts connections. Any order would be correct.
"""

import re
import time

from lightning_swarm.errors import printable

_NAME = re.compile(r"[01][0-9a-f]{13}-[1-9A-HJ-NP-Za-km-z]{32,64}")


def new_name(identity: str, *, client: bool) -> str:
    """Return a name for a peer that connects now."""
    return f"{client:d}{time.time_ns() // 1000 % 16**13:013x}-{identity}"


def is_name(text: str) -> bool:
    """Return whether text from another peer is a well-formed name."""
    return _NAME.fullmatch(text) is not None


def is_client(name: str) -> bool:
    """Return whether the named peer cannot accept connections."""
    return name.startswith("1")


def birth_of(name: str) -> str:
    """Return the part of a name that differs each time a peer connects."""
    return name.partition("-")[0]


def identity_of(name: str) -> str:
    """Return the libp2p id in a name."""
    return name.partition("-")[2]


def short_name(name: str) -> str:
    """Return the six characters by which logs and monitors call a peer."""
    return printable(name[-6:])
