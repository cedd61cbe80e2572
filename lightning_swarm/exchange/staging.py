"""Copying tensors to the host, where the network thread can read them without waiting for a device."""

import numpy as np
import torch
from torch import Tensor


def to_host(tensor: Tensor, *, copy: bool) -> np.ndarray:
    """Return the values as an array. Unless `copy` is set, one on the host shares the tensor's memory."""
    if tensor.is_cpu and not copy:
        return tensor.numpy()
    # Not pinned, as torch rounds pinned blocks up to a power of two and keeps them. numpy asks for huge pages.
    host = np.empty(tensor.shape, str(tensor.dtype).removeprefix("torch."))
    torch.from_numpy(host).copy_(tensor)
    return host
