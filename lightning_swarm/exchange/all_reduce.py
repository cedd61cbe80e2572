"""A butterfly all-reduce: each slice of the vector is summed by one member, which sends everyone the same bytes.

An all-gather is the case in which each slice has a single source.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import torch

from lightning_swarm.exchange.codecs import Codec
from lightning_swarm.exchange.compressors import codec_of, result_bytes
from lightning_swarm.exchange.norms import norm_of
from lightning_swarm.protocol.member import StartExchange
from lightning_swarm.protocol.messages import Chunk, encode
from lightning_swarm.transport.frames import BadFrameError, Frame

CHUNK_BYTES = 1 << 19
# A codec means slow links. There, a small slice is cut up too, so that its first sums travel while parts still come in.
_CHUNKS_IN_SLICE = 4
_MIN_CHUNK_BYTES = 1 << 13
# Rounding to the nearest step can double a value. Norms are also measured with rounding errors of their own.
_NORM_SLACK = 2.5
_NEGLIGIBLE_NORM = 1e-12
_Slices = dict[str, list[tuple[int, int]]]
"""For each reducer, the start and the end of its chunks."""


class FalseValuesError(Exception):
    """A peer's values are not finite, or larger than the norm that it declared."""


class AllReduce:
    """One member's part in one attempt. It never writes to the member's own vector, which a retry needs.

    Positions count rows: a block of a codec, or one value if there is none.
    """

    def __init__(self, name: str, start: StartExchange, send: Callable[[str, Iterable[Frame]], None]) -> None:
        report = start.report
        self.attempt = start.attempt
        self.aborted = False
        self.members = len(start.receivers)
        self.result = np.empty(result_bytes(report), np.uint8)
        self._name = name
        self._send = send
        self._own = start.vector
        self._sources = start.sources
        self._receivers = self._in_turn(start.receivers)
        self._codec = codec = codec_of(report)
        self._sum_codec = codec.for_sums if codec else None
        self._block = codec.block if codec else 1
        self._dtype = np.dtype("float32" if codec else report.dtype)
        self._rows = self.result.reshape(-(-report.size // self._block), -1)
        rows, row_bytes = self._rows.shape
        step = max(1, CHUNK_BYTES // self._dtype.itemsize // self._block)
        if codec:
            step = min(step, max(rows // (len(start.reducers) * _CHUNKS_IN_SLICE), _MIN_CHUNK_BYTES // row_bytes) + 1)
        self._origins: dict[int, str] = {}
        """In an all-gather, the one source of each chunk."""
        if report.collective == "gather":
            self._slices, self._origins = _route_parts(
                dict(zip(start.sources, report.parts, strict=False)), start.reducers
            )
        else:
            self._slices = _slice_up(rows, step, start.reducers)
        self._own_start = min((start for start, source in self._origins.items() if source == name), default=0)
        own = self._slices.get(name, [])
        self._first = own[0][0] if own else 0
        own_rows = self._rows[self._first : own[-1][1] if own else 0]
        self._sums = (
            np.empty(len(own_rows) * self._block, self._dtype) if codec else own_rows.reshape(-1).view(self._dtype)
        )
        self._missing = {start: (end, reducer) for reducer, chunks in self._slices.items() for start, end in chunks}
        """The chunks of the result that this member lacks, with their ends and reducers."""
        self._missing_parts = {start: {*self._sources_of(start)} - {name} for start, _ in own}
        self._sum_norm = (
            _NORM_SLACK * report.norm if report.collective == "sum" and math.isfinite(report.norm) else None
        )
        self._norms: dict[tuple[str, bool], float] = defaultdict(float)

    @property
    def complete(self) -> bool:
        """Whether this member holds the whole result."""
        return not self._missing

    @property
    def leftover(self) -> tuple[int, np.ndarray] | None:
        """Where the slice that this member reduced begins, and what the codec left out of its sum."""
        return (self._first * self._block, self._sums) if self._codec and self._sums.size else None

    def needs(self, peer: str) -> bool:
        """Whether anything is still to come from a peer."""
        return any(peer in senders for senders in self._missing_parts.values()) or any(
            reducer == peer for _, reducer in self._missing.values()
        )

    def awaited(self) -> tuple[list[str], bool]:
        """Whom this member waits for, and whether for parts. Otherwise it is reducers, which may themselves wait."""
        senders = set().union(*self._missing_parts.values())
        return sorted(senders or {reducer for _, reducer in self._missing.values()}), bool(senders)

    def start(self) -> Iterator[None]:
        """Send this member's parts. Yields between pieces of work that need no one else."""
        for reducer in self._in_turn(self._slices):
            if chunks := self._slices[reducer]:
                # Even without parts, as a reducer can reach a client only over the client's own connection.
                own = [chunk for chunk in chunks if self._name in self._sources_of(chunk[0])]
                self._send(reducer, self._parts(own))
        for start, end in self._slices.get(self._name, []):
            if [*self._sources_of(start)] == [self._name]:
                self._total(start, end)[:] = self._own_values(start, end)
                self._publish(start, end)
                yield

    def accept(self, sender: str, chunk: Chunk, body: bytes | memoryview) -> None:
        """Take a peer's chunk: an input to a slice that this member reduces, or a piece of the result."""
        start = chunk.start
        end, reducer = self._missing.get(start, (start, None))
        if not (sender == reducer if chunk.reduced else sender in self._missing_parts.get(start, ())):
            raise BadFrameError("a piece of a vector that was not asked for")
        codec = self._sum_codec if chunk.reduced else self._codec
        if len(body) != (end - start) * (codec.row_bytes if codec else self._dtype.itemsize):
            raise BadFrameError("a piece of a vector of the wrong size")
        rows = np.frombuffer(body, np.uint8).reshape(end - start, -1)
        values = self._decode(rows, codec)
        self._check(sender, chunk.reduced, values)
        if chunk.reduced:
            self._rows[start:end] = rows
            del self._missing[start]
            return
        waiting, total = self._missing_parts[start], self._total(start, end)
        sources = self._sources_of(start)
        if len(waiting) < len(sources) - (self._name in sources):
            total += values
        elif self._name in sources:
            np.add(self._own_values(start, end), values, out=total)
        else:
            total[:] = values
        waiting.remove(sender)
        if not waiting:
            self._publish(start, end)

    def _sources_of(self, start: int) -> Collection[str]:
        return [self._origins[start]] if self._origins else self._sources

    def _in_turn(self, peers: Iterable[str]) -> list[str]:
        """The others, from the next one on. If all began with the same peer, its link would hold them all up."""
        return sorted({*peers} - {self._name}, key=lambda peer: (peer < self._name, peer))

    def _check(self, sender: str, reduced: bool, values: np.ndarray) -> None:
        if self._sum_norm is not None:
            norm = math.hypot(self._norms[sender, reduced], norm_of(torch.from_numpy(values)))
            self._norms[sender, reduced] = norm
            declared = self._sum_norm if reduced else self._sources[sender]
            if not norm <= _NORM_SLACK * declared + _NEGLIGIBLE_NORM:
                raise FalseValuesError

    def _decode(self, rows: np.ndarray, codec: Codec | None) -> np.ndarray:
        return codec.decode(torch.from_numpy(rows)).numpy() if codec else rows.reshape(-1).view(self._dtype)

    def _total(self, start: int, end: int) -> np.ndarray:
        return self._sums[(start - self._first) * self._block : (end - self._first) * self._block]

    def _own_rows(self, start: int, end: int) -> np.ndarray:
        return np.asarray(self._own[start - self._own_start : end - self._own_start])

    def _own_values(self, start: int, end: int) -> np.ndarray:
        return self._decode(self._own_rows(start, end), self._codec)

    def _parts(self, chunks: list[tuple[int, int]]) -> Iterator[Frame]:
        for start, end in chunks:
            if self.aborted:
                return
            yield encode(Chunk(self.attempt, start, False)), self._own_rows(start, end).data.cast("B")

    def _publish(self, start: int, end: int) -> None:
        rows = self._rows[start:end]
        if self._sum_codec:
            total = self._total(start, end)
            rows[:] = self._sum_codec.encode(torch.from_numpy(total)).numpy()
            total -= self._decode(rows, self._sum_codec)
        frame = encode(Chunk(self.attempt, start, True)), rows.data.cast("B")
        for peer in self._receivers:
            self._send(peer, (frame for _ in (0,) if not self.aborted))
        del self._missing[start], self._missing_parts[start]


def _route_parts(sizes: dict[str, int], reducers: list[str]) -> tuple[_Slices, dict[int, str]]:
    """Each source sends its part to all. A client cannot be called, so a reducer passes its part on."""
    slices: _Slices = {reducer: [] for reducer in reducers}
    origins, first = {}, 0
    for position, (source, size) in enumerate(sizes.items()):
        for start in range(first, first + size, CHUNK_BYTES):
            origins[start] = source
            sender = source if source in slices else reducers[position % len(reducers)]
            slices[sender].append((start, min(start + CHUNK_BYTES, first + size)))
        first += size
    return slices, origins


def _slice_up(rows: int, step: int, reducers: list[str]) -> _Slices:
    slices = {}
    for position, reducer in enumerate(reducers):
        first, last = (rows * edge // len(reducers) for edge in (position, position + 1))
        slices[reducer] = [(start, min(start + step, last)) for start in range(first, last, step)]
    return slices
