"""The compression methods, by name: the state that a peer keeps to compress its vectors with a codec."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_swarm.exchange.codecs import Codec, EightBit, Float16, FourBit, Sparse
from lightning_swarm.exchange.norms import norm_of
from lightning_swarm.protocol.messages import Report
from lightning_swarm.transport.frames import BadFrameError


class Compressor(ABC):
    """Compresses one peer's vectors, round after round. Each holds tensors of the given shapes, end to end."""

    state_copies = 0
    """How many vectors of state it keeps on the device."""

    def __init__(self, codec: Codec, shapes: Sequence[torch.Size], like: Tensor) -> None:
        """`like` has the vectors' dtype and device."""
        self.codec = codec
        self.shapes = shapes

    @abstractmethod
    def encode(self, vector: Tensor) -> tuple[Tensor, float]:
        """Return the codec's rows, and a bound on the norm of what they encode.

        This must change no state, as the round may yet ask for more samples.
        """

    @abstractmethod
    def commit(self, vector: Tensor, rows: Tensor) -> None:
        """Note that `rows`, which `encode` made of `vector`, are part of a round."""

    @abstractmethod
    def add_reducer_error(self, start: int, error: Tensor) -> None:
        """Note what the codec left out of the sum that this peer reduced, which begins at position `start`."""


class ErrorFeedback(Compressor):
    """Adds what the codec left out of one round to the next, so that rounding delays values and never loses them."""

    state_copies = 1
    decay = 1.0
    """What the residual is multiplied by in each round."""

    def __init__(self, codec: Codec, shapes: Sequence[torch.Size], like: Tensor) -> None:
        super().__init__(codec, shapes, like)
        self.residual = like.new_zeros(sum(shape.numel() for shape in shapes))

    def encode(self, vector: Tensor) -> tuple[Tensor, float]:
        codec = self.codec
        rows = torch.empty(codec.rows(len(vector)), codec.row_bytes, dtype=torch.uint8, device=vector.device)
        for values, blocks in codec.pieces(vector):
            rows[blocks] = codec.encode(vector[values].add(self.residual[values], alpha=self.decay))
        return rows, norm_of(vector) + self.decay * norm_of(self.residual)

    def commit(self, vector: Tensor, rows: Tensor) -> None:
        for values, blocks in self.codec.pieces(vector):
            part = torch.add(vector[values], self.residual[values], alpha=self.decay, out=self.residual[values])
            part.sub_(self.codec.decode(rows[blocks].to(vector.device))[: len(part)])

    def add_reducer_error(self, start: int, error: Tensor) -> None:
        part = self.residual[start : start + len(error)]
        part.add_(error[: len(part)].to(part.device))


class DecayingErrorFeedback(ErrorFeedback):
    """Error feedback for sparse codecs, under which a value may wait so long that it is stale."""

    decay = 0.9  # From trials, which docs/algorithms.md describes.


@dataclass(frozen=True)
class Compression:
    """A compression method that users choose by name."""

    codec: Codec
    compressor: type[Compressor] = ErrorFeedback
    suits_gradients: bool = True
    """If not, it serves only DiLoCo's pseudo-gradients."""

    def new_compressor(self, shapes: Sequence[torch.Size], like: Tensor) -> Compressor:
        """Make a compressor for vectors of tensors with these shapes, with the dtype and device of `like`."""
        return self.compressor(self.codec, shapes, like)


COMPRESSIONS = {
    "fp16": Compression(Float16()),
    "8bit": Compression(EightBit()),
    "4bit": Compression(FourBit()),
    # A sum of sparse vectors has more entries than any of them, so it gets twice the room.
    "sparse": Compression(Sparse(96, Sparse(192)), DecayingErrorFeedback, suits_gradients=False),
}


def codec_of(report: Report) -> Codec | None:
    """Return the codec that a report names, or None if its vector is not compressed."""
    if report.codec == "none":
        return None
    if report.codec not in COMPRESSIONS:
        raise BadFrameError("a vector in an unknown codec")
    return COMPRESSIONS[report.codec].codec


def result_bytes(report: Report) -> int:
    """Return the size of the encoded result of the round that has this merged report."""
    if codec := codec_of(report):
        return codec.rows(report.size) * codec.for_sums.row_bytes
    return report.size * getattr(torch, report.dtype).itemsize
