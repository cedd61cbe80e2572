"""Standing streams between peers, carrying frames.

Each peer writes to streams that it opened and reads from streams that others opened, so two peers that dial each
other at once need not agree on whose stream to keep. Each channel is a stream of its own, so small messages do not
queue behind tensors.
"""

import asyncio
import contextlib
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from typing import Any

from lightning_swarm.errors import log, printable
from lightning_swarm.transport.engine import NETWORK_ERRORS, Daemon, PeerID
from lightning_swarm.transport.stream import BadFrameError, Frame, Stream

_OPEN_SECONDS = 15.0
_NAME = re.compile(r"[0-9a-f]{14}-[1-9A-HJ-NP-Za-km-z]{32,64}")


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


class Links:
    def __init__(
        self,
        daemon: Daemon,
        name: str,
        on_frame: Callable[[str, memoryview, memoryview], Awaitable[None]],
        on_lost: Callable[[str], None],
    ) -> None:
        """`on_frame` must copy what it keeps, as the next frame is read into the same memory."""
        self.bytes_sent = 0
        self._daemon = daemon
        self._name = name
        self._on_frame = on_frame
        self._on_lost = on_lost
        self._outgoing: dict[tuple[str, str], _Outgoing] = {}
        self._readers: set[asyncio.Task[None]] = set()

    async def listen(self) -> None:
        await self._daemon.add_binary_stream_handler(_protocol(self._name), self._accept)

    def send(self, peer: str, channel: str, frames: Iterable[Frame]) -> None:
        """Queue frames. They are drawn from `frames` no faster than the link takes them."""
        link = self._outgoing.get((peer, channel))
        if link is None:
            link = self._outgoing[peer, channel] = _Outgoing()
            link.queue.append(iter([(self._name.encode(), b"")]))
            link.task = asyncio.create_task(self._write(peer, channel, link))
        link.queue.append(iter(frames))
        link.wake.set()

    def hang_up(self, peer: str, channel: str) -> None:
        """Close a stream and discard what it has not sent."""
        if link := self._outgoing.pop((peer, channel), None):
            link.task.cancel()

    def idle(self, peers: Collection[str]) -> bool:
        return not any(link.queue for (peer, _), link in self._outgoing.items() if peer in peers)

    async def close(self) -> None:
        tasks = [*self._readers, *(link.task for link in self._outgoing.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _write(self, peer: str, channel: str, link: _Outgoing) -> None:
        with contextlib.suppress(*NETWORK_ERRORS, asyncio.TimeoutError):
            peer_id = PeerID.from_base58(peer.partition("-")[2])
            opening = self._daemon.call_binary_stream_handler(peer_id, _protocol(peer))
            _, *ends = await asyncio.wait_for(opening, _OPEN_SECONDS)
            with await Stream.take_over(*ends) as stream:
                stream.on_hang_up(link.wake.set)
                while not stream.hung_up:
                    link.wake.clear()
                    while link.queue:
                        for frame in link.queue[0]:
                            self.bytes_sent += await stream.write(*frame)
                        link.queue.popleft()
                    if not stream.hung_up:
                        await link.wake.wait()
        self._outgoing.pop((peer, channel), None)
        self._on_lost(peer)

    async def _accept(self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._read(str(info.peer_id), await Stream.take_over(reader, writer)))
        self._readers.add(task)
        task.add_done_callback(self._readers.discard)

    async def _read(self, identity: str, stream: Stream) -> None:
        peer = None
        try:
            with stream:
                claimed = str((await stream.read())[0], errors="replace")
                if not is_name(claimed) or not claimed.endswith(f"-{identity}"):
                    raise BadFrameError("a name that is not its own")
                peer = claimed
                while True:
                    await self._on_frame(peer, *await stream.read())
        except BadFrameError as error:
            log.warning(f"Swarm: closed a stream from peer {short_name(identity)}, which sent {printable(error)}.")
        except NETWORK_ERRORS:
            pass
        if peer is not None:
            self._on_lost(peer)
