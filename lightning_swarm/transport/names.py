"""A name is one life of a peer: whether it is a client, when it began, and its libp2p identity.

The least name coordinates, which is the oldest peer that accepts connections. Any order would be correct.
"""

import re
import time

from lightning_swarm.errors import printable

_NAME = re.compile(r"[01][0-9a-f]{13}-[1-9A-HJ-NP-Za-km-z]{32,64}")


def new_name(identity: str, *, client: bool) -> str:
    return f"{client:d}{time.time_ns() // 1000 % 16**13:013x}-{identity}"


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def is_client(name: str) -> bool:
    return name.startswith("1")


def birth_of(name: str) -> str:
    return name.partition("-")[0]


def identity_of(name: str) -> str:
    return name.partition("-")[2]


def short_name(name: str) -> str:
    return printable(name[-6:])
