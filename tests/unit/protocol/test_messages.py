"""Decoding messages from other peers."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_swarm.protocol import messages as m
from lightning_swarm.transport.frames import BadFrameError
from tests.support.fuzzing import HEAD, PLAN, REPORT, VAST, damaged, thorough

MESSAGES = [
    PLAN,
    m.Hello("a", b"spec", True, False),
    m.Position("v", HEAD, True, PLAN),
    m.View("v", ["a"], HEAD, ["a"], {"a": "late"}),
    m.Status("v", 1, (0, 1), REPORT, m.Pace(1, 0.1), True, False, False, 1),
    m.StateOffer(1, HEAD, [4, 4]),
    m.StandingQuota(1.5, 3),
]


@thorough
@given(st.one_of(damaged(m.encode(message)) for message in MESSAGES))
def test_messages(data):
    with contextlib.suppress(BadFrameError):
        assert type(m.decode(m.encode(decoded := m.decode(data)))) is type(decoded)


@pytest.mark.parametrize("data", VAST, ids=["deep", "long list", "long bytes"])
def test_deep_or_vast_input_is_refused(data):
    with pytest.raises(BadFrameError):
        m.decode(data)
