"""Runs a member's exchanges over real links, and reports each as finished or stalled."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from lightning_swarm.exchange.all_reduce import AllReduce, FalseValuesError
from lightning_swarm.exchange.compressors import result_bytes
from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.member import Member, StartExchange
from lightning_swarm.protocol.messages import Chunk, Report, Stalled, Waiting
from lightning_swarm.protocol.scheduling.stragglers import MAX_NAMED_PEERS
from lightning_swarm.transport.frames import BadFrameError, Frame
from lightning_swarm.transport.links import Links

CHANNEL = "tensors"
# Pieces may overtake their plan, which comes from another peer. Past this, their sender has to wait.
_MAX_EARLY_BYTES = 32 << 20
_MAX_EARLY_PIECES = 4096
_REPORT_WAITS_AFTER_SECONDS = 0.05


class ExchangeRunner:
    """Runs one `AllReduce` at a time on the network thread, and watches it for stalls.

    `tell` calls a function with this peer's `Member`, under the peer's lock.
    """

    def __init__(
        self, name: str, links: Links, config: ProtocolConfig, tell: Callable[[Callable[[Member], None]], None]
    ) -> None:
        self.last_progress = 0.0
        self._name = name
        self._links = links
        self._config = config
        self._tell = tell
        self._current: AllReduce | None = None
        self._started = 0.0
        self._early: dict[str, list[tuple[Chunk, memoryview]]] = {}
        self._waiting: Waiting | None = None
        self._plan_arrived = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self, start: StartExchange) -> None:
        """Begin this member's part of an exchange."""
        if start.resend:
            start = replace(start, report=Report(b"", result_bytes(start.report), "uint8", "copy"))
        all_reduce = AllReduce(self._name, start, self._send)
        self._current = all_reduce
        self._started = self.last_progress = time.monotonic()
        self._task = asyncio.create_task(self._run(all_reduce))

    def abort(self) -> None:
        """Abandon the exchange under way, if there is one."""
        if self._current:
            self._current.aborted = True
            self._current = None

    async def receive(self, sender: str, chunk: Chunk, body: memoryview) -> None:
        """Pass a piece to its exchange, or keep a copy until its plan arrives."""
        if self._current and self._current.attempt == chunk.attempt:
            self._accept(self._current, sender, chunk, body)
            return
        early = self._early.get(sender)
        if not early or early[0][0].attempt != chunk.attempt:
            early = self._early[sender] = []
        early.append((chunk, memoryview(bytearray(body))))
        if len(early) * len(body) > _MAX_EARLY_BYTES or len(early) > _MAX_EARLY_PIECES:
            self._plan_arrived.clear()
            try:
                await asyncio.wait_for(self._plan_arrived.wait(), self._config.heartbeat_timeout)
            except asyncio.TimeoutError:
                early.clear()  # They belong to an abandoned attempt.

    def forget(self, peer: str) -> None:
        """Drop the early pieces and the stream of a member that has left."""
        self._early.pop(peer, None)
        self._links.hang_up(peer, CHANNEL)

    def lost(self, peer: str) -> None:
        """Stall the exchange if it still needs a peer whose stream has closed."""
        self._early.pop(peer, None)
        if self._current and self._current.needs(peer):
            self._stall(self._current, [peer])

    def tick(self, now: float) -> None:
        """Check the timeouts, and tell the coordinator whom a long exchange waits for."""
        all_reduce, config = self._current, self._config
        if all_reduce is None:
            return
        too_long = config.allreduce_timeout is not None and now - self._started > config.allreduce_timeout
        silence = now - self.last_progress
        suspects, for_parts = all_reduce.awaited()
        # Whoever knows the culprit speaks up first.
        if too_long or silence > config.next_chunk_timeout * (0.75 if for_parts else 1):
            self._stall(all_reduce, suspects)
        elif all_reduce.members > 2 and now > self._started + _REPORT_WAITS_AFTER_SECONDS:
            waiting = Waiting(all_reduce.attempt, suspects if len(suspects) <= MAX_NAMED_PEERS else [], for_parts)
            if waiting != self._waiting:
                self._waiting = waiting
                self._tell(lambda member: member.tell(waiting))

    def _send(self, peer: str, frames: Iterable[Frame]) -> None:
        # Just after an outage, libp2p may refuse to dial. That must not count against a member that has come back.
        self._links.send(peer, CHANNEL, frames, patient=True)

    async def _run(self, all_reduce: AllReduce) -> None:
        early, self._early = self._early, {}
        self._plan_arrived.set()
        for _ in all_reduce.start():
            self.last_progress = time.monotonic()
            await asyncio.sleep(0)
            if all_reduce.aborted:
                return
        for sender, pieces in early.items():
            try:
                for chunk, body in pieces:
                    if chunk.attempt == all_reduce.attempt and not all_reduce.aborted:
                        self._accept(all_reduce, sender, chunk, body)
            except BadFrameError:
                self._stall(all_reduce, [sender])
        self._finish_if_complete(all_reduce)

    def _accept(self, all_reduce: AllReduce, sender: str, chunk: Chunk, body: memoryview) -> None:
        self.last_progress = time.monotonic()
        try:
            all_reduce.accept(sender, chunk, body)
        except FalseValuesError:
            self._stall(all_reduce, [sender], lied=True)
        self._finish_if_complete(all_reduce)

    def _finish_if_complete(self, all_reduce: AllReduce) -> None:
        if all_reduce is self._current and all_reduce.complete:
            self._current = None
            self._tell(lambda member: member.exchanged(all_reduce.attempt, all_reduce.result, all_reduce.leftover))

    def _stall(self, all_reduce: AllReduce, suspects: list[str], *, lied: bool = False) -> None:
        self.abort()
        self._tell(lambda member: member.tell(Stalled(all_reduce.attempt, suspects, lied)))
