"""The length of a vector, which is what members declare and reducers check."""

import math

import torch
from torch import Tensor

_PIECE_VALUES = 1 << 24


def norm_of(vector: Tensor) -> float:
    """Finite if all values are. A diverging run has gradients whose squares overflow fp32."""
    for dtype in (vector.dtype, torch.float64):
        pieces = (piece.to(dtype) for piece in vector.split(_PIECE_VALUES))
        if math.isfinite(squares := sum(torch.dot(piece, piece).item() for piece in pieces)):
            break
    return math.sqrt(squares)
