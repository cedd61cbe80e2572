"""How pieces of a vector are written on the wire. Each piece names its codec, so peers may use different ones."""

import math
import struct
from typing import Protocol

import numpy as np
import torch


class Codec(Protocol):
    lossless: bool

    def encode(self, values: np.ndarray) -> memoryview: ...

    def decode(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        """Must give the same bits on any machine. Raises ValueError for malformed data."""


class Raw:
    lossless = True

    def encode(self, values: np.ndarray) -> memoryview:
        return values.data.cast("B")

    def decode(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        return np.frombuffer(data, dtype)


class Float16:
    """Half precision, scaled by a power of two so that the largest value sits at the top of its range.

    A plain cast would turn gradients near 1e-8 into zeros, and those above 65,504 into infinities.
    """

    lossless = False
    _EXPONENT = struct.Struct("<q")

    def encode(self, values: np.ndarray) -> memoryview:
        largest = max(float(values.max()), -float(values.min()))
        exponent = max(math.frexp(largest)[1] - 15, -100)
        data = np.empty(self._EXPONENT.size + 2 * values.size, np.uint8)
        self._EXPONENT.pack_into(data.data, 0, exponent)
        halves = torch.from_numpy(data[self._EXPONENT.size :].view(np.float16))
        halves.copy_(torch.from_numpy(np.ldexp(values, -exponent)))  # torch converts many times faster than numpy.
        return data.data

    def decode(self, data: bytes | memoryview, dtype: np.dtype) -> np.ndarray:
        exponent = int(np.frombuffer(data, self._EXPONENT.format, 1)[0])
        if abs(exponent) > 1024 or dtype.kind != "f":
            raise ValueError("not a piece of fp16")
        halves = np.frombuffer(data, np.float16, offset=self._EXPONENT.size)
        values = np.empty(halves.size, dtype)
        torch.from_numpy(values).copy_(torch.from_numpy(halves.copy()))
        return np.ldexp(values, exponent, out=values)


CODECS: dict[str, Codec] = {"none": Raw(), "fp16": Float16()}
