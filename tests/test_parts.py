"""Codecs, the exchange's arithmetic, quotas and parsers, each on its own."""

import contextlib
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_swarm import SwarmError
from lightning_swarm.optimizer import tree
from lightning_swarm.optimizer.reconcile import digests
from lightning_swarm.swarm import butterfly
from lightning_swarm.swarm.codecs import CODECS
from lightning_swarm.swarm.history import Entry, History
from lightning_swarm.swarm.member import Offer, StartExchange
from lightning_swarm.swarm.messages import WORK, Chunk, Head, Pace, Plan, Report, decode, encode
from lightning_swarm.swarm.quotas import seconds_for, share_out
from lightning_swarm.transport.stream import BadFrameError

ROOT = Head("root", "", 0, (0, 0), 0)


@given(st.integers(-30, 30), st.sampled_from(["float32", "float64"]), st.integers(1, 300))
def test_fp16_keeps_gradients_of_any_magnitude(exponent, dtype, size):
    values = (np.random.default_rng(size).standard_normal(size) * 10.0**exponent).astype(dtype)
    decoded = CODECS["fp16"].decode(CODECS["fp16"].encode(values), values.dtype)
    np.testing.assert_allclose(decoded, values, rtol=2**-10, atol=float(abs(values).max()) * 2**-30)


@given(st.integers(1, 6), st.integers(1, 200), st.sampled_from(sorted(CODECS)), st.randoms(use_true_random=False))
def test_every_member_gets_the_same_sum_in_any_order_of_arrival(count, size, codec, choose: random.Random):
    members = [str(number) for number in range(count)]
    reducers = choose.sample(members, choose.randint(1, count))
    sources = choose.sample(reducers, choose.randint(1, len(reducers)))
    vectors = {name: np.random.default_rng(int(name)).standard_normal(size).astype("float32") for name in members}
    before = {name: vector.copy() for name, vector in vectors.items()}
    plan, in_flight = Plan("a", ROOT, Report(size=size), dict.fromkeys(reducers, 1), sources), []

    def sender(name):
        return lambda to, frames: in_flight.extend((name, to, header, bytes(body)) for header, body in frames)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(butterfly, "CHUNK_BYTES", 64)
        parts = {
            name: butterfly.Butterfly(
                name, StartExchange(plan, members, Offer(plan.report, vector, codec)), sender(name)
            )
            for name, vector in vectors.items()
        }
    for part in parts.values():
        list(part.start())
    while in_flight:
        source, target, header, body = in_flight.pop(choose.randrange(len(in_flight)))
        parts[target].accept(source, decode(header), body)
    assert all(part.complete and part.result.tobytes() == parts["0"].result.tobytes() for part in parts.values())
    expected = sum(vectors[name] for name in sources)
    np.testing.assert_allclose(parts["0"].result, expected, atol=1e-5 if codec == "none" else 2e-2)
    np.testing.assert_equal(vectors, before)


@pytest.mark.parametrize(
    ("sender", "chunk", "size"),
    [
        ("stranger", Chunk("a", 0, False, "none"), 16),
        ("b", Chunk("a", 1, False, "none"), 16),
        ("b", Chunk("a", 0, True, "none"), 16),
        ("b", Chunk("a", 0, False, "none"), 4),
        ("b", Chunk("a", 0, False, "fp16"), 3),
        ("b", Chunk("a", 0, False, "pickle"), 16),
    ],
)
def test_piece_that_does_not_fit_is_rejected(sender, chunk, size):
    plan = Plan("a", ROOT, Report(size=8), {"a": 1, "b": 1}, ["a", "b"])
    part = butterfly.Butterfly("a", StartExchange(plan, ["a", "b"], Offer(plan.report, np.zeros(8))), print)
    with pytest.raises(BadFrameError):
        part.accept(sender, chunk, bytes(size))


@given(st.integers(1, 10**7), st.lists(st.tuples(st.integers(1, 64), st.floats(0.001, 2)), min_size=1, max_size=8))
def test_no_batch_could_have_ended_sooner_on_another_member(samples, speeds):
    paces = {str(number): Pace(*speed) for number, speed in enumerate(speeds)}
    shares = share_out(samples, paces, dict.fromkeys(paces, 0.0))
    ends = {name: seconds_for(shares[name], pace) for name, pace in paces.items()}
    assert sum(shares.values()) == samples
    assert max(ends.values()) <= min(ends[name] + pace.seconds for name, pace in paces.items()) * (1 + 1e-9)


def test_backlog_is_bounded():
    history, vector = History(ROOT), np.broadcast_to(np.zeros(1, "float32"), 1 << 28)
    for index in range(9):
        assert history.synced
        head = Head(str(index), history.head.id, index + 1, (index, WORK), index)
        history.append(Entry(Plan("", head, Report(), {}, []), vector))
    assert (history.synced, len(history.backlog)) == (False, 0)


def test_digests_notice_one_value_rounded_up_and_another_down():
    values = torch.linspace(1, 2, 1000)
    drifted = values.clone()
    drifted.view(torch.int32)[:2] += torch.tensor([1, -1], dtype=torch.int32)
    odd = [torch.tensor(True), torch.zeros(0), torch.ones(3, dtype=torch.bfloat16)]
    first, same, other, *_ = digests([values, values.clone(), drifted, *odd])
    assert first == same != other


def test_state_survives_the_trip_bit_for_bit():
    tensors = [
        torch.randn(3, 4).T,
        torch.tensor(1.5),
        torch.randn(5).bfloat16(),
        torch.zeros(0, 2),
        torch.ones(2).bool(),
    ]
    plain = {0: (1, [2.5, None]), "best": float("inf"), "milestones": Counter([3, 3]), "big": 2**100, "set": {b"x"}}
    blobs, left_out = tree.flatten({"tensors": tensors, "plain": plain, "function": print})
    state = tree.unflatten(blobs)
    torch.testing.assert_close(state["tensors"], tensors, atol=0, rtol=0)
    assert (state["plain"], type(state["plain"]["milestones"]), left_out) == (plain, Counter, ["function"])


def damaged(data):
    edits = st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), min_size=1, max_size=4)
    return edits.map(lambda pairs: bytes(dict(pairs).get(position, byte) for position, byte in enumerate(data)))


BLOBS = tree.flatten({"a": [torch.ones(2, 2), (1, "x")], 3: Counter([1])})[0]


@given(damaged(encode(Plan("a", ROOT, Report(b"t", 8, sums={"x": 1.0}), {"a": 1}, ["a"]))), damaged(BLOBS[0].tobytes()))
def test_damaged_input_gives_data_or_our_own_error(message, outline):
    with contextlib.suppress(BadFrameError):
        assert decode(encode(decoded := decode(message))).__class__ is decoded.__class__
    with contextlib.suppress(SwarmError):
        tree.unflatten([np.frombuffer(bytearray(outline), np.uint8), *BLOBS[1:]])
