"""The exchange: each slice of the vector is summed by one member, which sends everyone the same bytes."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from lightning_swarm.swarm.codecs import CODECS
from lightning_swarm.swarm.member import StartExchange
from lightning_swarm.swarm.messages import Chunk, encode
from lightning_swarm.swarm.staging import to_host
from lightning_swarm.transport.stream import BadFrameError, Frame

CHUNK_BYTES = 1 << 19


class Butterfly:
    """One member's part in one attempt. It never writes to the member's own vector, which a retry needs."""

    def __init__(self, name: str, start: StartExchange, send: Callable[[str, Iterable[Frame]], None]) -> None:
        plan = start.plan
        self.attempt = plan.attempt
        self.aborted = False
        self._name = name
        self._send = send
        self._own = start.offer.vector
        self._codec = start.offer.codec
        self._sources = plan.sources
        self._receivers = [peer for peer in plan.resend_to or start.members if peer != name]
        self.result = np.empty(plan.report.size, plan.report.dtype)
        reducers = plan.sources if plan.resend_to else list(plan.shares)
        self._slices = _slice_up(self.result, reducers)
        self._missing = {start: (end, reducer) for reducer, chunks in self._slices.items() for start, end in chunks}
        """The chunks of the result that this member lacks, with their ends and reducers."""
        self._missing_parts = {start: set(plan.sources) - {name} for start, _ in self._slices.get(name, [])}

    @property
    def complete(self) -> bool:
        return not self._missing

    def needs(self, peer: str) -> bool:
        """Whether anything is still to come from a peer."""
        return any(peer in senders for senders in self._missing_parts.values()) or any(
            reducer == peer for _, reducer in self._missing.values()
        )

    def awaited(self) -> tuple[list[str], bool]:
        """Whom this member waits for, and whether they are to blame: a reducer may itself be waiting."""
        senders = set().union(*self._missing_parts.values())
        return sorted(senders or {reducer for _, reducer in self._missing.values()}), bool(senders)

    def start(self) -> Iterator[None]:
        """Send this member's parts. Yields between pieces of work that need no one else."""
        if self._name in self._sources:
            for reducer, chunks in self._slices.items():
                if reducer != self._name and chunks:
                    self._send(reducer, self._parts(chunks))
        if self._sources == [self._name]:
            for start, end in self._slices.get(self._name, []):
                self.result[start:end] = self._own_values(start, end)
                self._publish(start, end)
                yield

    def accept(self, sender: str, chunk: Chunk, body: bytes | memoryview) -> None:
        start = chunk.start
        end, reducer = self._missing.get(start, (start, None))
        if not (sender == reducer if chunk.reduced else sender in self._missing_parts.get(start, ())):
            raise BadFrameError("a piece of a vector that was not asked for")
        total = self.result[start:end]
        try:
            values = CODECS[chunk.codec].decode(body, total.dtype).reshape(total.shape)
        except (KeyError, ValueError):
            raise BadFrameError("a malformed piece of a vector") from None
        if chunk.reduced:
            total[:] = values
            del self._missing[start]
            return
        waiting = self._missing_parts[start]
        if len(waiting) < len(self._sources) - (self._name in self._sources):
            total += values
        elif self._name in self._sources:
            np.add(self._own_values(start, end), values, out=total)
        else:
            total[:] = values
        waiting.remove(sender)
        if not waiting:
            self._publish(start, end)

    def _own_values(self, start: int, end: int) -> np.ndarray:
        return to_host(torch.as_tensor(self._own[start:end]), copy=False)

    def _parts(self, chunks: list[tuple[int, int]]) -> Iterator[Frame]:
        for start, end in chunks:
            if self.aborted:
                return
            body = CODECS[self._codec].encode(self._own_values(start, end))
            yield encode(Chunk(self.attempt, start, False, self._codec)), body

    def _publish(self, start: int, end: int) -> None:
        codec, total = CODECS[self._codec], self.result[start:end]
        body = codec.encode(total)
        if not codec.lossless:
            total[:] = codec.decode(body, total.dtype)  # The reducer uses what the others will read.
        frame = encode(Chunk(self.attempt, start, True, self._codec)), body
        for peer in self._receivers:
            self._send(peer, (frame for _ in (0,) if not self.aborted))
        del self._missing[start], self._missing_parts[start]


def _slice_up(vector: np.ndarray, reducers: list[str]) -> dict[str, list[tuple[int, int]]]:
    step = CHUNK_BYTES // vector.itemsize
    slices = {}
    for position, reducer in enumerate(reducers):
        first, last = (vector.size * edge // len(reducers) for edge in (position, position + 1))
        slices[reducer] = [(start, min(start + step, last)) for start in range(first, last, step)]
    return slices
