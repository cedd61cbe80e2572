"""Sending a snapshot of the training state, or the rounds that it missed, to a peer that is behind. Does no I/O."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.member import Member
from lightning_swarm.protocol.messages import (
    Head,
    Message,
    Plan,
    ReplayRequest,
    Report,
    StateCancel,
    StateChunk,
    StateOffer,
    StateRequest,
    encode,
)
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.transport.frames import BadFrameError, Frame, parse

MIN_SNAPSHOT_INTERVAL = 1.0
_PIECE_BYTES = 1 << 19
_ASK_NEXT_SECONDS = 2.0
_plans = msgspec.msgpack.Decoder(list[Plan])


@dataclass(frozen=True)
class Snapshot:
    """The training state after the round `head`, or the packed rounds that lead up to it."""

    head: Head
    blobs: list[np.ndarray]
    """Arrays of bytes."""


@dataclass(frozen=True)
class Upload:
    """Effect: send a snapshot, as the frames of `Uploads.frames`."""

    receiver: str
    request_id: int
    snapshot: Snapshot


def pack_entries(entries: list[Entry], head: Head) -> Snapshot:
    """Pack rounds for a replay: one blob of plans, and then one for each result."""
    plans = np.frombuffer(encode([entry.plan for entry in entries]), np.uint8)
    return Snapshot(head, [plans, *(entry.vector for entry in entries if entry.plan.report.size)])


def unpack_entries(snapshot: Snapshot, result_bytes: Callable[[Report], int]) -> list[Entry]:
    """Reverse `pack_entries`, or raise `BadFrameError`."""
    plans: list[Plan] = parse(_plans, snapshot.blobs[0].data if snapshot.blobs else b"")
    if [result_bytes(plan.report) for plan in plans if plan.report.size] != [each.size for each in snapshot.blobs[1:]]:
        raise BadFrameError("results that do not fit their rounds")
    vectors = iter(snapshot.blobs[1:])
    return [Entry(plan, next(vectors) if plan.report.size else None) for plan in plans]


class Uploads:
    """Holds a donor's requests until training reaches a point where its state can be copied."""

    def __init__(self) -> None:
        self.requests: dict[str, StateRequest] = {}
        self.sending: dict[str, int] = {}
        self._last_snapshot: dict[str, float] = {}

    def request(self, peer: str, request: StateRequest) -> None:
        """Queue a request, unless it repeats the one that is being answered."""
        if self.sending.get(peer) != request.id:
            self.requests[peer] = request

    def cancel(self, peer: str) -> None:
        """Forget a peer's request, and stop sending to it."""
        self.requests.pop(peer, None)
        self.sending.pop(peer, None)

    def take_due(self, applied: Head, now: float) -> dict[str, StateRequest]:
        """Remove and return the requests that the state after `applied` answers, at a limited rate per peer."""
        recent = {peer: then for peer, then in self._last_snapshot.items() if now < then + MIN_SNAPSHOT_INTERVAL}
        due = {
            peer: request
            for peer, request in self.requests.items()
            if request.min_index <= applied.index and peer not in recent
        }
        for peer in due:
            self.sending[peer] = self.requests.pop(peer).id
        self._last_snapshot = recent | dict.fromkeys(due, now)
        return due

    def frames(self, peer: str, request_id: int, snapshot: Snapshot) -> Iterator[Frame]:
        """Yield a snapshot's frames, until the request is cancelled or replaced."""
        yield encode(StateOffer(request_id, snapshot.head, [blob.size for blob in snapshot.blobs])), b""
        header = encode(StateChunk(request_id))
        for piece in pieces_of(snapshot.blobs):
            if self.sending.get(peer) != request_id:
                return
            yield header, piece.data


class Download:
    """Fetches one snapshot. Asks one member after another, and starts again with the next if its donor fails."""

    def __init__(
        self,
        send: Callable[[str, Message], None],
        ids: Iterator[int],
        max_bytes: int,
        request: Callable[[int], Message],
        not_before: float = -math.inf,
    ) -> None:
        self.declined = 0
        self.snapshot: Snapshot | None = None
        self.received = self.total = 0
        self.donor: str | None = None
        self.last_progress = 0.0
        self._send = send
        self._ids = ids
        self._max_bytes = max_bytes
        self._request = request
        self._attempts = itertools.count()
        self._asked: set[str] = set()
        self.restart()
        self._next_ask = not_before

    def restart(self) -> None:
        """Discard what has arrived, and ask again under a new request id."""
        self.cancel()
        self._id = next(self._ids)
        self._next_ask = 0.0
        self.snapshot = self.donor = None
        self.received = self.total = 0

    def cancel(self, keep: str | None = None) -> None:
        """Withdraw the request from every member that was asked, except `keep`."""
        for peer in self._asked - {keep}:
            self._send(peer, StateCancel(self._id))
        self._asked &= {keep}

    def tick(self, donors: Sequence[str], silence_limit: float, now: float) -> None:
        """Drop a donor that is gone or silent, and ask the next one when that is due."""
        if self.snapshot:
            return
        if self.donor and (self.donor not in donors or now - self.last_progress > silence_limit):
            self.restart()
        if self.donor is None and donors and now >= self._next_ask:
            self._next_ask = now + _ASK_NEXT_SECONDS
            donor = donors[next(self._attempts) % len(donors)]
            self._asked.add(donor)
            self._send(donor, self._request(self._id))

    def lost(self, peer: str) -> None:
        """Start again if `peer` was still sending."""
        if peer == self.donor and not self.snapshot:
            self.restart()

    def receive(self, sender: str, message: StateOffer | StateChunk, body: bytes | memoryview, now: float) -> None:
        """Take a donor's answer or its next piece. Sets `snapshot` once all pieces are here."""
        if message.id != self._id or sender not in self._asked or self.snapshot:
            return
        if isinstance(message, StateOffer):
            if message.head is None:
                self.declined += 1
                self._next_ask = min(self._next_ask, now + 0.1)
                return
            if sum(message.sizes) > self._max_bytes:
                raise BadFrameError(f"a state of {sum(message.sizes):,} bytes, far more than this model can have")
            self.cancel(keep=sender)
            self.donor, self.received, self.total = sender, 0, sum(message.sizes)
            self._partial = Snapshot(message.head, [np.empty(size, np.uint8) for size in message.sizes])
            self._pieces = pieces_of(self._partial.blobs)
        else:
            piece = next(self._pieces, None) if sender == self.donor else None
            if piece is None or piece.size != len(body):
                raise BadFrameError("a piece of state that was not announced")
            piece.data[:] = body
            self.received += piece.size
        self.last_progress = now
        if self.received == self.total:
            self.snapshot = self._partial


class Transfers:
    """One member's uploads and its download. `donors` lists the members to download from, the best first."""

    def __init__(
        self,
        member: Member,
        config: ProtocolConfig,
        donors: Callable[[], list[str]],
        send: Callable[[str, Message], None],
        act: Callable[[Upload], None],
    ) -> None:
        self.uploads = Uploads()
        self.download: Download | None = None
        self._member = member
        self._config = config
        self._donors = donors
        self._send = send
        self._act = act
        self._request_ids = itertools.count()

    def start_download(self, request: Callable[[int], Message], not_before: float, now: float) -> Download:
        """Begin to ask donors. `request` makes the message for a request id."""
        self.download = Download(self._send, self._request_ids, self._config.max_bytes, request, not_before)
        self.tick(now)
        return self.download

    def end_download(self) -> None:
        """Forget the download, and tell the donors that may still be sending."""
        if self.download:
            self.download.cancel()
        self.download, self._member.downloading = None, False

    def tick(self, now: float) -> None:
        """Let the download try another donor if it is time to."""
        if download := self.download:
            self._member.downloading = bool(download.donor and not download.snapshot)
            download.tick(self._donors(), self._config.next_chunk_timeout, now)

    def lost(self, peer: str) -> None:
        """End the transfers to and from a peer whose stream has closed."""
        self.uploads.cancel(peer)
        if self.download:
            self.download.lost(peer)

    def accept(self, sender: str, request: StateRequest | ReplayRequest) -> bool:
        """Queue a request for the state, or answer one for a replay. False if this member has neither to give."""
        round_log = self._member.round_log
        if isinstance(request, StateRequest):
            if round_log.synced:
                self.uploads.request(sender, request)
            return round_log.synced
        entries = round_log.between(request.since, request.until)
        if entries is not None and self.uploads.sending.get(sender) != request.id:
            self.uploads.sending[sender] = request.id
            self._act(Upload(sender, request.id, pack_entries(entries, round_log.head)))
        return entries is not None

    def take_due(self, now: float) -> dict[str, StateRequest]:
        """Remove and return the requests that a snapshot of the present training state would answer."""
        round_log = self._member.round_log
        return self.uploads.take_due(round_log.applied, now) if round_log.synced else {}


def pieces_of(blobs: Iterable[np.ndarray], size: int = _PIECE_BYTES) -> Iterator[np.ndarray]:
    """Yield views of the blobs, of at most `size` bytes each."""
    return (blob[start : start + size] for blob in blobs for start in range(0, blob.size, size))
