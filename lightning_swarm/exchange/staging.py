"""Copies between a device and the host. On a GPU they go through pinned memory, one bounded piece at a time."""

import numpy as np
import torch
from torch import Tensor

_PIECE_BYTES = 16 << 20


def to_host(flat: Tensor, *, copy: bool) -> np.ndarray:
    if not flat.is_cuda:
        return flat.to("cpu", copy=copy).numpy()
    if flat.nbytes <= _PIECE_BYTES:
        return _pinned_like(flat).copy_(flat).numpy()
    host = torch.empty_like(flat, device="cpu")
    copy_in_pieces(host, flat)
    return host.numpy()


def copy_in_pieces(target: Tensor, source: Tensor) -> None:
    if target.is_cuda == source.is_cuda or not (target.is_contiguous() and source.is_contiguous()):
        target.copy_(source)
        return
    length = _PIECE_BYTES // source.itemsize
    for into, piece in zip(target.view(-1).split(length), source.view(-1).split(length), strict=True):
        into.copy_(_pinned_like(piece).copy_(piece))


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)  # torch keeps and reuses these.
