"""Inputs for fuzzing what reads bytes from another peer or a pasted line. Each reader gives data or our error."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from lightning_swarm.protocol import messages as m

HEAD = m.Head("id", "parent", 1, (0, m.WORK), 8)
REPORT = m.Report(
    b"t", 8, metrics={"x": m.Total(1.0, 2.0)}, fingerprints=[m.Fingerprint(1, 2, 3)], digests=[1], codec="4bit"
)
PLAN = m.Plan("a", HEAD, REPORT, {b"a": 1}, {b"a": 1.0}, [b"a"], {b"b": "outsized"})
VAST = [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"]
"""Deeply nested, or announcing gigabytes."""
thorough = settings(max_examples=400)


def damaged(data):
    data = bytes(data)
    edits = st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), min_size=1, max_size=4)
    edited = edits.map(lambda pairs: bytes(dict(pairs).get(position, byte) for position, byte in enumerate(data)))
    return edited | st.integers(0, len(data) - 1).map(lambda end: data[:end]) | st.binary(max_size=64)


def blob(data):
    return np.frombuffer(bytearray(data), np.uint8)
