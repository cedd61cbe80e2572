"""Every stream of this package is opened and accepted here, and carries nothing until both ends have proved the secret.

libp2p has authenticated both identities by then. A proof names them and the service, so it is worthless to anyone
else who sees it.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from lightning_swarm.errors import log, printable
from lightning_swarm.transport.addresses import is_public, is_valid, split_peer_address
from lightning_swarm.transport.auth.admission import PROOF_BYTES, Admission
from lightning_swarm.transport.engine import NETWORK_ERRORS, Daemon, PeerID
from lightning_swarm.transport.frames import BadFrameError
from lightning_swarm.transport.names import short_name
from lightning_swarm.transport.stream import Stream

Handler = Callable[[str, Stream], Awaitable[None]]
"""Gets the caller's identity."""

OPEN_SECONDS = 10.0
MAX_UNAUTHENTICATED_STREAMS = 256
MAX_STREAMS_PER_PEER = 32
# After a dial that has run into libp2p's own limit, of 5 or 15 s, it refuses that address for 5 s and up to 5 minutes
# more. One that is called off earlier leaves no such mark, so a partition heals at once.
_PRIVATE_DIAL_SECONDS, _PUBLIC_DIAL_SECONDS = 4, 9
_MAX_BOOK_ENTRIES = 1024
_MAX_ADDRESSES = 16


class WrongSecretError(ConnectionError):
    """The peer that was called has another secret."""


class Gate:
    """Opens and accepts authenticated streams to named services, and remembers peers' addresses."""

    daemon: Daemon

    def __init__(self, admission: Admission) -> None:
        self.address_book: dict[str, list[str]] = {}
        """Addresses by identity, the latest last. libp2p forgets them, as does a daemon that restarts."""
        self.turned_away = 0
        self._admission = admission
        self._handlers: dict[str, Handler] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._unauthenticated: dict[asyncio.Task[None], None] = {}
        self._streams: Counter[str] = Counter()

    async def use(self, daemon: Daemon) -> None:
        """Switch to a new daemon, and offer all services on it."""
        self.daemon = daemon
        for service, handler in self._handlers.items():
            await self.serve(service, handler)

    async def serve(self, service: str, handler: Handler) -> None:
        """Run `handler` for each stream to `service` whose caller proves the secret."""
        self._handlers[service] = handler
        await self.daemon.add_binary_stream_handler(_protocol(service), partial(self._accept, service))

    async def close(self) -> None:
        """Cancel the handlers of all accepted streams."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def note(self, identity: str, addresses: Sequence[str]) -> None:
        """Remember a peer's addresses, keeping only valid ones that end in its identity."""
        own = [each for each in addresses[:_MAX_ADDRESSES] if each.endswith(f"/p2p/{identity}")]
        if own and own != self.address_book.get(identity):
            self.address_book.pop(identity, None)
            self.address_book[identity] = [address for address in own if is_valid(address, names_peer=True)]
            if len(self.address_book) > _MAX_BOOK_ENTRIES:
                del self.address_book[next(iter(self.address_book))]

    async def connect(self, identity: str) -> None:
        """Dial a peer at its known addresses, unless it is connected."""
        addresses = self.address_book.get(identity, [])
        locations = [split_peer_address(address)[1] for address in addresses]
        seconds = _PUBLIC_DIAL_SECONDS if any(map(is_public, addresses)) else _PRIVATE_DIAL_SECONDS
        await asyncio.wait_for(self.daemon.connect(PeerID.from_base58(identity), locations, seconds), OPEN_SECONDS)

    async def disconnect(self, identity: str) -> None:
        """Close every connection to a peer. A failure is ignored."""
        with contextlib.suppress(*NETWORK_ERRORS):
            await self.daemon.disconnect(PeerID.from_base58(identity))

    @contextlib.asynccontextmanager
    async def call(self, identity: str, service: str) -> AsyncIterator[Stream]:
        """Open a stream to a peer's service, on which both sides have proved the secret."""
        own = str(self.daemon.peer_id)
        await self.connect(identity)
        opening = self.daemon.call_binary_stream_handler(PeerID.from_base58(identity), _protocol(service))
        _, *ends = await asyncio.wait_for(opening, OPEN_SECONDS)
        with await Stream.take_over(*ends) as stream:
            await stream.write(self._admission.prove("call", own, identity, service), b"")
            if not self._admission.accepts(await _read_proof(stream), "answer", own, identity, service):
                raise WrongSecretError
            yield stream

    async def _accept(
        self, service: str, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        task = asyncio.create_task(self._admit(service, str(info.peer_id), await Stream.take_over(reader, writer)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _admit(self, service: str, identity: str, stream: Stream) -> None:
        claim = identity, str(self.daemon.peer_id), service
        with stream, contextlib.suppress(*NETWORK_ERRORS):
            if not self._admission.accepts(await self._read_unauthenticated(stream), "call", *claim):
                self._turn_away(identity)
                await stream.write(b"", b"")
                await self._read_unauthenticated(stream)  # Until it hangs up, as closing may discard the answer.
                return
            self._streams[identity] += 1
            try:
                if self._streams[identity] > MAX_STREAMS_PER_PEER:
                    raise BadFrameError(f"more than {MAX_STREAMS_PER_PEER} streams")
                await stream.write(self._admission.prove("answer", *claim), b"")
                await self._handlers[service](identity, stream)
            except BadFrameError as error:
                log.warning(f"Swarm: closed a stream from peer {short_name(identity)}, which sent {printable(error)}.")
            finally:
                self._streams -= Counter([identity])

    async def _read_unauthenticated(self, stream: Stream) -> bytes:
        """Read a proof. At the limit, close the oldest unauthenticated stream, so that idle ones lock nobody out."""
        task = asyncio.current_task()
        assert task is not None
        self._unauthenticated[task] = None
        if len(self._unauthenticated) > MAX_UNAUTHENTICATED_STREAMS:
            del self._unauthenticated[oldest := next(iter(self._unauthenticated))]
            oldest.cancel()
        try:
            return await _read_proof(stream)
        finally:
            self._unauthenticated.pop(task, None)

    def _turn_away(self, identity: str) -> None:
        self.turned_away += 1
        if self.turned_away == 1:
            log.warning(f"Swarm: turned away peer {short_name(identity)}, which does not have this swarm's secret.")


async def _read_proof(stream: Stream) -> bytes:
    try:
        return bytes((await asyncio.wait_for(stream.read(PROOF_BYTES), OPEN_SECONDS))[0])
    except BadFrameError:
        return b""


def _protocol(service: str) -> str:
    return f"/lightning-swarm/{service}"
