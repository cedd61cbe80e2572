"""The protocol under seeded fault schedules, in memory. `World` checks every applied step as it happens."""

import itertools
import math

import pytest

from tests.support.harness import mostly_exhaustive
from tests.support.world import World

pytestmark = pytest.mark.timeout(300)


def swarm_of(count, seed=0, **settings):
    world = World(seed, **settings)
    peers = [world.add() for _ in range(count)]
    world.run(4)
    return world, peers


def longest_pause(peer, since):
    times = [time for time in peer.step_times if time > since]
    return max(later - earlier for earlier, later in itertools.pairwise([since, *times]))


def isolate(world, victim):
    world.partition([pair for peer in world.live if peer is not victim for pair in [(victim, peer), (peer, victim)]])


def inject_fault(world):
    choose, live = world.random, world.live
    victim = choose.choice([min(live, key=lambda peer: peer.name), choose.choice(live)])
    others = [peer for peer in live if peer is not victim]
    fault = choose.choice(
        [
            "kill",
            "goodbye",
            "freeze",
            "hang",
            "join",
            "split",
            "one way",
            "pair",
            "reset",
            "heal",
            "sleep",
            "slow link",
            "bad updates",
        ]
    )
    if fault == "join" or not others:
        clock_error, client = choose.choice([0, -300, 300]), choose.random() < 0.2
        world.add(choose.choice([3, 8, 32]), choose.uniform(0.05, 0.3), clock_error, client)
    elif fault == "kill":
        world.kill(victim)
    elif fault == "goodbye" and len([peer for peer in live if not peer.leaving]) > 1:
        victim.leaving, victim.hung_until = True, float("inf")
        victim.run(victim.node.leave)
    elif fault == "freeze":
        victim.paused_until = max(victim.paused_until, world.now + choose.uniform(0.1, 6))
    elif fault == "sleep":
        victim.paused_until = max(victim.paused_until, world.now + choose.uniform(1, 8))
        isolate(world, victim)
    elif fault == "slow link":
        victim.link_seconds = choose.uniform(0.1, 2)
    elif fault == "bad updates":
        victim.norm = choose.choice([1e3, float("nan")])
    elif fault == "hang":
        victim.hung_until = max(victim.hung_until, world.now + choose.uniform(0.1, 6))
    elif fault == "split":
        side = [victim, *choose.sample(others, len(others) // 2)]
        pairs = [(a, b) for a in side for b in live if b not in side]
        world.partition(pairs + [(b, a) for a, b in pairs])
    elif fault == "one way":
        world.partition([choose.choice([(victim, peer), (peer, victim)]) for peer in others])
    elif fault == "pair":
        other = choose.choice(others)
        world.partition([(victim, other), (other, victim)])
    elif fault == "reset":
        world.reset_link(choose.choice(others), victim)
    else:
        world.heal()


def run_schedule(seed, count):
    overlap = {"overlap_from": 0, "span": [1, 4][seed % 8 // 4]} if seed % 4 == 3 else {}
    world = World(seed, target=16 * count, latency=[0.001, 0.01, 0.05][seed % 3], tick=0.2, **overlap)
    for _ in range(count):
        world.add(world.random.choice([3, 8, 32]), world.random.uniform(0.1, 0.4))
        world.run(world.random.choice([0, 0.01, 2 / count]))
    for _ in range(6):
        world.run(world.random.choice([0.001, 0.05, 1, 3]) * world.random.random())
        if world.live:
            inject_fault(world)
    world.run(world.random.choice([0, 1, 5]))
    world.heal()
    if {math.isnan(peer.norm) for peer in world.live if not peer.leaving} == {True}:
        world.add()  # A round whose updates have all been refused stays open until a healthy member comes.
    for peer in world.live:
        peer.link_seconds, peer.norm = 0.0, 1.0
    furthest = max((peer.total_samples for peer in world.live if not peer.leaving), default=0)
    if any(not peer.leaving for peer in world.live):
        world.assert_one_swarm(patience=40)
    assert all(peer.total_samples >= furthest for peer in world.live if not peer.leaving)


def size_of_schedule(seed):
    return {0: 64, 1: 32, 2: 16, 3: 16}.get((seed // 100 + seed % 100) % 100 - 50, 2 + seed % 7)


@pytest.mark.parametrize("first_seed", mostly_exhaustive(range(0, 1000, 100), 0, 100, 200, 300, 400))
def test_random_faults_end_in_one_swarm(first_seed):
    for seed in range(first_seed, first_seed + 100):
        try:
            run_schedule(seed, size_of_schedule(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize("seed", range(10))
def test_healthy_swarm_wastes_nothing_and_stays_near_the_target(seed):
    world = World(seed, target=100, noise=0.5)
    peers = [world.add(batch, seconds) for batch, seconds in [(3, 0.01), (8, 0.05), (32, 0.1), (16, 0.4)]]
    world.run(4)
    dropped = [peer.dropped for peer in peers]
    world.run(20)
    assert [peer.dropped for peer in peers] == dropped
    assert world.overshoots == 0
    assert all(peer.merged for peer in peers)


def test_uneven_members_finish_together():
    world = World(0, target=512, latency=0.0005, noise=0.02)
    fast, slow = world.add(32, 0.02), world.add(32, 0.08)
    world.run(3)
    steps = fast.step
    world.run(26)
    assert fast.step - steps >= 0.95 * 26 / 0.26  # 13 batches and 3 are the best split.
    assert fast.merged == pytest.approx(slow.merged * 13 / 3, rel=0.15)


def test_very_slow_member_costs_little():
    steps = []
    for extra in ([], [0.9]):
        world = World(0, latency=0.001)
        peers = [world.add(8, seconds) for seconds in [0.02, 0.02, *extra]]
        world.run(5)
        before = peers[0].step
        world.run(60)
        steps.append(peers[0].step - before)
    assert steps[1] >= 0.9 * steps[0]


def test_member_that_slows_down_mid_step_loses_nothing():
    world, (first, second) = swarm_of(2, target=800)
    second.seconds *= 6
    world.run(30)
    assert (first.dropped, second.dropped, world.overshoots) == (0, 0, 0)


@pytest.mark.parametrize("victim", [0, 1], ids=["coordinator", "follower"])
@pytest.mark.parametrize("offset", [step * 0.013 for step in range(20)])
def test_killed_member_costs_no_batch_and_no_download(victim, offset):
    world, peers = swarm_of(4)
    world.run(offset)
    survivors = [peer for peer in peers if peer is not peers[victim]]
    before, killed_at = [(peer.dropped, peer.downloads) for peer in survivors], world.now
    world.kill(peers[victim])
    world.run(1)
    world.assert_one_swarm()
    assert [(peer.dropped, peer.downloads) for peer in survivors] == before
    assert longest_pause(survivors[0], killed_at) < 1


def test_hung_member_is_passed_over_and_catches_up_without_a_download():
    world, (first, _, third) = swarm_of(3)
    downloads, hung_at = third.downloads, world.now
    third.hung_until = world.now + 6
    world.run(8)
    world.assert_one_swarm()
    assert longest_pause(first, hung_at) < world.config.matchmaking_time + 0.8
    assert third.downloads == downloads


def test_side_with_more_samples_wins_a_partition():
    world, (senior, *others) = swarm_of(3)
    isolate(world, senior)
    cut_off_at = senior.step
    world.run(25)
    assert senior.step > cut_off_at + 5
    downloads, leading = [peer.downloads for peer in others], others[0].step
    assert senior.step < leading
    world.heal()
    world.run(5)
    world.assert_one_swarm()
    assert [peer.downloads for peer in others] == downloads
    assert senior.step > leading


def test_members_that_cannot_reach_each_other_do_not_stop_the_rest():
    world, (first, second, third) = swarm_of(3)
    world.partition([(second, third), (third, second)])
    world.run(20)  # One of the two sits out, after a second chance.
    before = first.step
    world.run(5)
    assert first.step > before + 15


def test_no_step_without_min_peers():
    world, (first, second) = swarm_of(2, min_peers=2)
    world.kill(second)
    world.run(1)
    stopped_at = first.step
    world.run(10)
    assert first.step == stopped_at > 0
    world.add()
    world.run(3)
    world.assert_one_swarm()


@pytest.mark.parametrize("victim", [0, 2], ids=["coordinator", "follower"])
@pytest.mark.parametrize("overlap", [{}, {"overlap_from": 0, "span": 4}], ids=["exact", "overlapped"])
def test_member_that_was_briefly_cut_off_replays(victim, overlap):
    world, peers = swarm_of(3, matchmaking_time=2.5, **overlap)
    away, downloads = peers[victim], [peer.downloads for peer in peers]
    isolate(world, away)
    world.run(8)
    assert peers[1].step > away.step + 8
    world.heal()
    world.assert_one_swarm(patience=4)
    assert ([peer.downloads for peer in peers], away.replays) == (downloads, 1)


def test_minority_of_a_large_swarm_regroups_without_a_timeout_for_each_senior():
    world, peers = swarm_of(12)
    world.partition([pair for a in peers[:9] for b in peers[9:] for pair in [(a, b), (b, a)]])
    world.run(3 * world.config.heartbeat_timeout)
    assert peers[-1].node.members == [peer.name for peer in peers[9:]]


@pytest.mark.parametrize("slow", [1, 2])
@pytest.mark.parametrize("overlap", [{}, {"overlap_from": 0, "span": 4}], ids=["exact", "overlapped"])
def test_members_with_very_slow_links_cost_little_and_follow_the_run(slow, overlap):
    steps = []
    for extra in (0, slow):
        world, peers = swarm_of(3 + extra, **overlap)
        for peer in peers[3:]:
            peer.link_seconds = 2.0
        before = peers[0].step
        world.run(200)
        steps.append(peers[0].step - before)
    assert steps[1] >= 0.93**slow * steps[0]
    assert peers[-1].step > peers[0].step - 20


def test_nobody_sits_out_if_all_links_are_slow():
    world, peers = swarm_of(4)
    for peer in peers:
        peer.link_seconds = 1.0
    for _ in range(100):
        world.run(1)
        assert not peers[0].node.resting


def test_member_that_keeps_hanging_costs_little():
    steps = []
    for hangs in (False, True):
        world, peers = swarm_of(3 + hangs)
        before = peers[0].step
        for _ in range(100):
            peers[-1].hung_until = world.now + 1.5 * hangs
            world.run(2)
        steps.append(peers[0].step - before)
    assert steps[1] >= 0.9 * steps[0]


@pytest.mark.parametrize("victim", [0, 2], ids=["coordinator", "follower"])
@pytest.mark.parametrize("norm", [1e3, float("nan"), float("inf")])
def test_bad_updates_are_never_merged(victim, norm):
    world, peers = swarm_of(4)
    peers[victim].norm = norm
    world.run(1)
    merged, step = peers[victim].merged, peers[1].step
    world.run(60)
    assert peers[victim].merged == merged
    assert peers[1].step > step + 200
    world.assert_one_swarm()


def test_round_without_a_finite_update_waits_for_a_healthy_member():
    world, peers = swarm_of(2)
    for peer in peers:
        peer.norm = math.nan
    world.run(1)
    stopped_at = peers[0].step
    for peer in peers:
        peer.norm = 1.0
    world.run(10)
    assert peers[0].step == stopped_at
    world.add()
    world.assert_one_swarm(patience=5)


@pytest.mark.parametrize("span", [1, 25])
def test_overlapping_members_of_uneven_speed_stay_abreast_and_near_the_target(span):
    world = World(0, target=128, latency=0.025, noise=0.1, overlap_from=0, span=span)
    batch_seconds = 0.025 if span > 1 else 0.1
    peers = [world.add(16, batch_seconds * slowness) for slowness in (1, 1, 2, 4)]
    world.run(10)
    steps, samples, dropped = peers[0].step, peers[0].total_samples, [peer.dropped for peer in peers]
    world.run(100)
    samples = peers[0].total_samples - samples
    assert samples / (peers[0].step - steps) == pytest.approx(128, rel=0.04)
    assert samples > (0.95 if span > 1 else 0.7) * 100 * 16 * 2.75 / batch_seconds
    assert [peer.dropped for peer in peers] == dropped


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("overlap", [{}, {"overlap_from": 0, "span": 3}], ids=["exact", "overlapped"])
def test_equal_member_keeps_getting_batches_after_noise_far_longer_than_a_batch(seed, overlap):
    world = World(seed, target=32, latency=0.0002, starting_peers=2, **overlap)
    steady, disturbed = (world.add(8, 0.0005) for _ in range(2))
    while steady.step < 30:
        world.run(0.001)
    for _ in range(3):
        disturbed.delays = [world.random.uniform(0.02, 0.04) for _ in range(4)]
        step, merged = steady.step, disturbed.merged
        while steady.step < step + 60:
            world.run(0.001)
        assert not disturbed.delays
        assert disturbed.merged - merged > 0.3 * 60 * 32


@pytest.mark.parametrize("overlap", [{}, {"overlap_from": 0, "span": 3}], ids=["exact", "overlapped"])
def test_member_that_is_always_as_slow_as_that_noise_costs_little(overlap):
    steps = []
    for extra in ([], [0.04]):
        world = World(0, target=32, latency=0.0002, **overlap)
        peers = [world.add(8, seconds) for seconds in [0.002, 0.002, *extra]]
        world.run(2)
        assert peers[-1].merged
        before = peers[0].step
        world.run(1)
        steps.append(peers[0].step - before)
    assert steps[1] >= 0.9 * steps[0]
