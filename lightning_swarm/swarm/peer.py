"""Drives a `Node` with real links and a real clock, on the network thread."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from typing import Any

from lightning_swarm.errors import SwarmError, log
from lightning_swarm.swarm import exchanges, transfer
from lightning_swarm.swarm.directory import Directory
from lightning_swarm.swarm.exchanges import Exchanges
from lightning_swarm.swarm.member import AbortExchange, Member, StartExchange
from lightning_swarm.swarm.messages import (
    Chunk,
    Message,
    StateCancel,
    StateChunk,
    StateOffer,
    StateRequest,
    decode,
    encode,
)
from lightning_swarm.swarm.node import Arrived, Departed, Effect, Mismatch, Node, Send
from lightning_swarm.swarm.rules import Rules
from lightning_swarm.swarm.spec import Spec
from lightning_swarm.swarm.transfer import Download, Uploads
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.links import Links, new_name, short_name
from lightning_swarm.transport.stream import BadFrameError

_CONTROL = "control"
_TICK_SECONDS = 0.05


class Peer:
    """`lock` guards the node, `uploads` and `download`, which the training thread uses too."""

    def __init__(
        self,
        endpoint: Endpoint,
        run_id: str,
        spec: Spec,
        rules: Rules,
        steps: int,
        samples: int,
        avoid: Collection[str],
    ) -> None:
        self.name = new_name(endpoint.daemon)
        self.lock = threading.Condition()
        self.node = Node(self.name, spec.encode(), rules, steps, samples, time.monotonic())
        self.uploads = Uploads()
        self.download: Download | None = None
        self.failure: BaseException | None = None
        self.links = Links(endpoint.daemon, self.name, self._receive, self._lost)
        self.exchanges = Exchanges(self.name, self.links, rules, self._tell_member)
        self._endpoint = endpoint
        self._directory = Directory(endpoint, run_id, self.name)
        self._spec = spec
        self._avoid = set(avoid)
        self._rules = rules
        self._strangers: set[str] = set()
        self._flushing = False
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self.links.listen()
        peers = await self._directory.enter()
        with self._event() as now:
            self.node.start(set(peers) - self._avoid, now)
        self._tasks = [asyncio.create_task(self._guard(job)) for job in (self._tick(), self._look(), self._watch())]

    async def stop(self, timeout: float) -> None:
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._take_leave(), timeout)
        await self.links.close()

    def send(self, peer: str, message: Message) -> None:
        """Queue a message. Needs the lock."""
        self.node.outbox.append(Send(peer, message))

    def flush(self) -> None:
        """Carry out the node's effects."""
        if self._flushing:
            return
        self._flushing = True
        try:
            with self.lock:
                while self.node.outbox:
                    self._carry_out(self.node.outbox.pop(0))
                self.lock.notify_all()
        finally:
            self._flushing = False

    @contextlib.contextmanager
    def _event(self) -> Iterator[float]:
        with self.lock:
            try:
                yield time.monotonic()
                self.flush()
            except BadFrameError:
                raise
            except Exception as error:  # A fault of ours must end training, and not only this thread's work.
                self.failure = self.failure or error

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case Send(peer, message):
                self.links.send(peer, _CONTROL, [(encode(message), b"")])
            case StartExchange():
                self.exchanges.start(effect)
            case AbortExchange():
                self.exchanges.abort()
            case Arrived(peer):
                log.info(f"Swarm: now with peer {short_name(peer)} ({len(self.node.members)} peers).")
            case Departed(peer, said_goodbye):
                how = "said goodbye" if said_goodbye else "is out of reach"
                log.info(f"Swarm: peer {short_name(peer)} {how} ({len(self.node.members)} left).")
                self.uploads.cancel(peer)
                for channel in (exchanges.CHANNEL, transfer.CHANNEL):
                    self.links.hang_up(peer, channel)
            case Mismatch(peer, spec, refused):
                if refused:
                    self.failure = self.failure or self._spec.refusal(spec)
                elif peer not in self._strangers:
                    self._strangers.add(peer)
                    log.warning(f"Swarm: peer {short_name(peer)} cannot join: {self._spec.difference(spec, 'there')}.")

    async def _receive(self, sender: str, header: memoryview, body: memoryview) -> None:
        if sender in self._avoid:
            return
        message = decode(header)
        if isinstance(message, Chunk):
            with self.lock:
                self.node.heard_from(sender, time.monotonic())
            await self.exchanges.receive(sender, message, body)
            return
        with self._event() as now:
            match message:
                case StateRequest() if sender in self.node.members and self.node.member.history.synced:
                    self.uploads.request(sender, message)
                case StateRequest():
                    self.send(sender, StateOffer(message.id, None, []))
                case StateCancel():
                    self.uploads.cancel(sender)
                case StateOffer() | StateChunk():
                    self.node.heard_from(sender, now)
                    if self.download:
                        self.download.receive(sender, message, body, now)
                case _:
                    self.node.receive(sender, message, now)

    def _lost(self, peer: str) -> None:
        with self._event() as now:
            self.uploads.cancel(peer)
            if self.download:
                self.download.lost(peer)
            self.node.lost(peer, now)
            self.exchanges.lost(peer)

    def _tell_member(self, tell: Callable[[Member], None]) -> None:
        with self._event() as now:
            tell(self.node.member)
            self.node.update(now)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            with self._event() as now:
                self.tend_download(now)
                self.node.tick(now)
                self.exchanges.tick(now)

    def tend_download(self, now: float) -> None:
        """Needs the lock."""
        member = self.node.member
        member.downloading = bool(self.download and self.download.donor and not self.download.snapshot)
        if self.download:
            donors = [peer for peer in reversed(self.node.members) if peer != self.name]
            self.download.tick(donors, member.history.applied.index, self._rules.next_chunk_timeout, now)

    async def _look(self) -> None:
        async for peers in self._directory.watch():
            with self._event():
                self.node.probe(set(peers) - self._avoid)

    async def _watch(self) -> None:
        await self._endpoint.daemon.exited()
        raise SwarmError(
            "hivemind's network daemon (p2pd) has exited, so this peer is cut off from the swarm. "
            "If nobody killed it, check the system log for a lack of memory. Start this peer again to rejoin."
        )

    async def _guard(self, job: Coroutine[Any, Any, None]) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            try:
                await job
            except Exception as error:
                self.failure = self.failure or error

    async def _take_leave(self) -> None:
        await self._directory.withdraw()
        while not self.links.idle(self.node.members):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)  # The daemon may still hold the last bytes, and says nothing of that.
