"""Standing streams between peers, carrying frames.

Each peer writes to streams that it opened and reads from streams that others opened, so two peers that dial each
other at once need not agree on whose stream to keep. Each channel is a stream of its own, so small messages do not
queue behind tensors.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from functools import partial

from lightning_swarm.transport.auth.gate import OPEN_SECONDS, Gate
from lightning_swarm.transport.engine import NETWORK_ERRORS
from lightning_swarm.transport.frames import BadFrameError, Frame
from lightning_swarm.transport.names import birth_of, identity_of, is_client, is_name
from lightning_swarm.transport.reception import Contact
from lightning_swarm.transport.stream import Stream

# For frames without a body. Tensors and state have no rate, as only pieces that were asked for are taken.
MAX_MESSAGES_A_SECOND = 5000
MAX_MESSAGE_BYTES_A_SECOND = 32 << 20
_BURST_SECONDS = 4.0
_MAX_CONTACT_BYTES = 1 << 16
_REDIAL_SECONDS = 0.2


class _Outgoing:
    def __init__(self, patient: bool) -> None:
        self.patient = patient
        self.queue: deque[Iterator[Frame]] = deque()
        self.wake = asyncio.Event()
        self.called = asyncio.Event()
        """Set when the peer opens a stream of its own."""
        self.task: asyncio.Task[None]


class Links:
    """Sends frames to members by name, and passes on the frames that they send.

    `on_frame` must copy what it keeps, as the next frame is read into the same memory. `on_trickle` gets the header of
    a frame whose body is arriving slowly. `on_lost` gets a peer whose stream has closed or could not be opened.
    """

    def __init__(
        self,
        gate: Gate,
        contact: Contact,
        on_frame: Callable[[str, memoryview, memoryview], Awaitable[None]],
        on_trickle: Callable[[str, memoryview], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self.bytes_sent = self.bytes_received = 0
        self._gate = gate
        self._contact = contact
        self._on_frame = on_frame
        self._on_trickle = on_trickle
        self._on_lost = on_lost
        self._outgoing: dict[tuple[str, str], _Outgoing] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._heard: dict[str, float] = {}
        self._closed = False

    async def listen(self) -> None:
        """Start accepting streams from other peers."""
        # With the birth time in the service's name, a dial meant for an earlier process with this identity fails.
        await self._gate.serve(birth_of(self._contact.name), self._read)

    def send(self, peer: str, channel: str, frames: Iterable[Frame], *, patient: bool = False) -> None:
        """Queue frames. They are drawn from `frames` no faster than the link takes them.

        `patient` is for a peer that is known to be alive: a dial that fails is tried again for some seconds.
        """
        link = self._outgoing.get((peer, channel))
        if link is None:
            # A client may be about to call, or to book its relay.
            link = self._outgoing[peer, channel] = _Outgoing(patient or is_client(peer))
            link.task = self._spawn(self._write(peer, channel, link))
        link.queue.append(iter(frames))
        link.wake.set()

    def hang_up(self, peer: str, channel: str) -> None:
        """Close a stream and discard what it has not sent."""
        if link := self._outgoing.pop((peer, channel), None):
            link.task.cancel()

    def disconnect(self, peer: str) -> None:
        """Drop the connection to a peer. After an outage, TCP may take minutes to retry it. A new one works at once."""
        self._spawn(self._gate.disconnect(identity_of(peer)))

    def heard_within(self, peer: str, seconds: float) -> bool:
        """Return whether a frame has come from a peer in the last `seconds`."""
        return time.monotonic() - self._heard.get(peer, -math.inf) < seconds

    def idle(self, peers: Collection[str]) -> bool:
        """Return whether nothing is queued for any of these peers."""
        return not any(link.queue for (peer, _), link in self._outgoing.items() if peer in peers)

    async def close(self) -> None:
        """Stop sending and receiving."""
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, job: Awaitable[None]) -> "asyncio.Task[None]":
        task = asyncio.ensure_future(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _write(self, peer: str, channel: str, link: _Outgoing) -> None:
        with contextlib.suppress(*NETWORK_ERRORS, ValueError):
            await self._connect(peer, link)
            async with self._gate.call(identity_of(peer), birth_of(peer)) as stream:
                await stream.send(self._contact)
                stream.on_hang_up(link.wake.set)
                while not stream.hung_up:
                    link.wake.clear()
                    while link.queue:
                        for frame in link.queue[0]:
                            written = await stream.write(*frame)  # Other links add to the count meanwhile.
                            self.bytes_sent += written
                        link.queue.popleft()
                    if not stream.hung_up:
                        await link.wake.wait()
        self._outgoing.pop((peer, channel), None)
        self._on_lost(peer)

    async def _connect(self, peer: str, link: _Outgoing) -> None:
        """Dial a peer, or stop as soon as it calls us: a dial that began in an outage takes long to fail."""
        dialling, called = asyncio.create_task(self._dial(peer, link)), asyncio.create_task(link.called.wait())
        try:
            await asyncio.wait([dialling, called], return_when=asyncio.FIRST_COMPLETED)
            if not called.done():
                dialling.result()
        finally:
            dialling.cancel()
            called.cancel()

    async def _dial(self, peer: str, link: _Outgoing) -> None:
        deadline = time.monotonic() + OPEN_SECONDS / 2
        while link.patient and time.monotonic() < deadline:
            with contextlib.suppress(*NETWORK_ERRORS):
                return await self._gate.connect(identity_of(peer))
            await asyncio.sleep(_REDIAL_SECONDS)
        return await self._gate.connect(identity_of(peer))

    async def _read(self, identity: str, stream: Stream) -> None:
        contact: Contact = await stream.receive(Contact, _MAX_CONTACT_BYTES)
        if not is_name(contact.name) or identity_of(contact.name) != identity:
            raise BadFrameError("a name that is not its own")
        self._gate.note(identity, contact.addresses)
        for (peer, _), link in self._outgoing.items():
            if peer == contact.name:
                link.called.set()
        paid_until = 0.0
        on_trickle = partial(self._on_trickle, contact.name)
        try:
            while True:
                header, body = await stream.read(on_trickle=on_trickle)
                if self._closed:
                    return
                self.bytes_received += len(header) + len(body)
                now = self._heard[contact.name] = time.monotonic()
                cost = max((not body) / MAX_MESSAGES_A_SECOND, len(header) / MAX_MESSAGE_BYTES_A_SECOND)
                if (paid_until := max(paid_until, now) + cost) > now + _BURST_SECONDS:
                    raise BadFrameError("messages at a rate that is over the limit")
                await self._on_frame(contact.name, header, body)
        finally:
            self._heard.pop(contact.name, None)
            if not self._closed:
                self._on_lost(contact.name)
