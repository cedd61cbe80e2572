"""Drives a `Node` with real links and a real clock, on the network thread."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Iterator
from typing import Any

from lightning_swarm.errors import SwarmError
from lightning_swarm.exchange.compressors import result_bytes
from lightning_swarm.exchange.runner import ExchangeRunner
from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.member import AbortExchange, Member, StartExchange
from lightning_swarm.protocol.messages import WORK, Chunk, Plan, decode, encode
from lightning_swarm.protocol.node import Arrived, Departed, Effect, Mismatch, Node, Rested, Send, Silent
from lightning_swarm.protocol.participant import Participant
from lightning_swarm.protocol.spec import Spec
from lightning_swarm.protocol.state_transfer import Download, Upload
from lightning_swarm.runtime.discovery import Directory
from lightning_swarm.runtime.observer_service import OBSERVER, ObserverService
from lightning_swarm.telemetry.events import (
    DaemonRestarted,
    EventLog,
    LeftAlone,
    PeerJoined,
    PeerLeft,
    PeerRefused,
    PeerSitsOut,
    Replaying,
    SittingOut,
)
from lightning_swarm.telemetry.progress import ProgressTracker
from lightning_swarm.telemetry.status import Overview, overview_of
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.engine import NETWORK_ERRORS
from lightning_swarm.transport.frames import BadFrameError
from lightning_swarm.transport.links import Links
from lightning_swarm.transport.names import identity_of, new_name
from lightning_swarm.transport.reception import Contact

_CONTROL, _STATE = "control", "state"
_TICK_SECONDS = 0.05
_MAX_RESTARTS_A_MINUTE = 5


class Peer:
    """Feeds network events to the `Node`, and carries out its effects.

    `lock` guards the node, the participant and `progress`, which the training thread uses too. An error on the network
    thread is kept in `failure`, for the training thread to raise.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        run_id: str,
        spec: Spec,
        config: ProtocolConfig,
        steps: int,
        samples: int,
        avoid: Collection[str],
    ) -> None:
        self.name = new_name(endpoint.identity, client=endpoint.is_client)
        contact = Contact(self.name, endpoint.useful_addresses)
        self.events = EventLog(self.name)
        self.lock = threading.Condition()
        self.node = Node(self.name, spec.encode(), config, steps, samples, time.monotonic())
        self.participant = Participant(self.node, config, time.monotonic, result_bytes, self)
        self.uploads = self.node.transfers.uploads
        self.failure: BaseException | None = None
        self.links = Links(endpoint.gate, contact, self._receive, self._trickle, self._lost)
        self.exchanges = ExchangeRunner(self.name, self.links, config, self._tell_member)
        self.progress = ProgressTracker()
        self._observers = ObserverService(self.lock, self.node.member, self.uploads, self._overview)
        self._endpoint = endpoint
        self._directory = Directory(endpoint, run_id, contact)
        endpoint.reception.list_members(ascii(run_id), lambda: self.node.members)
        self._spec = spec
        self._avoid = set(avoid)
        self._config = config
        self._flushing = False
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Listen, find the run's other peers, and greet them."""
        await self.links.listen()
        await self._observers.open(self._endpoint.gate)
        peers = await self._directory.enter()
        with self._event() as now:
            self.node.start(set(peers) - self._avoid, now)
        self._tasks = [asyncio.create_task(self._guard(job)) for job in (self._tick(), self._look(), self._watch())]

    async def stop(self, timeout: float) -> None:
        """Withdraw from discovery, send what is queued for up to `timeout` seconds, and close the links."""
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._withdraw_and_drain(), timeout)
        await self.links.close()

    @property
    def download(self) -> Download | None:
        """The download under way."""
        return self.node.transfers.download

    def on_round_taken(self, plan: Plan, now: float) -> None:
        """Record a round's progress and refusals. With the next two methods, this is the participant's `Listener`."""
        if plan.head.key[1] == WORK:
            self.progress.note(plan, now)
        if plan.refused:
            self.events.count_refusals(plan, self.node.members)

    def on_replay(self, step: int) -> None:
        """Report that this peer replays the rounds that it missed."""
        self.events.emit(Replaying(step))

    def on_left_alone(self) -> None:
        """Report that the others have left while this peer sat out."""
        self.events.emit(LeftAlone())

    def upload(self, upload: Upload) -> None:
        """Start sending a snapshot to a member or an observer."""
        if upload.receiver == OBSERVER:
            self._observers.deliver(upload.snapshot)
        else:
            frames = self.uploads.frames(upload.receiver, upload.request_id, upload.snapshot)
            self.links.send(upload.receiver, _STATE, frames)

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
            except Exception as error:  # A bug here must end training, and not only this thread's task.
                self.failure = self.failure or error

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case Send(peer, message):
                self.links.send(peer, _CONTROL, [(encode(message), b"")])
            case StartExchange():
                self.exchanges.start(effect)
            case AbortExchange():
                self.exchanges.abort()
            case Upload():
                self.upload(effect)
            case Arrived(peer):
                self.events.emit(PeerJoined(peer, len(self.node.members)))
            case Departed(peer, said_goodbye):
                self.events.emit(PeerLeft(peer, len(self.node.members), said_goodbye))
                self.exchanges.forget(peer)
                self.links.hang_up(peer, _STATE)
                if not said_goodbye:
                    self._disconnect(peer)
            case Silent(peer):
                self._disconnect(peer)
            case Rested(peer, cause):
                self.events.emit(SittingOut(cause) if peer == self.name else PeerSitsOut(peer, cause))
            case Mismatch(peer, spec, refused):
                if refused:
                    self.failure = self.failure or self._spec.refusal(spec)
                else:
                    self.events.emit(PeerRefused(peer, self._spec.difference(spec, "there")))

    def _disconnect(self, peer: str) -> None:
        # Keep the connection if a restarted peer with the same identity uses it, or if bytes still arrive.
        others = {identity_of(name) for name in self.node.members if name != peer}
        if identity_of(peer) not in others and not self.links.heard_within(peer, self._config.grace):
            self.links.disconnect(peer)

    async def _receive(self, sender: str, header: memoryview, body: memoryview) -> None:
        if sender in self._avoid:
            return
        message = decode(header)
        if isinstance(message, Chunk):
            with self.lock:
                self.node.heard_from(sender, time.monotonic())
            await self.exchanges.receive(sender, message, body)
            return
        if isinstance(message, Plan) and result_bytes(message.report) > self._config.max_bytes:
            raise BadFrameError("a plan for a vector far larger than this model can have")
        with self._event() as now:
            self.node.receive(sender, message, now, body)

    def _trickle(self, sender: str, header: memoryview) -> None:
        """Count a slowly arriving piece as progress. It can outlast the timeouts, with heartbeats queued behind it."""
        message = decode(header)
        with self._event() as now:
            self.node.heard_from(sender, now)
            if isinstance(message, Chunk):
                self.exchanges.last_progress = now
            elif self.download and self.download.donor == sender:
                self.download.last_progress = now

    def _overview(self) -> Overview:
        return overview_of(self.node, self.progress, self.events, self._endpoint.gate.address_book, time.monotonic())

    def _lost(self, peer: str) -> None:
        with self._event() as now:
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
                self.node.tick(now)
                self.exchanges.tick(now)

    async def _look(self) -> None:
        async for peers in self._directory.watch(lambda: self.node.is_coordinator):
            with self._event():
                self.node.probe({*peers, *self.node.absent} - self._avoid)

    async def _watch(self) -> None:
        deaths: deque[float] = deque(maxlen=_MAX_RESTARTS_A_MINUTE + 1)
        while len(deaths) <= _MAX_RESTARTS_A_MINUTE or deaths[-1] - deaths[0] > 60:
            if deaths:
                self.events.emit(DaemonRestarted())
                with contextlib.suppress(*NETWORK_ERRORS):  # If this one has died too, that is noticed next.
                    await self._endpoint.restart()
            await self._endpoint.gate.daemon.exited()
            with self._event() as now:
                deaths.append(now)
                if self.node.has_peers:
                    self.node.await_reunion(2, now)
        raise SwarmError(
            f"hivemind's network daemon (p2pd) has exited {len(deaths)} times within a minute. "
            "If nobody kills it, check the system log for a lack of memory. Start this peer again to rejoin."
        )

    async def _guard(self, job: Coroutine[Any, Any, None]) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            try:
                await job
            except Exception as error:
                self.failure = self.failure or error

    async def _withdraw_and_drain(self) -> None:
        await self._directory.withdraw()
        while not self.links.idle(self.node.members):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)  # The daemon may still hold the last bytes, and says nothing of that.
