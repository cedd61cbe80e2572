"""The training state's digests and encoding."""

import contextlib
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given

from lightning_swarm import SwarmError
from lightning_swarm.training.state import serialization
from lightning_swarm.training.state.reconcile import digests
from tests.support.fuzzing import VAST, blob, damaged, thorough

STATE = serialization.flatten({"a": [torch.ones(2, 2), (1, "x"), np.ones(1), 2**80], 3: Counter([1])})[0]


@thorough
@given(damaged(STATE[0]))
def test_state(outline):
    with contextlib.suppress(SwarmError):
        serialization.unflatten([blob(outline), *STATE[1:]])


@pytest.mark.parametrize("data", VAST, ids=["deep", "long list", "long bytes"])
def test_deep_or_vast_input_is_refused(data):
    with pytest.raises(SwarmError):
        serialization.unflatten([blob(data)])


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
