"""Codecs, error feedback, the exchange's arithmetic, and what is refused, with no network."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_swarm.exchange import all_reduce
from lightning_swarm.exchange.all_reduce import AllReduce, FalseValuesError
from lightning_swarm.exchange.compressors import COMPRESSIONS, ErrorFeedback, codec_of
from lightning_swarm.protocol.member import StartExchange
from lightning_swarm.protocol.messages import Chunk, Head, Report, decode
from lightning_swarm.protocol.reports import MAX_GATHERED_BYTES, merge
from lightning_swarm.protocol.screening import screen_reports, usual_norm
from lightning_swarm.transport.frames import BadFrameError

CODECS = {name: each.codec for name, each in COMPRESSIONS.items()}
ROOT = Head("root", "", 0, (0, 0), 0)
WORST_ERROR = {"fp16": 2**-11, "8bit": 1 / 250, "4bit": 1 / 13.8}
"""As a share of the largest value."""


def normal(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def round_trip(name, values):
    return CODECS[name].decode(CODECS[name].encode(values))[: len(values)]


@given(
    st.sampled_from(sorted(WORST_ERROR)),
    st.integers(-30, 30),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    st.integers(1, 700),
)
def test_codecs_keep_values_of_any_magnitude(name, exponent, dtype, size):
    values = (normal(size, size) * 10.0**exponent).to(dtype)
    error = round_trip(name, values).double() - values.double()
    assert error.abs().max() <= WORST_ERROR[name] * values.double().abs().max()


@pytest.mark.parametrize("name", CODECS)
def test_codecs_keep_zeros_and_hide_nothing_that_is_not_finite(name):
    assert not round_trip(name, torch.zeros(5000)).any()
    for bad in (torch.nan, torch.inf):
        assert not round_trip(name, torch.tensor([1.0, bad])).isfinite().all()


def test_sparse_codec_sends_the_largest_values():
    values = normal(10_000) * 0.01
    values[::100] = normal(100, 1).sign()
    torch.testing.assert_close(round_trip("sparse", values)[::100], values[::100], atol=0.01, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CODECS)
def test_codecs_decode_to_the_same_bits_on_a_gpu(name):
    rows = CODECS[name].encode(normal(100_000).cuda() * 1e-8)
    assert torch.equal(CODECS[name].decode(rows).cpu(), CODECS[name].decode(rows.cpu()))


def exchange(codec, size, vectors, norms, reducers, members, choose, report=None):
    """Deliver every piece, in a random order."""
    report, in_flight = report or Report(size=size, codec=codec, norm=sum(norms.values())), []

    def sender(name):
        return lambda to, frames: in_flight.extend((name, to, header, bytearray(body)) for header, body in frames)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(all_reduce, "CHUNK_BYTES", 4096)
        parts = {
            name: AllReduce(name, StartExchange("a", report, norms, reducers, members, vectors.get(name)), sender(name))
            for name in members
        }
    for part in parts.values():
        list(part.start())
    while in_flight:
        source, target, header, body = in_flight.pop(choose.randrange(len(in_flight)))
        parts[target].accept(source, decode(header), memoryview(body))
    assert all(part.complete and part.result.tobytes() == parts["0"].result.tobytes() for part in parts.values())
    return parts


@given(st.integers(1, 6), st.integers(1, 5000), st.randoms(use_true_random=False))
def test_every_member_gets_the_same_sum_in_any_order_of_arrival(count, size, choose):
    members = [str(number) for number in range(count)]
    reducers, sources = (choose.sample(members, choose.randint(1, count)) for _ in range(2))
    vectors = {name: normal(size, int(name)) for name in sources}
    norms = {name: vector.norm().item() for name, vector in vectors.items()}
    result = exchange("none", size, vectors, norms, reducers, members, choose)["0"].result
    np.testing.assert_allclose(result.view(np.float32), sum(vectors.values()), atol=1e-5)
    assert all(torch.equal(vector, normal(size, int(name))) for name, vector in vectors.items())


@given(st.lists(st.sampled_from([0, 1, 700, 4096, 9000]), min_size=2, max_size=6), st.randoms(use_true_random=False))
def test_all_gather_gives_every_member_all_parts_in_order(sizes, choose):
    own = {
        str(number): np.frombuffer(choose.randbytes(min(size, 8)) * size, np.uint8)[:size]
        for number, size in enumerate(sizes)
    }
    report, sources = merge({name: Report(b"", part.size, "uint8", "gather") for name, part in own.items()})
    if sum(map(bool, sizes)) < 2:
        assert (report.size, sources) == (0, [])
        return
    reducers = choose.sample(sorted(own), choose.randint(1, len(own)))
    parts = exchange("none", 0, own, dict.fromkeys(sources, 0.0), reducers, sorted(own), choose, report)
    assert parts["0"].result.tobytes() == b"".join(own.values())
    assert report.parts == [size for size in sizes if size]


def test_all_gather_past_the_limit_and_unknown_codecs_move_nothing():
    half = Report(b"", MAX_GATHERED_BYTES // 2 + 1, "uint8", "gather")
    assert merge({"a": half, "b": half})[0].size == 0
    with pytest.raises(BadFrameError, match="unknown codec"):
        codec_of(Report(codec="3bit"))


@pytest.mark.parametrize("name", CODECS)
def test_with_error_feedback_everything_arrives_in_the_end(name):
    codec, size, members, choose = CODECS[name], 9000, ["0", "1", "2"], random.Random(0)
    feedback = {member: ErrorFeedback(codec, [torch.Size([size])], torch.zeros(0)) for member in members}
    meant, received = torch.zeros(size), torch.zeros(size)
    for step in range(150):
        vectors = {member: normal(size, 3 * step + int(member)) * (step < 10) for member in members}
        rows = {member: feedback[member].encode(vector)[0] for member, vector in vectors.items()}
        norms = {member: (vector + feedback[member].residual).norm().item() for member, vector in vectors.items()}
        parts = exchange(name, size, rows, norms, choose.sample(members, choose.randint(1, 3)), members, choose)
        for member, part in parts.items():
            feedback[member].commit(vectors[member], rows[member])
            if part.leftover:
                feedback[member].add_reducer_error(part.leftover[0], torch.from_numpy(part.leftover[1]))
        meant += sum(vectors.values())
        received += codec.for_sums.decode(torch.from_numpy(parts["0"].result).view(-1, codec.for_sums.row_bytes))[:size]
    torch.testing.assert_close(received, meant, atol=1e-2, rtol=0)


def one_of_two():
    start = StartExchange("a", Report(size=8, norm=2.0), {"a": 1.0, "b": 1.0}, ["a", "b"], ["a", "b"], torch.zeros(8))
    return AllReduce("a", start, lambda *_: None)


@pytest.mark.parametrize(
    ("sender", "chunk", "size"),
    [
        ("stranger", Chunk("a", 0, False), 16),
        ("b", Chunk("a", 1, False), 16),
        ("b", Chunk("a", 0, True), 16),
        ("b", Chunk("a", 0, False), 4),
        ("b", Chunk("a", 4, True), 17),
    ],
)
def test_piece_that_does_not_fit_is_rejected(sender, chunk, size):
    with pytest.raises(BadFrameError):
        one_of_two().accept(sender, chunk, bytearray(size))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1000, 1e30])
@pytest.mark.parametrize("chunk", [Chunk("a", 0, False), Chunk("a", 4, True)], ids=["part", "result"])
def test_values_that_belie_their_norm_are_rejected(chunk, value):
    with pytest.raises(FalseValuesError):
        one_of_two().accept("b", chunk, np.full(4, value, np.float32).data.cast("B"))


@pytest.mark.parametrize(
    ("usual", "offers", "refused"),
    [
        (0, [(8, 8), (8, 9), (8, 8000)], {"2": "outsized"}),
        (0, [(8, 8), (8, 8000)], {"1": "outsized"}),
        (0, [(8, 8), (8, 8), (8, 8000), (8, 9000)], {"2": "outsized", "3": "outsized"}),
        (1, [(0, 0), (32, 32000)], {"1": "outsized"}),
        (0, [(8, 8), (8, np.nan), (8, -1)], {"1": "not finite", "2": "not finite"}),
        (0, [(8, 8), (10**9, 8)], {"1": "absurd sample count"}),
        (0, [(0, 0), (10**9, 8)], {"1": "absurd sample count"}),
        (1, [(8, 1e-5), (8, 1e-5), (8, 40)], {}),  # One hard sample near convergence.
        (1, [(8, 8000), (8, 9000), (8, 7000)], {}),  # A spike of the loss, which all see.
        (0, [(4096, 64), (1, 1), (4096, 64)], {}),  # The mean of one sample is longer.
        (0, [(8, 0), (8, 5)], {}),
        (0, [(4096, 1), (4096, 1)], {}),
        (1, [(32, 32000)], {}),
    ],
)
def test_verdicts(usual, offers, refused):
    head = Head("", "", 0, (0, 0), 0, usual_norm({"": Report(samples=1, norm=usual)}, ROOT))
    reports = {str(number): Report(samples=samples, norm=norm) for number, (samples, norm) in enumerate(offers)}
    assert screen_reports(reports, head, 32) == refused
