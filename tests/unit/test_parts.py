"""Quotas, the history, digests and the state's encoding, each on its own."""

from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_swarm.protocol.messages import WORK, Head, Pace, Plan, Report
from lightning_swarm.protocol.round_log import Entry, RoundLog
from lightning_swarm.protocol.scheduling.quotas import seconds_for, split_samples
from lightning_swarm.training.state import serialization
from lightning_swarm.training.state.reconcile import digests

ROOT = Head("root", "", 0, (0, 0), 0)


@given(st.integers(1, 10**7), st.lists(st.tuples(st.integers(1, 64), st.floats(0.001, 2)), min_size=1, max_size=8))
def test_no_batch_could_have_ended_sooner_on_another_member(samples, speeds):
    paces = {str(number): Pace(*speed) for number, speed in enumerate(speeds)}
    quotas = split_samples(samples, paces, dict.fromkeys(paces, 0.0))
    ends = {name: seconds_for(quotas[name], pace) for name, pace in paces.items()}
    assert sum(quotas.values()) == samples
    assert max(ends.values()) <= min(ends[name] + pace.seconds for name, pace in paces.items()) * (1 + 1e-9)


def test_backlog_is_bounded():
    round_log, vector = RoundLog(ROOT), np.broadcast_to(np.zeros(1, "float32"), 1 << 28)
    for index in range(9):
        assert round_log.synced
        head = Head(str(index), round_log.head.id, index + 1, (index, WORK), index)
        round_log.append(Entry(Plan("", head, Report(), {}, {}, []), vector))
    assert (round_log.synced, len(round_log.backlog)) == (False, 0)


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
    blobs, left_out = serialization.flatten({"tensors": tensors, "plain": plain, "function": print})
    state = serialization.unflatten(blobs)
    torch.testing.assert_close(state["tensors"], tensors, atol=0, rtol=0)
    assert (state["plain"], type(state["plain"]["milestones"]), left_out) == (plain, Counter, ["function"])
