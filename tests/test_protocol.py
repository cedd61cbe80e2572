"""The protocol under seeded fault schedules, in memory. `World` checks every applied step as it happens."""

import itertools

import pytest
from simulation import World

pytestmark = pytest.mark.timeout(300)


def swarm_of(count, seed=0, **settings):
    world = World(seed, **settings)
    peers = [world.add() for _ in range(count)]
    world.run(4)
    return world, peers


def longest_pause(peer, since):
    times = [time for time in peer.step_times if time > since]
    return max(later - earlier for earlier, later in itertools.pairwise([since, *times]))


def inject_fault(world):
    choose, live = world.random, world.live
    victim = choose.choice([min(live, key=lambda peer: peer.name), choose.choice(live)])
    others = [peer for peer in live if peer is not victim]
    fault = choose.choice(["kill", "goodbye", "freeze", "hang", "join", "split", "one way", "pair", "reset", "heal"])
    if fault == "join" or not others:
        world.add(choose.choice([3, 8, 32]), choose.uniform(0.02, 0.3), clock_error=choose.choice([0, -300, 300]))
    elif fault == "kill":
        world.kill(victim)
    elif fault == "goodbye" and len([peer for peer in live if not hasattr(peer, "left")]) > 1:
        victim.left = victim.hung_until = float("inf")
        victim.run(victim.node.leave)
    elif fault == "freeze":
        victim.paused_until = max(victim.paused_until, world.now + choose.uniform(0.1, 6))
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
    world = World(seed, target=16 * count, latency=[0.001, 0.01, 0.05][seed % 3])
    for _ in range(count):
        world.add(world.random.choice([3, 8, 32]), world.random.uniform(0.05, 0.3))
        world.run(world.random.choice([0, 0.01, 0.5]))
    for _ in range(6):
        world.run(world.random.choice([0.001, 0.05, 1, 3]) * world.random.random())
        if world.live:
            inject_fault(world)
    world.heal()
    world.run(24)
    assert not any(hasattr(peer, "left") for peer in world.live), "a goodbye never ended"
    world.assert_one_swarm()


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_faults_end_in_one_swarm(first_seed):
    for seed in range(first_seed, first_seed + 50):
        try:
            run_schedule(seed, count=2 + seed % 5)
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
    assert longest_pause(first, hung_at) < world.rules.matchmaking_time + 0.8
    assert third.downloads == downloads


def test_side_with_more_samples_wins_a_partition():
    world, (senior, *others) = swarm_of(3)
    world.partition([pair for peer in others for pair in [(senior, peer), (peer, senior)]])
    world.run(15)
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
    world.run(10)
    before = first.step
    world.run(5)
    assert first.step > before + 5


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
