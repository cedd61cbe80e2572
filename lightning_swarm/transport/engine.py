"""The one place that imports hivemind, undoing what that import does to the whole process."""

import asyncio
import contextlib
import logging
import multiprocessing
import sys
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

import torch.multiprocessing

_sharing_strategy = torch.multiprocessing.get_sharing_strategy()
_start_method = multiprocessing.get_start_method(allow_none=True)
_warning_level_name = logging.getLevelName(logging.WARNING)
with warnings.catch_warnings():
    from hivemind import compression
    from hivemind.compression import CompressionBase
    from hivemind.dht.node import DHTNode
    from hivemind.dht.validation import DHTRecord, RecordValidatorBase
    from hivemind.p2p import P2P, P2PDaemonError, P2PHandlerError, PeerID
    from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, raise_if_failed, read_pbmsg_safe, write_pbmsg
    from hivemind.proto import p2pd_pb2
    from hivemind.utils import get_dht_time
    from hivemind.utils.multiaddr import Multiaddr
torch.multiprocessing.set_sharing_strategy(_sharing_strategy)
multiprocessing.set_start_method(_start_method, force=True)
logging.addLevelName(logging.WARNING, _warning_level_name)

__all__ = [
    "NETWORK_ERRORS",
    "CompressionBase",
    "DHTNode",
    "DHTRecord",
    "Daemon",
    "Multiaddr",
    "P2PDaemonError",
    "PeerID",
    "RecordValidatorBase",
    "RelayDaemon",
    "compression",
    "get_dht_time",
]

NETWORK_ERRORS = (OSError, EOFError, asyncio.TimeoutError, ControlFailure, P2PDaemonError, P2PHandlerError)

_IN_OWN_SESSION = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"

_RELAY_STARTS = 60
# From libp2p's circuit relay v2: a request for a reservation, and the limit of 1 << 62 bytes as its answer spells it.
_HOP_PROTOCOL = "/libp2p/circuit/relay/0.2.0/hop"
_RESERVE = b"\x02\x08\x00"
_OUR_DATA_LIMIT = b"\x80" * 8 + b"\x40"


class Daemon(P2P):
    """hivemind's libp2p daemon, kept out of the terminal's process group.

    Ctrl-C would otherwise end it before this peer has said goodbye. It still exits when its parent dies.
    """

    flags: ClassVar[dict[str, object]] = {"relayService": False, "relayDiscovery": False}

    def _make_process_args(self, *args: Any, **kwargs: Any) -> list[str]:
        return [sys.executable, "-ISc", _IN_OWN_SESSION, *P2P._make_process_args(*args, **kwargs, **self.flags)]

    async def connect(self, peer: PeerID, addresses: Iterable[Multiaddr], seconds: int = 60) -> None:
        """Dial a peer, and have the daemon give up after `seconds`, which hivemind's own call cannot."""
        dial = p2pd_pb2.ConnectRequest(peer=peer.to_bytes(), addrs=[a.to_bytes() for a in addresses], timeout=seconds)
        reader, writer = await self._client.control.daemon_connector.open_connection()
        with contextlib.closing(writer):
            await write_pbmsg(writer, p2pd_pb2.Request(type=p2pd_pb2.Request.CONNECT, connect=dial))
            await read_pbmsg_safe(reader, response := p2pd_pb2.Response())
        raise_if_failed(response)

    async def disconnect(self, peer: PeerID) -> None:
        """Close every connection to a peer."""
        await self._client.disconnect(peer)

    async def exited(self) -> None:
        """Wait until the daemon's process has ended."""
        await self._child.wait()


class RelayDaemon(Daemon):
    """Passes bytes between peers that cannot accept connections. The stock limits would cut a run's streams."""

    flags: ClassVar[dict[str, object]] = {
        "relayDataLimit": 1 << 62,
        "relayTimeLimit": "8760h",
        "relayMaxCircuits": 128,
        "relayBufferSize": 1 << 18,
    }

    def _make_process_args(self, *args: Any, **kwargs: Any) -> list[str]:
        return ["env", "GOMAXPROCS=1", *super()._make_process_args(*args, **kwargs)]

    @classmethod
    async def create(cls, *, host_maddrs: list[str], **options: Any) -> "RelayDaemon":
        """Start daemons until one relays with our limits.

        The daemon also starts a relay that stops at 128 kB, and the later of the two answers. On one thread that is
        nearly always ours.
        """
        for _ in range(_RELAY_STARTS):
            daemon = await super().create(host_maddrs=host_maddrs, force_reachability="public", **options)
            own = host_maddrs if options.get("announce_maddrs") else map(str, daemon._visible_maddrs)
            if await daemon._has_our_limits([Multiaddr(each.replace("0.0.0.0", "127.0.0.1")) for each in own]):
                return daemon
            await daemon.shutdown()
        raise P2PDaemonError(f"its relay came up with the stock limits {_RELAY_STARTS} times")

    async def _has_our_limits(self, addresses: list[Multiaddr]) -> bool:
        probe = await Daemon.create(no_listen=True, nat_port_map=False, auto_nat=False, dht_mode="client")
        try:
            await probe.connect(self.peer_id, addresses)
            _, reader, writer = await probe.call_binary_stream_handler(self.peer_id, _HOP_PROTOCOL)
            writer.write(_RESERVE)
            reservation = await reader.read()
            writer.close()
            return _OUR_DATA_LIMIT in reservation
        finally:
            await probe.shutdown()
