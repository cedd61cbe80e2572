"""What every peer and seed node does for a newcomer: checks whether it can be called, and says who else is there.

Introductions need neither the DHT nor a wall clock, so neither can keep peers apart that have a live address.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from lightning_swarm.transport.addresses import host_of
from lightning_swarm.transport.auth.gate import OPEN_SECONDS, Gate
from lightning_swarm.transport.engine import NETWORK_ERRORS
from lightning_swarm.transport.frames import BadFrameError
from lightning_swarm.transport.names import identity_of, is_name
from lightning_swarm.transport.stream import Stream

MAX_LISTED_PEERS = 1024
REGISTRATION_SECONDS = 200.0
SAMPLE_BYTES = 1 << 16
_CALL_BACK_SECONDS = 2.0
_MAX_REQUEST_BYTES = 1 << 16
_MAX_SAMPLES = 1024


class Contact(msgspec.Struct, frozen=True, array_like=True):
    """A peer's name and addresses."""

    name: str
    addresses: list[str]


class CallBack(msgspec.Struct, frozen=True, array_like=True):
    """The result of a host's attempt to call its caller back, with the host's clock and whether it relays."""

    address: str
    """Where it tried to call back."""
    reachable: bool
    wall_time: float
    relays: bool


class PeerListing(msgspec.Struct, frozen=True, array_like=True):
    """The runs that a host knows of, and the peers of the run that was asked for."""

    run_ids: list[str]
    """Those that the host knows of, its own first."""
    contacts: Annotated[list[Contact], msgspec.Meta(max_length=2 * MAX_LISTED_PEERS)]


class Reception:
    """Both sides of three services that every peer offers: call-backs, peer listings and a speed test."""

    def __init__(self, gate: Gate, *, relays: bool) -> None:
        self._run_id: str | None = None
        self._members: Callable[[], list[str]] = list
        self._gate = gate
        self._relays = relays
        self._registered: dict[str, tuple[str, str, float]] = {}

    async def open(self) -> None:
        """Start offering the services."""
        await self._gate.serve("call-back", self._call_back)
        await self._gate.serve("guests", self._introduce)
        await self._gate.serve("speed", self._echo)

    def list_members(self, run_id: str, members: Callable[[], list[str]]) -> None:
        """Name this peer's own run, whose members it lists to newcomers from now on."""
        self._run_id, self._members = run_id, members

    async def ask_to_call_back(self, host: str, port: int) -> CallBack:
        """Ask a host to connect to `port` at the address that it sees this peer at."""
        return await self._ask(host, "call-back", port, CallBack)

    async def register(self, host: str, run_id: str, contact: Contact | None) -> PeerListing:
        """Register with a host, and return its listing. Without a `contact`, withdraw and only look."""
        return await self._ask(host, "guests", (run_id, contact), PeerListing)

    async def measure_link(self, host: str, seconds: float) -> tuple[float, float]:
        """Return the round trip to a host in seconds, and the bytes a second that go there and back."""
        async with self._gate.call(host, "speed") as stream:

            async def echo(pieces: int, size: int) -> float:
                async def send() -> None:
                    for _ in range(pieces):
                        await stream.write(b"", bytes(size))

                async def receive() -> None:
                    for _ in range(pieces):
                        await stream.read()

                started = time.monotonic()
                await asyncio.wait_for(asyncio.gather(send(), receive()), 3 * OPEN_SECONDS)
                return time.monotonic() - started

            round_trip, pieces = min([await echo(1, 1) for _ in range(3)]), 1
            while (taken := await echo(pieces, SAMPLE_BYTES)) < seconds / 2 and 4 * pieces < _MAX_SAMPLES:
                pieces *= 2
        return round_trip, pieces * SAMPLE_BYTES / max(taken - round_trip, taken / 2)

    async def _ask(self, host: str, service: str, request: object, kind: Any) -> Any:
        async with self._gate.call(host, service) as stream:
            await stream.send(request)
            return await asyncio.wait_for(stream.receive(kind), OPEN_SECONDS)

    async def _call_back(self, identity: str, stream: Stream) -> None:
        """Try a plain connection, as libp2p would reuse the caller's own, and only to the caller's address."""
        port = await stream.receive(Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)], _MAX_REQUEST_BYTES)
        connections = [str(each.addrs[0]) for each in await self._gate.daemon.list_peers() if each.peer_id == identity]
        seen_at = next((each for each in connections if each.startswith("/ip") and "circuit" not in each), "")
        reachable = False
        if seen_at and port:
            with contextlib.suppress(*NETWORK_ERRORS):
                _, writer = await asyncio.wait_for(asyncio.open_connection(host_of(seen_at), port), _CALL_BACK_SECONDS)
                writer.close()
                reachable = True
        address = "/".join([*seen_at.split("/")[:3], "tcp", str(port)]) if seen_at else ""
        await answer(stream, CallBack(address, reachable, time.time(), self._relays))

    async def _introduce(self, identity: str, stream: Stream) -> None:
        run_id, contact = await stream.receive(tuple[str, Contact | None], _MAX_REQUEST_BYTES)
        now = time.monotonic()
        self._registered.pop(identity, None)
        self._registered = dict([item for item in self._registered.items() if item[1][2] > now][1 - MAX_LISTED_PEERS :])
        if contact:
            if not is_name(contact.name) or identity_of(contact.name) != identity:
                raise BadFrameError("a name that is not its own")
            self._registered[identity] = run_id, contact.name, now + REGISTRATION_SECONDS
            self._gate.note(identity, contact.addresses)
        names = {name for run, name, _ in self._registered.values() if run == run_id}
        names.update(self._members()[:MAX_LISTED_PEERS] if run_id == self._run_id else ())
        contacts = [Contact(name, self._gate.address_book.get(identity_of(name), [])) for name in sorted(names)]
        run_ids = [self._run_id] if self._run_id is not None else sorted({run for run, *_ in self._registered.values()})
        await answer(stream, PeerListing(run_ids, contacts))

    async def _echo(self, identity: str, stream: Stream) -> None:
        for _ in range(_MAX_SAMPLES):
            await stream.write(b"", (await stream.read(SAMPLE_BYTES))[1])


async def answer(stream: Stream, value: object) -> None:
    """Send a last value, and wait until the caller hangs up."""
    await stream.send(value)
    await asyncio.wait_for(stream.read(0), OPEN_SECONDS)  # Until the caller hangs up, as closing may discard bytes.
