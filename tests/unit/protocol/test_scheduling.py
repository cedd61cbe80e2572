"""Splitting a step's samples, and finding the member that holds an exchange up."""

from hypothesis import given
from hypothesis import strategies as st

from lightning_swarm.protocol.messages import Pace, Waiting
from lightning_swarm.protocol.scheduling.quotas import seconds_for, split_samples
from lightning_swarm.protocol.scheduling.stragglers import find_slow_links


@given(st.integers(1, 10**7), st.lists(st.tuples(st.integers(1, 64), st.floats(0.001, 2)), min_size=1, max_size=8))
def test_no_batch_could_have_ended_sooner_on_another_member(samples, speeds):
    paces = {str(number): Pace(*speed) for number, speed in enumerate(speeds)}
    quotas = split_samples(samples, paces, dict.fromkeys(paces, 0.0))
    ends = {name: seconds_for(quotas[name], pace) for name, pace in paces.items()}
    assert sum(quotas.values()) == samples
    assert max(ends.values()) <= min(ends[name] + pace.seconds for name, pace in paces.items()) * (1 + 1e-9)


def test_last_slow_link_of_an_exchange_is_blamed_on_the_end_that_was_slow_on_the_others():
    def culprits(awaited, earlier):
        return find_slow_links(["d"], {"d": Waiting("attempt", awaited, False)}, 4, earlier)

    assert culprits(["c"], set()) == set()
    assert culprits(["c"], culprits(["a", "b", "c"], set())) == {"d"}
