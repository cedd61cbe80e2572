"""Fuzzing of everything that reads bytes from another peer or a pasted line. Each gives data or our own error."""

import contextlib
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_swarm import SwarmError
from lightning_swarm.exchange.codecs import CODECS, result_bytes
from lightning_swarm.protocol import messages as m
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.protocol.spec import pack, unpack
from lightning_swarm.protocol.state_transfer import Download, Snapshot, pack_entries, unpack_entries
from lightning_swarm.training.state import serialization
from lightning_swarm.transport.auth.invite import Invite, decode_invite
from lightning_swarm.transport.frames import BadFrameError

HEAD = m.Head("id", "parent", 1, (0, m.WORK), 8)
REPORT = m.Report(b"t", 8, sums={"x": 1.0}, digests=[1], codec="4bit")
PLAN = m.Plan("a", HEAD, REPORT, {b"a": 1}, {b"a": 1.0}, [b"a"], {b"b": "outsized"})
MESSAGES = [
    PLAN,
    m.Hello("a", b"spec", True, False),
    m.Position("v", HEAD, True, PLAN),
    m.View("v", ["a"], HEAD, ["a"], {"a": "late"}),
    m.Status("v", 1, (0, 1), REPORT, m.Pace(1, 0.1), True, False, False, 1),
    m.StateOffer(1, HEAD, [4, 4]),
    m.StandingQuota(1.5, 3),
]
STATE = serialization.flatten({"a": [torch.ones(2, 2), (1, "x"), np.ones(1), 2**80], 3: Counter([1])})[0]
REPLAY = pack_entries([Entry(PLAN, np.zeros(66, np.uint8))], HEAD)
INVITE = Invite(["/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"], "run é", "s" * 24)
thorough = settings(max_examples=400)


def damaged(data):
    data = bytes(data)
    edits = st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), min_size=1, max_size=4)
    edited = edits.map(lambda pairs: bytes(dict(pairs).get(position, byte) for position, byte in enumerate(data)))
    return edited | st.integers(0, len(data) - 1).map(lambda end: data[:end]) | st.binary(max_size=64)


def blob(data):
    return np.frombuffer(bytearray(data), np.uint8)


@thorough
@given(st.one_of(damaged(m.encode(message)) for message in MESSAGES))
def test_messages(data):
    with contextlib.suppress(BadFrameError):
        assert type(m.decode(m.encode(decoded := m.decode(data)))) is type(decoded)


@thorough
@given(damaged(STATE[0]))
def test_state(outline):
    with contextlib.suppress(SwarmError):
        serialization.unflatten([blob(outline), *STATE[1:]])


@thorough
@given(damaged(REPLAY.blobs[0]))
def test_replayed_rounds(outline):
    with contextlib.suppress(BadFrameError):
        assert len(unpack_entries(Snapshot(HEAD, [blob(outline), *REPLAY.blobs[1:]]), result_bytes)) <= 1


@given(damaged(pack({"a": "b"})))
def test_descriptions(data):
    with contextlib.suppress(SwarmError):
        assert isinstance(unpack(data, dict[str, str]), dict)


@thorough
@given(damaged(INVITE.encode().encode()))
def test_damaged_invite_is_refused_without_being_repeated(data):
    text = data.decode(errors="replace")
    try:
        outcome = decode_invite(text)
    except ValueError as error:
        outcome = str(error)
    assert outcome == INVITE or ("Copy it again" in outcome and INVITE.encode()[20:40] not in outcome)


@pytest.mark.parametrize("form", ["{}\r\n", " '{}' ", 'SWARM_INVITE="{}"', "SWARM_INVITE={}"])
def test_invite_survives_pasting(form):
    word = INVITE.encode()
    assert decode_invite(form.format(f"{word[:50]}\n  {word[50:]}")) == INVITE


@given(st.sampled_from(sorted(CODECS)), st.integers(0, 100))
def test_any_bytes_decode_to_whole_blocks(name, seed):
    codec = CODECS[name]
    rows = torch.randint(256, (3, codec.row_bytes), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    assert codec.decode(rows).shape == (3 * codec.block,)


@pytest.mark.parametrize("data", [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"])
def test_deep_or_vast_input_is_refused(data):
    with pytest.raises(BadFrameError):
        m.decode(data)
    with pytest.raises(SwarmError):
        serialization.unflatten([blob(data)])


@pytest.mark.parametrize("sizes", [[2**60], [1] * 2000])
def test_announced_state_is_checked_before_it_is_allocated(sizes):
    download = Download(lambda *_: None, itertools.count(), 1000, m.StateCancel)
    download.tick(["donor"], 1, 0)
    with pytest.raises(BadFrameError, match="far more than this model can have"):
        download.receive("donor", m.StateOffer(0, HEAD, sizes), memoryview(b""), 0)
