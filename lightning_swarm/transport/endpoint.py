"""This process's presence on the network."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import Awaitable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from lightning_swarm.errors import SwarmError, SwarmTimeoutError, log, printable
from lightning_swarm.transport.addresses import is_loopback, is_public, is_valid, split_peer_address
from lightning_swarm.transport.auth.access import SECRET_VARIABLE, Access
from lightning_swarm.transport.auth.admission import Admission
from lightning_swarm.transport.auth.gate import Gate, WrongSecretError
from lightning_swarm.transport.auth.identity import Identity, IdentityFile
from lightning_swarm.transport.auth.invite import INVITE_VARIABLE, Invite
from lightning_swarm.transport.engine import (
    NETWORK_ERRORS,
    Daemon,
    DHTNode,
    P2PDaemonError,
    PeerID,
    RelayDaemon,
    get_dht_time,
)
from lightning_swarm.transport.frames import BadFrameError
from lightning_swarm.transport.reception import CallBack, Reception

T = TypeVar("T")

# Long, because records expire by wall time and clocks differ. A stale record costs one failed dial.
RECORD_SECONDS = 900.0
_DHT_SECONDS = 5.0
_RECENT_PEERS = 8


class Endpoint:
    """Owns hivemind's daemon and a DHT node, and keeps its identity and port when the daemon restarts."""

    gate: Gate
    reception: Reception
    _dht: DHTNode

    def __init__(self, access: Access, identity: Identity) -> None:
        self.access = access
        self.addresses: list[str] = []
        self.is_client = bool(access.client_mode)
        self.call_back: CallBack | None = None
        """How the initial peer that answered sees this one. None if it is a stock DHT node."""
        self.called_back_by = ""
        self.hosts: list[str] = []
        """The identities of the initial peers."""
        self.refusers: set[str] = set()
        """The initial peers that have another secret."""
        self._identity = identity
        self._announced = access.announce_maddrs
        self._cleanup = contextlib.AsyncExitStack()

    @property
    def identity(self) -> str:
        """This peer's libp2p id."""
        return str(self.gate.daemon.peer_id)

    @property
    def has_secret(self) -> bool:
        """Whether the swarm is private."""
        return bool(self._secret)

    @property
    def made_secret(self) -> bool:
        """Whether this peer generated the secret, so that only it can tell the user the invite."""
        return self.has_secret and self._secret == self._identity.secret

    @property
    def useful_addresses(self) -> list[str]:
        """The addresses to give out: public ones first, and those on loopback only if there are no others."""
        beyond = [address for address in self.addresses if not is_loopback(address)]
        return sorted(beyond, key=is_public, reverse=True) or self.addresses

    def invite(self, run_id: str | None) -> str:
        """Return the invite through which others can join a run, or any run if `run_id` is None."""
        addresses = self.access.initial_peers if self.is_client else self.useful_addresses
        return Invite(addresses, run_id, self._secret).encode()

    async def open(self, timeout: float) -> None:
        """Start the daemon, and wait up to `timeout` seconds for an initial peer if there are any."""
        file = IdentityFile(Path(self.access.identity_file).expanduser()) if self.access.identity_file else None
        if file:
            self._identity = self._cleanup.enter_context(file.held())
        self._secret = self.access.secret(self._identity)
        self._admission = Admission(self._secret)
        self.gate = Gate(self._admission)
        self.reception = Reception(self.gate, relays=self.access.relay)
        await self._start()
        self._cleanup.push_async_callback(lambda: self.gate.daemon.shutdown())
        self._cleanup.push_async_callback(self.gate.close)
        await self.reception.open()
        if file:
            file.save(self._identity)
        by_host: dict[str, list[str]] = {}
        for address in self.access.initial_peers:
            by_host.setdefault(str(split_peer_address(address)[0]), []).append(address)
        by_host.pop(self.identity, None)  # A first peer with an identity file may be started with its own invite.
        for host, addresses in by_host.items():
            self.gate.note(host, addresses)
        self.hosts = list(by_host)
        if self.hosts:
            await self._enter(timeout)

    async def close(self) -> None:
        """Close all streams, stop the daemon and release the identity file."""
        await self._cleanup.aclose()

    async def restart(self) -> None:
        """Replace the daemon, with the same identity and port. Other peers see only a break in their streams."""
        await self.gate.daemon.shutdown()
        await self._start()
        await self.greet()

    async def greet(self) -> None:
        """Enter the DHT through whichever known peer answers first."""
        known = {*self.hosts, *list(self.gate.address_book)[-_RECENT_PEERS:]} - {self.identity}
        if await first_true(map(self._ping, known)):
            await _carefully(self._dht.find_nearest_nodes([self._dht.node_id]))

    async def publish(self, topic: str, value: object) -> None:
        """Store this peer's record under a topic in the DHT. A failure is ignored."""
        await _carefully(
            self._dht.store(self._key(topic), value, get_dht_time() + RECORD_SECONDS, subkey=self.identity)
        )

    async def look_up(self, topic: str) -> list[Any]:
        """Return every peer's record under a topic in the DHT."""
        found = await _carefully(self._dht.get(self._key(topic), latest=True))
        return [record.value for record in found.value.values()] if found and isinstance(found.value, dict) else []

    def _key(self, topic: str) -> bytes:
        return self._admission.prove("topic", ascii(topic))

    async def _enter(self, timeout: float) -> None:
        async def try_until_one_answers() -> None:
            while not await first_true(map(self.try_host, self.hosts)) and len(self.refusers) < len(self.hosts):
                await asyncio.sleep(0.25)

        try:
            await asyncio.wait_for(try_until_one_answers(), timeout)
        except asyncio.TimeoutError:
            raise SwarmTimeoutError(self._why_not_joined(timeout)) from None
        if self.refusers and not self.call_back:
            raise SwarmError(self._why_not_joined(timeout))
        await self.greet()
        if self.call_back:
            await self.adapt_to(self.call_back)

    async def adapt_to(self, call_back: CallBack) -> None:
        """Become a client, or announce the address at which a router forwards to this machine."""
        self.call_back = call_back
        if self.access.client_mode is not None or self._announced or self.access.relay:
            return
        own = [str(split_peer_address(address)[1]) for address in self.addresses]
        if not call_back.reachable:
            self.is_client = True
            await self.restart()
        elif call_back.address not in own and is_valid(call_back.address, names_peer=False):
            self._announced = [call_back.address, *own]
            await self.restart()

    async def request_call_back(self, host: str) -> CallBack | None:
        """Ask an initial peer whether it can call this one. None if it gives no answer."""
        try:
            port = 0 if self.is_client or self._announced else self._identity.port
            return await self.reception.ask_to_call_back(host, port)
        except WrongSecretError:
            self.refusers.add(host)
        except (*NETWORK_ERRORS, BadFrameError):
            pass
        return None

    async def try_host(self, host: str) -> bool:
        """Return whether an initial peer answers, and lets this one in."""
        if call_back := await self.request_call_back(host):
            self.call_back, self.called_back_by = call_back, host
        return call_back is not None or (host not in self.refusers and await self._ping(host))

    async def _ping(self, identity: str) -> bool:
        try:
            await self.gate.connect(identity)
        except NETWORK_ERRORS:
            return False
        peer = PeerID.from_base58(identity)
        node_id = await _carefully(self._dht.protocol.call_ping(peer))
        if node_id is not None:
            await self._dht.protocol.update_routing_table(node_id, peer)
        return node_id is not None

    def _why_not_joined(self, seconds: float) -> str:
        refused = [each for each in self.access.initial_peers if str(split_peer_address(each)[0]) in self.refusers]
        if refused:
            return (
                f"The peer at {', '.join(refused)} has another secret than this one. Start this peer with the "
                f"{INVITE_VARIABLE} that the first peer printed when it last started, or the same {SECRET_VARIABLE}."
            )
        return (
            f"None of initial_peers answered within {seconds:g} s: {', '.join(self.access.initial_peers)}. "
            "Check that one of them is running, that its firewall lets that port through, and that this is the address "
            "it printed, which is new at every start. To wait longer, raise network.connect_timeout."
        )

    async def _start(self) -> None:
        access, identity = self.access, self._identity
        listen_on = [re.sub(r"/tcp/0\b", f"/tcp/{identity.port}", address) for address in access.host_maddrs]
        options: dict[str, Any] = {"announce_maddrs": self._announced or None}
        if self.is_client:
            options = {
                "announce_maddrs": [f"{address}/p2p-circuit" for address in access.initial_peers],
                "dht_mode": "client",
                "force_reachability": "private",
                "use_auto_relay": True,
                "trusted_relays": access.initial_peers,
            }
        with tempfile.TemporaryDirectory() as folder:
            key_file = Path(folder, "key")
            if identity.key:
                key_file.write_bytes(identity.key)
            else:
                Daemon.generate_identity(str(key_file))
                identity.key = key_file.read_bytes()
            try:
                daemon = await (RelayDaemon if access.relay else Daemon).create(
                    host_maddrs=listen_on,
                    identity_path=str(key_file),
                    nat_port_map=False,
                    auto_nat=False,
                    startup_timeout=60,
                    **options,
                )
            except P2PDaemonError as error:
                raise SwarmError(
                    f"Cannot listen on {', '.join(listen_on)}. Check that host_maddrs names an address of this "
                    f"machine and a free port (0 picks one). hivemind says: {printable(error)}"
                ) from None
        await self.gate.use(daemon)
        self._dht = await DHTNode.create(p2p=daemon, client_mode=self.is_client, record_validator=self._admission)
        self.addresses = [str(address) for address in await daemon.get_visible_maddrs()]
        self.gate.note(self.identity, self.useful_addresses)
        if not options["announce_maddrs"] and (port := re.search(r"/tcp/(\d+)", " ".join(self.addresses))):
            identity.port = int(port[1])


async def first_true(attempts: Iterable[Awaitable[T]]) -> T | None:
    """Return the first result that is true. The other attempts go on, as a later connection is still of use."""
    for attempt in asyncio.as_completed(list(attempts)):
        if outcome := await attempt:
            return outcome
    return None


async def _carefully(request: Awaitable[T]) -> T | None:
    """Return a DHT request's result, or None on any error or timeout, as strangers answer such requests too."""
    try:
        return await asyncio.wait_for(request, _DHT_SECONDS)
    except Exception as error:
        log.debug("a DHT request failed: %r", error)
        return None
