"""What a member does for an observer, which holds the secret but takes no part in rounds."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from threading import Condition

import numpy as np

from lightning_swarm.protocol.member import Member
from lightning_swarm.protocol.messages import Count, StateOffer, StateRequest
from lightning_swarm.protocol.state_transfer import Snapshot, Uploads, pieces_of
from lightning_swarm.telemetry.status import Overview
from lightning_swarm.transport.auth.gate import Gate
from lightning_swarm.transport.frames import BadFrameError
from lightning_swarm.transport.reception import answer
from lightning_swarm.transport.stream import Stream

OVERVIEW, SNAPSHOT = "overview", "snapshot"
OBSERVER = "an observer"
"""Takes the place of a member's name in `Uploads`."""

MAX_OVERVIEWS_A_SECOND = 20
PIECE_BYTES = 1 << 17
REPLY_SECONDS = 60.0
"""The longest that either side waits for the other."""
# The most of an observer's download that is in flight, and its speed while an exchange needs the link.
_WINDOW_BYTES = 1 << 19
_BYTES_A_SECOND_IN_EXCHANGE = 1 << 18
_PIECE_OVERHEAD_BYTES = 1 << 10
_POLL_SECONDS = 0.005


class ObserverService:
    """Serves overviews and snapshots to observers. `overview` is called with the lock."""

    def __init__(self, lock: Condition, member: Member, uploads: Uploads, overview: Callable[[], Overview]) -> None:
        self._lock = lock
        self._member = member
        self._uploads = uploads
        self._overview = overview
        self._latest: tuple[float, Overview] | None = None
        self._inbox: asyncio.Queue[Snapshot] | None = None
        """Exists while an observer downloads. Only one may at a time."""

    async def open(self, gate: Gate) -> None:
        """Start answering observers."""
        await gate.serve(OVERVIEW, self._show)
        await gate.serve(SNAPSHOT, self._upload)

    def deliver(self, snapshot: Snapshot) -> None:
        """Hand a captured snapshot to the observer that waits for it."""
        if self._inbox and self._inbox.empty():
            self._inbox.put_nowait(snapshot)

    async def _show(self, identity: str, stream: Stream) -> None:
        """Send a cached overview, so that many observers cannot keep the training thread from the lock."""
        now = time.monotonic()
        if self._latest is None or now > self._latest[0] + 1 / MAX_OVERVIEWS_A_SECOND:
            with self._lock:
                self._latest = now, self._overview()
        await answer(stream, self._latest[1])

    async def _upload(self, identity: str, stream: Stream) -> None:
        if self._inbox or not self._member.round_log.synced:
            await answer(stream, StateOffer(0, None, []))
            return
        self._inbox = inbox = asyncio.Queue[Snapshot]()
        with self._lock:
            self._uploads.request(OBSERVER, StateRequest(0, 0, []))
        try:
            await self._send(stream, await self._send_offer(stream, inbox))
        finally:
            self._inbox = None
            with self._lock:
                self._uploads.cancel(OBSERVER)

    async def _send_offer(self, stream: Stream, inbox: "asyncio.Queue[Snapshot]") -> list[np.ndarray]:
        """Send the sizes and the first blob, which describes the others. Return those that the observer asks for."""
        copied, gone = asyncio.create_task(inbox.get()), asyncio.create_task(stream.read(0))
        try:
            await asyncio.wait([copied, gone], timeout=REPLY_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            copied.cancel()
            gone.cancel()
            snapshot, _ = await asyncio.gather(copied, gone, return_exceptions=True)
        if not isinstance(snapshot, Snapshot):
            raise EOFError
        blobs = snapshot.blobs
        await stream.send(StateOffer(0, snapshot.head, [blob.size for blob in blobs]))
        await self._send(stream, blobs[:1])
        wanted = await asyncio.wait_for(stream.receive(set[Count]), REPLY_SECONDS)
        if max(wanted, default=0) >= len(blobs):
            raise BadFrameError("a request for state that was not offered")
        return [blobs[position] for position in sorted(wanted)]

    async def _send(self, stream: Stream, blobs: Iterable[np.ndarray]) -> None:
        """Send blobs with few unconfirmed pieces in flight, so that exchanges keep the link."""
        under_way: deque[int] = deque()

        async def drain(down_to: int) -> None:
            while sum(under_way) > down_to:
                await asyncio.wait_for(stream.read(0), REPLY_SECONDS)
                under_way.popleft()

        for piece in pieces_of(blobs, PIECE_BYTES):
            await drain(_WINDOW_BYTES - PIECE_BYTES)
            due = time.monotonic() + piece.size / _BYTES_A_SECOND_IN_EXCHANGE
            while self._member.plan and time.monotonic() < due:
                await asyncio.sleep(_POLL_SECONDS)
            await asyncio.wait_for(stream.write(b"", piece.data), REPLY_SECONDS)
            under_way.append(piece.size + _PIECE_OVERHEAD_BYTES)
        await drain(0)
