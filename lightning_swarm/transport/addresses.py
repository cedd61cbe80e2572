"""Checking and taking apart multiaddrs."""

import ipaddress
from collections.abc import Iterable
from typing import Any

from lightning_swarm.errors import printable
from lightning_swarm.transport.engine import Multiaddr, PeerID

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
EVERYWHERE = "/ip4/0.0.0.0/tcp/0"
INVITE_PREFIX = "swarm1_"
_CIRCUIT = "/p2p-circuit"
_P2P_CODE = b"\xa5\x03"


def split_peer_address(address: str) -> tuple[PeerID, Multiaddr]:
    """Return the identity that an address leads to, and its location."""
    location, _, peer = address.rpartition("/p2p/")
    if not location.endswith(_CIRCUIT):
        return PeerID.from_base58(peer), Multiaddr(location)
    # hivemind would write the relay's identity as a CID, which its daemon cannot read.
    relay, where = split_peer_address(location.removesuffix(_CIRCUIT))
    through = _P2P_CODE + bytes([len(relay.to_bytes())]) + relay.to_bytes()
    return PeerID.from_base58(peer), Multiaddr(where.to_bytes() + through + Multiaddr(_CIRCUIT).to_bytes())


def is_valid(address: str, *, names_peer: bool) -> bool:
    """Return whether an address is well formed, and ends in an identity exactly if `names_peer`."""
    try:
        protocols = [protocol.name for protocol in Multiaddr(address).protocols()]
        if names_peer:
            split_peer_address(address)
    except Exception:  # The parser lets its codecs' own errors through.
        return False
    return len(protocols) >= 2 + names_peer and (protocols[-1] == "p2p") == names_peer


def read_addresses(name: str, value: Any, *, names_peer: bool) -> list[str]:
    """Parse and check what a user gave for the option `name`: a list, or text with commas or spaces."""
    many = isinstance(value, list | tuple | set)
    items: Iterable[Any] = value if many else [] if value is None else [value]
    words = [word for item in items for word in str(item).replace(",", " ").split()]
    # Lists as Python prints them, and the older name of /p2p/.
    found = [word.strip("[]'\"").rstrip("/").replace("/ipfs/", "/p2p/") or word for word in words]
    for address in found:
        if INVITE_PREFIX in address:
            raise ValueError(f"{name} holds an invite, and not an address. Set the variable SWARM_INVITE to it.")
        if not is_valid(address, names_peer=names_peer):
            example = "/ip4/127.0.0.1/tcp/31337" + "/p2p/Qm..." * names_peer
            source = ", as another peer prints when it starts" * names_peer
            raise ValueError(
                f"{name} holds {printable(repr(address))}, which is not an address like {example}{source}."
            )
    return found


def read_announced(value: Any) -> list[str]:
    """Parse and check `announce_maddrs`."""
    announced = read_addresses("announce_maddrs", value, names_peer=False)
    if any(address.endswith("/0") for address in announced):
        raise ValueError(f"announce_maddrs must be addresses with the port that others call, not 0: {announced}.")
    return announced


def host_of(address: str) -> str:
    """Return an address's IP address or host name."""
    return address.split("/")[2]


def place_of(address: str) -> str:
    """Return `host:port` for an address. Accepts any text."""
    return ":".join(address.split("/")[2:5:2])


def is_loopback(address: str) -> bool:
    """Return whether only this machine can reach an address."""
    return ipaddress.ip_address(host_of(address)).is_loopback if _is_ip(address) else host_of(address) == "localhost"


def is_public(address: str) -> bool:
    """Return whether an address is a global IP address, or a host name other than localhost."""
    return ipaddress.ip_address(host_of(address)).is_global if _is_ip(address) else not is_loopback(address)


def _is_ip(address: str) -> bool:
    return address.startswith(("/ip4/", "/ip6/"))
