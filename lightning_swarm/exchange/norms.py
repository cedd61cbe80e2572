"""The length of a vector, which is what members declare and reducers check."""

import math

import torch
from torch import Tensor

_PIECE_VALUES = 1 << 24


def norm_of(vector: Tensor) -> float:
    """Return the L2 norm. It is finite if all values are, even if their squares overflow fp32."""
    for dtype in (vector.dtype, torch.float64):
        pieces = (piece.to(dtype) for piece in vector.split(_PIECE_VALUES))
        if math.isfinite(squares := sum(torch.stack([torch.dot(piece, piece) for piece in pieces]).tolist())):
            break
    return math.sqrt(squares)
