"""Preparing a vector for a round: measuring it, compressing it, and staging it on the host."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from lightning_swarm.exchange.compressors import COMPRESSIONS, Compressor
from lightning_swarm.exchange.norms import norm_of
from lightning_swarm.exchange.staging import to_host
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import Report
from lightning_swarm.training.rounds import Rounds


class VectorEncoder:
    """Turns successive vectors into contributions, on rank 0. The other ranks' contributions are never read."""

    def __init__(self, rounds: Rounds, codec: str) -> None:
        self._rounds = rounds
        self._codec = codec
        self._tensors: Sequence[Tensor] = ()
        self._compressor: Compressor | None = None
        self._rows: Tensor | None = None

    def cover(self, tensors: Sequence[Tensor]) -> None:
        """Say which tensors the vectors stand for. If they are others than before, compression starts afresh."""
        if list(map(id, tensors)) != list(map(id, self._tensors)):
            self._tensors = tensors
            self.reset()

    def reset(self) -> None:
        """Drop the compressor's state."""
        self._compressor = None

    def encode(self, report: Report, vector: Tensor | None, *, final: bool = False) -> Contribution:
        """Make a contribution of `vector`, which is None if no round will read it.

        After a `final` contribution, the vector is free for other use.
        """
        self._rows = None
        if self._rounds.replica.rank:
            return Contribution(report)
        if alone := not self._rounds.client.has_peers:
            self.reset()
            if not final:
                return Contribution(report, solo=True)
        report = replace(report, codec="none" if alone else self._codec)
        if vector is None:
            return Contribution(report)
        if report.codec == "none":
            return Contribution(replace(report, norm=norm_of(vector)), to_host(vector, copy=final))
        if self._compressor is None:
            shapes = [tensor.shape for tensor in self._tensors]
            self._compressor = COMPRESSIONS[report.codec].new_compressor(shapes, vector)
        rows, norm = self._compressor.encode(vector)
        self._rows = rows
        if final:
            self.commit(vector)
        return Contribution(replace(report, norm=norm), to_host(rows, copy=False))

    def commit(self, vector: Tensor) -> None:
        """Note that the last contribution, which was made of `vector`, is part of a round."""
        if self._compressor and self._rows is not None:
            self._compressor.commit(vector, self._rows)
        self._rows = None

    def read_result(self, vector: Tensor) -> None:
        """Overwrite `vector` with the result of the last round, on every rank."""
        leftover = self._rounds.read_result(vector)
        if self._compressor and leftover:
            self._compressor.add_reducer_error(leftover[0], torch.from_numpy(leftover[1]))
