"""Reading a run from outside, as `monitor`, `pull` and `doctor` do. `observer_service.py` is the members' side."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

import numpy as np
from msgspec.structs import replace

from lightning_swarm.errors import SwarmError, SwarmTimeoutError, printable
from lightning_swarm.protocol.messages import StateOffer
from lightning_swarm.protocol.state_transfer import Snapshot, pieces_of
from lightning_swarm.runtime.discovery import Directory
from lightning_swarm.runtime.observer_service import OVERVIEW, PIECE_BYTES, REPLY_SECONDS, SNAPSHOT
from lightning_swarm.telemetry.status import EventView, Overview
from lightning_swarm.transport.auth.gate import OPEN_SECONDS
from lightning_swarm.transport.endpoint import Endpoint, first_true
from lightning_swarm.transport.engine import NETWORK_ERRORS
from lightning_swarm.transport.frames import BadFrameError
from lightning_swarm.transport.names import identity_of, is_name
from lightning_swarm.transport.stream import Stream

_MAX_OUTLINE_BYTES = 64 << 20
# A peer that does not answer at once may be gone, and a call to it may take long to fail.
_HEAD_START_SECONDS = 1.0
_RETRY_SECONDS = 0.5


class Observer:
    """Asks a run's members for an overview or a snapshot, without becoming a member.

    Without a `run_id`, it observes the one run that the initial peers know of.
    """

    def __init__(self, endpoint: Endpoint, run_id: str | None, patience: float) -> None:
        self.run_id = run_id
        self._endpoint = endpoint
        self._patience = patience
        self._members: list[str] = []

    async def overview(self) -> Overview:
        """Return the overview of the oldest member that answers, which remembers the most."""

        async def insist() -> Overview:
            while not (overview := await self._ask_any(self._members) or await self._search()):
                await asyncio.sleep(_RETRY_SECONDS)
            return overview

        try:
            overview = await asyncio.wait_for(insist(), self._patience)
        except asyncio.TimeoutError:
            which = "any run" if self.run_id is None else f"the run {printable(repr(self.run_id))}"
            raise SwarmTimeoutError(
                f"No peer of {which} answered within {self._patience:g} s, through "
                f"{', '.join(self._endpoint.access.initial_peers)}. Check that one is training, and its run_id."
            ) from None
        self._members = [peer.name for peer in overview.peers]
        for peer in overview.peers:
            self._endpoint.gate.note(identity_of(peer.name), peer.addresses)
        return overview

    async def ask(self, name: str) -> Overview | None:
        """Return one member's overview, made safe to print. None if it does not answer."""
        try:
            async with self._endpoint.gate.call(identity_of(name), OVERVIEW) as stream:
                overview: Overview = await asyncio.wait_for(stream.receive(Overview), OPEN_SECONDS)
        except (*NETWORK_ERRORS, ValueError):
            return None
        return replace(
            overview,
            peers=[peer for peer in overview.peers if is_name(peer.name)],
            events=[EventView(event.seconds_ago, printable(event.text)) for event in overview.events],
        )

    async def download(
        self, name: str, choose: Callable[[list[np.ndarray]], set[int]], progress: Callable[[int, int], None]
    ) -> Snapshot | None:
        """Fill the first blob of a member's snapshot, and then those that `choose` picks. None if that fails."""
        with contextlib.suppress(*NETWORK_ERRORS, BadFrameError):
            async with self._endpoint.gate.call(identity_of(name), SNAPSHOT) as stream:
                offer: StateOffer = await asyncio.wait_for(stream.receive(StateOffer), REPLY_SECONDS)
                if offer.head is None or not offer.sizes or offer.sizes[0] > _MAX_OUTLINE_BYTES:
                    return None
                blobs = _reserve(offer.sizes)
                await _fill(stream, blobs[:1], lambda _: None)
                wanted = sorted(choose(blobs))
                await stream.send(wanted)
                total = sum(offer.sizes[position] for position in wanted)
                await _fill(stream, (blobs[position] for position in wanted), lambda done: progress(done, total))
                return Snapshot(offer.head, blobs)
        return None

    async def _search(self) -> Overview | None:
        if self.run_id is None:
            runs = await Directory(self._endpoint, "", None).runs()
            if len(runs) > 1:
                raise SwarmError(f"There are several runs: {printable(runs, 1000)}. Choose one with --run-id.")
            self.run_id = next(iter(runs), None)
        if self.run_id is None:
            return None
        directory = Directory(self._endpoint, self.run_id, None)
        return await self._ask_any(await directory.introductions()) or await self._ask_any(await directory.find())

    async def _ask_any(self, names: list[str]) -> Overview | None:
        calls = []
        try:
            for index, name in enumerate(names):
                calls.append(asyncio.create_task(self.ask(name)))
                await asyncio.wait(calls[-1:], timeout=_HEAD_START_SECONDS / (1 + index))
                if any(call.done() and call.result() for call in calls):
                    break
            return await first_true(calls)
        finally:
            for call in calls:
                call.cancel()


def _reserve(sizes: list[int]) -> list[np.ndarray]:
    """A blob takes memory only when it is filled."""
    try:
        return [np.empty(size, np.uint8) for size in sizes]
    except MemoryError:
        raise SwarmError(f"The swarm's state has {sum(sizes):,} bytes, far more than this machine's memory.") from None


async def _fill(stream: Stream, blobs: Iterable[np.ndarray], progress: Callable[[int], None]) -> None:
    done = 0
    for piece in pieces_of(blobs, PIECE_BYTES):
        _, body = await asyncio.wait_for(stream.read(PIECE_BYTES), REPLY_SECONDS)
        if len(body) != piece.size:
            raise BadFrameError("a piece of state that was not announced")
        piece.data[:] = body
        await stream.write(b"", b"")
        progress(done := done + piece.size)
