"""Handing a snapshot of the training state from a member to a peer that lacks it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_swarm.swarm.butterfly import CHUNK_BYTES
from lightning_swarm.swarm.messages import (
    Head,
    Message,
    StateCancel,
    StateChunk,
    StateOffer,
    StateRequest,
    encode,
)
from lightning_swarm.transport.stream import BadFrameError, Frame

CHANNEL = "state"
_ASK_NEXT_SECONDS = 2.0


@dataclass(frozen=True)
class Snapshot:
    head: Head
    blobs: list[np.ndarray]
    """Arrays of bytes."""


class Uploads:
    """The donor's side. Requests wait here until training reaches a point where its state can be copied."""

    def __init__(self) -> None:
        self.requests: dict[str, StateRequest] = {}
        self.sending: dict[str, int] = {}

    def request(self, peer: str, request: StateRequest) -> None:
        if self.sending.get(peer) != request.id:
            self.requests[peer] = request

    def cancel(self, peer: str) -> None:
        self.requests.pop(peer, None)
        self.sending.pop(peer, None)

    def take_due(self, applied: Head) -> dict[str, StateRequest]:
        due = {peer: request for peer, request in self.requests.items() if request.min_index <= applied.index}
        for peer in due:
            self.sending[peer] = self.requests.pop(peer).id
        return due

    def frames(self, peer: str, request_id: int, snapshot: Snapshot) -> Iterator[Frame]:
        yield encode(StateOffer(request_id, snapshot.head, [blob.size for blob in snapshot.blobs])), b""
        header = encode(StateChunk(request_id))
        for piece in _pieces(snapshot.blobs):
            if self.sending.get(peer) != request_id:
                return
            yield header, piece.data


class Download:
    """The receiver's side. Asks one member after another, and starts again with the next if its donor fails."""

    def __init__(
        self, send: Callable[[str, Message], None], ids: Iterator[int], max_bytes: int, have: list[bytes]
    ) -> None:
        self.snapshot: Snapshot | None = None
        self.received = self.total = 0
        self.donor: str | None = None
        self.last_progress = 0.0
        self._send = send
        self._ids = ids
        self._max_bytes = max_bytes
        self._have = have
        self._turns = itertools.count()
        self._asked: set[str] = set()
        self.restart()

    def restart(self) -> None:
        self.cancel()
        self._id = next(self._ids)
        self._next_ask = 0.0
        self.snapshot = self.donor = None
        self.received = self.total = 0

    def cancel(self, keep: str | None = None) -> None:
        for peer in self._asked - {keep}:
            self._send(peer, StateCancel(self._id))
        self._asked &= {keep}

    def tick(self, donors: Sequence[str], min_index: int, silence_limit: float, now: float) -> None:
        if self.snapshot:
            return
        if self.donor and (self.donor not in donors or now - self.last_progress > silence_limit):
            self.restart()
        if self.donor is None and donors and now >= self._next_ask:
            self._next_ask = now + _ASK_NEXT_SECONDS
            donor = donors[next(self._turns) % len(donors)]
            self._asked.add(donor)
            self._send(donor, StateRequest(self._id, min_index, self._have))

    def lost(self, peer: str) -> None:
        if peer == self.donor and not self.snapshot:
            self.restart()

    def receive(self, sender: str, message: StateOffer | StateChunk, body: memoryview, now: float) -> None:
        if message.id != self._id or sender not in self._asked or self.snapshot:
            return
        if isinstance(message, StateOffer):
            if message.head is None:
                self._next_ask = min(self._next_ask, now + 0.1)
                return
            if sum(message.sizes) > self._max_bytes:
                raise BadFrameError(f"a state of {sum(message.sizes):,} bytes, far more than this model can have")
            self.cancel(keep=sender)
            self.donor, self.received, self.total = sender, 0, sum(message.sizes)
            self._partial = Snapshot(message.head, [np.empty(size, np.uint8) for size in message.sizes])
            self._pieces = _pieces(self._partial.blobs)
        else:
            piece = next(self._pieces, None) if sender == self.donor else None
            if piece is None or piece.size != len(body):
                raise BadFrameError("a piece of state that was not announced")
            piece.data[:] = body
            self.received += piece.size
        self.last_progress = now
        if self.received == self.total:
            self.snapshot = self._partial


def _pieces(blobs: list[np.ndarray]) -> Iterator[np.ndarray]:
    return (blob[start : start + CHUNK_BYTES] for blob in blobs for start in range(0, blob.size, CHUNK_BYTES))
