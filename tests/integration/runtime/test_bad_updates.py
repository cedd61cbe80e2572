"""Real peers, one of which sends what no healthy peer would."""

import pytest
import torch

from benchmarks.faults.spoiling import spoil
from lightning_swarm import SwarmError
from tests.support.harness import Net, assert_matches_replay, assert_one_model, under

SWARM = {"target_batch_size": 48}

FAULTS = {
    "not finite": {"factor": torch.nan},
    "outsized": {"factor": 1000},
    "absurd sample count": {"samples": 10**9},
    "not as declared": {"factor": 1000, "lie": True},
}


@pytest.mark.parametrize("reason", FAULTS)
def test_bad_updates_are_left_out_and_attributed(peers, reason):
    *honest, bad = peers.train(SWARM, {}, {}, {"prepare": lambda: spoil(**FAULTS[reason])}, max_steps=10)
    assert_one_model(*honest, bad)
    assert_matches_replay(honest, Net())
    (counts,) = honest[0].stats.refused_updates.values()
    assert counts.keys() == {reason}
    assert bad.said(f"peer {next(iter(honest[0].stats.refused_updates))} has joined")
    assert bad.said("its updates keep being refused")
    assert (bad.stats.samples, bad.end) == (0, 10)


def test_update_of_another_shape_is_left_out(peers):
    started = [peers.start(SWARM, together=3, max_steps=6) for _ in range(2)]
    peers.start(SWARM, together=3, prepare=lambda: spoil(size=7), max_steps=6)
    honest = [each.result() for each in started]
    assert_matches_replay(honest, Net())
    assert [counts.keys() for counts in honest[0].stats.refused_updates.values()] == [{"another shape"}]


def test_run_that_diverges_on_every_peer_ends_with_the_cause(peers):
    model = Net(lambda model: torch.optim.SGD(model.parameters(), lr=1000))
    with pytest.raises(SwarmError, match="lower the learning rate"):
        peers.train(SWARM, {}, {}, model=model, max_steps=100)


@under("delayed", "diloco")
@pytest.mark.parametrize("reason", ["not finite", "outsized"])
def test_bad_updates_are_left_out_while_rounds_overlap(peers, reason, algorithm):
    spoilt = {"prepare": lambda: spoil(**FAULTS[reason])}
    *honest, bad = peers.train(SWARM | algorithm, {}, {}, spoilt, model=Net(pause=0.02), max_steps=18)
    assert_one_model(*honest, bad)
    assert [counts.keys() for counts in honest[0].stats.refused_updates.values()] == [{reason}]
    assert (bad.stats.samples, honest[0].weights[18].abs().max() < 3) == (0, True)
