"""Standing streams between peers, carrying frames.

Each peer writes to streams that it opened and reads from streams that others opened, so two peers that dial each
other at once need not agree on whose stream to keep. Each channel is a stream of its own, so small messages do not
queue behind tensors.
"""

import asyncio
import contextlib
import re
import struct
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from lightning_swarm.errors import log, printable
from lightning_swarm.transport.engine import NETWORK_ERRORS, Daemon, PeerID

Frame = tuple[bytes, bytes | memoryview]
"""A header and a body."""

MAX_HEADER_BYTES = 8 << 20
MAX_BODY_BYTES = 4 << 20
_OPEN_SECONDS = 15.0
_LENGTHS = struct.Struct("!II")
_NAME = re.compile(r"[0-9a-f]{14}-[1-9A-HJ-NP-Za-km-z]{32,64}")


class BadFrameError(ValueError):
    """A peer sent something that no healthy peer sends. Its stream is closed."""


def new_name(daemon: Daemon) -> str:
    """Name one life of a peer. Names sort by age, which picks the coordinator; any order would be correct."""
    return f"{time.time_ns() // 1000:014x}-{daemon.peer_id}"


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def short_name(name: str) -> str:
    return printable(name[-6:])


def _protocol(name: str) -> str:
    # Holding the birth time makes a dial to an earlier life of the same identity fail.
    return f"/lightning-swarm/{name.partition('-')[0]}"


class _Outgoing:
    def __init__(self) -> None:
        self.queue: deque[Iterator[Frame]] = deque()
        self.wake = asyncio.Event()
        self.task: asyncio.Task[None]
        self.writer: asyncio.StreamWriter | None = None

    @property
    def idle(self) -> bool:
        return not self.queue and not (self.writer and self.writer.transport.get_write_buffer_size())


class Links:
    def __init__(
        self,
        daemon: Daemon,
        name: str,
        on_frame: Callable[[str, bytes, bytes], Awaitable[None]],
        on_lost: Callable[[str], None],
    ) -> None:
        self.bytes_sent = 0
        self._daemon = daemon
        self._name = name
        self._on_frame = on_frame
        self._on_lost = on_lost
        self._outgoing: dict[tuple[str, str], _Outgoing] = {}
        self._incoming: set[asyncio.StreamWriter] = set()

    async def listen(self) -> None:
        await self._daemon.add_binary_stream_handler(_protocol(self._name), self._read)

    def send(self, peer: str, channel: str, frames: Iterable[Frame]) -> None:
        """Queue frames. They are drawn from `frames` no faster than the link takes them."""
        link = self._outgoing.get((peer, channel))
        if link is None:
            link = self._outgoing[peer, channel] = _Outgoing()
            link.task = asyncio.create_task(self._write(peer, channel, link))
        link.queue.append(iter(frames))
        link.wake.set()

    def hang_up(self, peer: str, channel: str) -> None:
        """Close a stream and discard what it has not sent."""
        if link := self._outgoing.pop((peer, channel), None):
            link.task.cancel()
            if link.writer:
                link.writer.transport.abort()

    def idle(self, peers: Iterable[str]) -> bool:
        wanted = set(peers)
        return all(link.idle for (peer, _), link in self._outgoing.items() if peer in wanted)

    def close(self) -> None:
        for peer, channel in list(self._outgoing):
            self.hang_up(peer, channel)
        for writer in self._incoming:
            writer.close()

    async def _write(self, peer: str, channel: str, link: _Outgoing) -> None:
        with contextlib.suppress(*NETWORK_ERRORS, asyncio.TimeoutError):
            peer_id = PeerID.from_base58(peer.partition("-")[2])
            opening = self._daemon.call_binary_stream_handler(peer_id, _protocol(peer))
            _, reader, writer = await asyncio.wait_for(opening, _OPEN_SECONDS)
            link.writer = writer
            link.queue.appendleft(iter([(self._name.encode(), b"")]))
            closed = asyncio.create_task(reader.read(1))  # Nothing is ever sent this way, so it ends with the stream.
            closed.add_done_callback(lambda _: link.wake.set())
            while not closed.done():
                link.wake.clear()
                while link.queue:
                    for header, body in link.queue[0]:
                        writer.write(_LENGTHS.pack(len(header), len(body)) + header)
                        writer.write(body)
                        self.bytes_sent += _LENGTHS.size + len(header) + len(body)
                        await writer.drain()
                    link.queue.popleft()
                if not closed.done():
                    await link.wake.wait()
        self.hang_up(peer, channel)
        self._on_lost(peer)

    async def _read(self, stream: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._incoming.add(writer)
        peer = None
        try:
            claimed = (await _read_frame(reader))[0].decode(errors="replace")
            if not is_name(claimed) or not claimed.endswith(f"-{stream.peer_id}"):
                raise BadFrameError("a name that is not its own")
            peer = claimed
            while True:
                await self._on_frame(peer, *await _read_frame(reader))
        except BadFrameError as error:
            log.warning(f"Closed a stream from peer {short_name(str(stream.peer_id))}: it sent {printable(error)}.")
        except NETWORK_ERRORS:
            pass
        finally:
            self._incoming.discard(writer)
            writer.close()
        if peer is not None:
            self._on_lost(peer)


async def _read_frame(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    header_size, body_size = _LENGTHS.unpack(await reader.readexactly(_LENGTHS.size))
    if header_size > MAX_HEADER_BYTES or body_size > MAX_BODY_BYTES:
        raise BadFrameError(f"a frame of {header_size + body_size} bytes, which is over the limit")
    return await reader.readexactly(header_size), await reader.readexactly(body_size)
