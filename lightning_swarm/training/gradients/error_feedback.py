"""Error feedback: what a codec leaves out of one round is added to the next, so rounding delays and never loses."""

import torch
from torch import Tensor

from lightning_swarm.exchange.codecs import Codec


class ErrorFeedback:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.residual = torch.zeros(0)

    def forget(self) -> None:
        self.residual = torch.zeros(0)

    def encode(self, vector: Tensor) -> Tensor:
        """Changes nothing, as the round may yet ask for more samples."""
        codec, residual = self._codec, self._residual_for(vector)
        rows = torch.empty(codec.rows(len(vector)), codec.row_bytes, dtype=torch.uint8, device=vector.device)
        for values, blocks in codec.pieces(vector):
            rows[blocks] = codec.encode(vector[values] + residual[values])
        return rows

    def commit(self, vector: Tensor, rows: Tensor) -> None:
        """`rows` have been sent for `vector`."""
        residual = self._residual_for(vector)
        for values, blocks in self._codec.pieces(vector):
            part = residual[values].add_(vector[values])
            part.sub_(self._codec.decode(rows[blocks].to(vector.device))[: len(part)])

    def add(self, start: int, error: Tensor) -> None:
        """Take on the error of a sum that this peer has reduced. It makes no difference whose vector returns it."""
        part = self.residual[start : start + len(error)]
        part.add_(error[: len(part)].to(part.device))

    def _residual_for(self, vector: Tensor) -> Tensor:
        if len(self.residual) != len(vector):
            self.residual = torch.zeros_like(vector)
        return self.residual
