"""Checking and taking apart multiaddrs."""

import ipaddress

from lightning_swarm.transport.engine import Multiaddr, PeerID

LOOPBACK = "/ip4/127.0.0.1/tcp/0"


def split_peer_address(address: str) -> tuple[PeerID, Multiaddr]:
    """Return who an address leads to, and where."""
    location, _, peer = address.rpartition("/p2p/")
    return PeerID.from_base58(peer), Multiaddr(location)


def is_valid(address: str, *, names_peer: bool) -> bool:
    try:
        protocols = [protocol.name for protocol in Multiaddr(address).protocols()]
    except Exception:  # The parser lets its codecs' own errors through.
        return False
    return len(protocols) >= 2 + names_peer and (protocols[-1] == "p2p") == names_peer


def is_loopback(address: str) -> bool:
    _, kind, host, *_ = address.split("/")
    return ipaddress.ip_address(host).is_loopback if kind in ("ip4", "ip6") else host == "localhost"
