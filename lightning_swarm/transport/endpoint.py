"""One daemon and one DHT node: a presence on the network, and the directory of a run's peers."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_swarm.errors import SwarmError, SwarmTimeoutError, printable
from lightning_swarm.transport.addresses import split_peer_address
from lightning_swarm.transport.engine import NETWORK_ERRORS, Daemon, DHTNode, P2PDaemonError, get_dht_time

# Long, because records expire by wall time and clocks differ. A stale record costs one failed dial.
RECORD_SECONDS = 900.0
_DIAL_SECONDS = 5.0


@dataclass
class Identity:
    """What lets a peer come back under the same address, as in a second `fit`."""

    key: bytes = field(default=b"", repr=False)
    listen_on: list[str] = field(default_factory=list)


class Endpoint:
    daemon: Daemon

    def __init__(self, host_maddrs: Sequence[str], initial_peers: Sequence[str], identity: Identity) -> None:
        self.addresses: list[str] = []
        self._host_maddrs = host_maddrs
        self._initial_peers = initial_peers
        self._identity = identity
        self._cleanup = contextlib.AsyncExitStack()

    async def open(self, timeout: float) -> None:
        await self._start_daemon()
        self._dht = await DHTNode.create(p2p=self.daemon)
        deadline = time.monotonic() + timeout
        while self._initial_peers and not await self.greet_initial_peers():
            if time.monotonic() > deadline:
                raise SwarmTimeoutError(
                    f"None of initial_peers answered within {timeout:g} s: {', '.join(self._initial_peers)}. "
                    "Check that one of them is running and that this is the address it printed, which is new at "
                    "every start. To wait longer, raise network.connect_timeout."
                )
            await asyncio.sleep(0.25)

    @property
    def initial_identities(self) -> list[str]:
        return [str(split_peer_address(address)[0]) for address in self._initial_peers]

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def greet_initial_peers(self) -> bool:
        """Enter the DHT through whichever initial peer answers first."""
        for greeting in asyncio.as_completed([self._greet(address) for address in self._initial_peers]):
            if await greeting:
                await self._dht.find_nearest_nodes([self._dht.node_id])
                return True
        return False

    async def publish(self, key: str, subkey: str, value: str | None) -> None:
        await self._dht.store(f"lightning-swarm/{key}", value, get_dht_time() + RECORD_SECONDS, subkey=subkey)

    async def look_up(self, key: str) -> list[str]:
        found = await self._dht.get(f"lightning-swarm/{key}", latest=True)
        if found is None or not isinstance(found.value, dict):
            return []
        values = (getattr(record, "value", None) for record in found.value.values())
        return [value for value in values if isinstance(value, str)]

    async def _greet(self, address: str) -> bool:
        peer, location = split_peer_address(address)
        try:
            await asyncio.wait_for(self.daemon.connect(peer, location), _DIAL_SECONDS)
        except (*NETWORK_ERRORS, asyncio.TimeoutError):
            return False
        node_id = await self._dht.protocol.call_ping(peer)
        if node_id is not None:
            await self._dht.protocol.update_routing_table(node_id, peer)
        return node_id is not None

    async def _start_daemon(self) -> None:
        listen_on = self._identity.listen_on or self._host_maddrs
        with tempfile.TemporaryDirectory() as folder:
            key_file = Path(folder, "key")
            if self._identity.key:
                key_file.write_bytes(self._identity.key)
            else:
                Daemon.generate_identity(str(key_file))
                self._identity.key = key_file.read_bytes()
            try:
                self.daemon = await Daemon.create(
                    host_maddrs=listen_on, identity_path=str(key_file), nat_port_map=False, startup_timeout=60
                )
            except P2PDaemonError as error:
                raise SwarmError(
                    f"Cannot listen on {', '.join(listen_on)}. Check that host_maddrs names an address of this "
                    f"machine and a free port (0 picks one). hivemind says: {printable(error)}"
                ) from None
        self._cleanup.push_async_callback(self.daemon.shutdown)
        self.addresses = [str(address) for address in await self.daemon.get_visible_maddrs()]
        self._identity.listen_on = [str(split_peer_address(address)[1]) for address in self.addresses]
