"""How a vector is written on the wire: as rows of equal length, one for each block of values.

Any run of rows can be decoded alone, so a vector is encoded once, on its device, and sliced among reducers later.
Decoding multiplies two floats and nothing else, which gives the same bits on any machine.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

# Pieces that stay in a CPU's cache, and that bound the temporary memory on a GPU.
_PIECE_VALUES = {True: 1 << 17, False: 1 << 22}
_SCALE_BYTES = 2
_SMALLEST_SCALE = 2.0**-126


class Codec(ABC):
    """A wire format. Each block is a bfloat16 scale, which has the range of fp32, and values in units of that."""

    block: int
    payload_bytes: int
    top: float
    """The largest value of a block is this many units."""

    @property
    def for_sums(self) -> "Codec":
        """The codec in which reducers send their sums."""
        return self

    @property
    def row_bytes(self) -> int:
        """The size of one encoded block."""
        return _SCALE_BYTES + self.payload_bytes

    def rows(self, size: int) -> int:
        """Return the number of blocks in a vector of `size` values."""
        return -(-size // self.block)

    def pieces(self, vector: Tensor) -> Iterator[tuple[slice, slice]]:
        """Yield matching slices of a vector and of its rows, small enough to work on at once."""
        step = _PIECE_VALUES[vector.is_cpu]
        for start in range(0, len(vector), step):
            yield slice(start, start + step), slice(start // self.block, (start + step) // self.block)

    def encode(self, values: Tensor) -> Tensor:
        """Return a row for each block. A block that is not finite decodes as not finite."""
        spare = -len(values) % self.block
        blocks = (pad(values, (0, spare)) if spare else values).float().view(-1, self.block)
        largest = blocks.abs().amax(1, keepdim=True)
        # Raised by more than rounding to bfloat16 can lower it, so that no value exceeds `top`.
        scales = (largest * (1.004 / self.top)).clamp_(min=_SMALLEST_SCALE).bfloat16()
        payload = self._pack(blocks / scales.float())
        return torch.cat([scales.view(torch.uint8), payload.view(torch.uint8)], 1)

    def decode(self, rows: Tensor) -> Tensor:
        """Return whole blocks of fp32. Any bytes decode to something."""
        scales = rows[:, :_SCALE_BYTES].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
        payload = rows[:, _SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
        return self._unpack(payload).mul_(scales.float()).view(-1)

    def decode_into(self, vector: Tensor, rows: Tensor) -> None:
        """Overwrite `vector`, on any device, with the decoded rows."""
        for values, blocks in self.pieces(vector):
            target = vector[values]
            target.copy_(self.decode(rows[blocks].to(vector.device))[: len(target)])

    @abstractmethod
    def _pack(self, units: Tensor) -> Tensor: ...

    @abstractmethod
    def _unpack(self, payload: Tensor) -> Tensor: ...


class Float16(Codec):
    """Scaled halves. A plain cast would turn gradients near 1e-8 into zeros, and large ones into infinities."""

    block, payload_bytes, top = 256, 512, 2.0**15

    def _pack(self, units: Tensor) -> Tensor:
        return units.half()

    def _unpack(self, payload: Tensor) -> Tensor:
        return payload.view(torch.float16).float()


class EightBit(Codec):
    """One signed byte for each value."""

    block, payload_bytes, top = 128, 128, 127.0

    def _pack(self, units: Tensor) -> Tensor:
        return units.round_().to(torch.int8)

    def _unpack(self, payload: Tensor) -> Tensor:
        return payload.view(torch.int8).float()


class FourBit(Codec):
    """Two values in a byte: one from each half of the block, as neighbours would need strided copies."""

    block, payload_bytes, top = 128, 64, 7.0

    def _pack(self, units: Tensor) -> Tensor:
        high, low = units.round_().chunk(2, 1)
        return torch.add(low + 8, high, alpha=16).to(torch.int8)

    def _unpack(self, payload: Tensor) -> Tensor:
        signed = payload.view(torch.int8)
        return torch.cat([signed >> 4, (signed & 15) - 8], 1).float()


class Sparse(Codec):
    """The largest values of each block, each as 4 bits of value and 12 of position."""

    block, top = 4096, 7.0

    def __init__(self, kept: int, for_sums: Codec | None = None) -> None:
        self.payload_bytes = 2 * kept
        self._kept = kept
        self._for_sums = for_sums or self

    @property
    def for_sums(self) -> Codec:
        return self._for_sums

    def _pack(self, units: Tensor) -> Tensor:
        positions = units.abs().topk(self._kept, 1, sorted=False).indices
        return (units.gather(1, positions).round_() * self.block + positions).short()

    def _unpack(self, payload: Tensor) -> Tensor:
        entries = payload.view(torch.int16)
        units = torch.zeros(len(entries), self.block, device=entries.device)
        # Small integers add up exactly in any order, even if a position is repeated.
        return units.scatter_add_(1, (entries & (self.block - 1)).long(), (entries >> 12).float())
