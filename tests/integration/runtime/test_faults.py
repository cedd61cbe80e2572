"""Real processes that are killed, frozen, late or stuck. tests/simulation has far more schedules, in memory."""

import itertools
import math
import os
import signal
import time

import psutil
import pytest

from lightning_swarm import SwarmError, SwarmTimeoutError
from lightning_swarm.errors import log
from lightning_swarm.exchange.all_reduce import AllReduce
from lightning_swarm.exchange.runner import ExchangeRunner
from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.messages import Chunk
from lightning_swarm.protocol.state_transfer import Uploads
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.seed import seed_node
from tests.support.harness import (
    Net,
    Validated,
    assert_matches_replay,
    assert_one_model,
    hold_for_peers,
    loader,
    mostly_exhaustive,
    on,
    under,
    wait_until,
)

SWARM = {"target_batch_size": 48}


def longest_pause(record):
    return max(later - earlier for earlier, later in itertools.pairwise(record.times.values()))


def once(action):
    calls = itertools.count()
    return lambda *args: next(calls) or action()


def in_a_batch(action, step):
    """Once, from that step on. On a busy machine, a peer may get no batch in the step itself."""
    act = once(action)
    return on("on_after_backward", lambda trainer, _: trainer.global_step >= step and act())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_exchange(reduced):
    """Die on the fifth piece of a vector, or of a result, that arrives."""
    accept, pieces = AllReduce.accept, itertools.count(1)

    def faulty(self, sender, chunk, body):
        if chunk.reduced == reduced and next(pieces) == 5:
            die()
        accept(self, sender, chunk, body)

    AllReduce.accept = faulty


@pytest.mark.parametrize("victim", [0, 1], ids=["coordinator", "follower"])
@pytest.mark.parametrize(
    "fault",
    [
        {"callbacks": [in_a_batch(die, 4)]},
        {"prepare": lambda: die_in_exchange(reduced=False)},
        {"prepare": lambda: die_in_exchange(reduced=True)},
    ],
    ids=["in a batch", "while reducing", "while receiving"],
)
def test_survivors_of_a_kill_lose_nothing(peers, victim, fault):
    started = [peers.start(SWARM, together=3, max_steps=12, **(fault if i == victim else {})) for i in range(3)]
    records = [process.result() for process in started if process is not started[victim]]
    started[victim].process.join(10)
    assert started[victim].process.exitcode == -signal.SIGKILL
    assert_one_model(*records)
    assert all(record.end == 12 and not record.stats.dropped_batches for record in records)
    assert any(record.said("is out of reach") for record in records)
    assert sum(len(record.samples.get(11, [])) for record in records) >= 48


@pytest.mark.parametrize("victim", [0, 1], ids=["coordinator", "follower"])
def test_frozen_member_is_left_behind_and_replays_what_it_missed(peers, tmp_path, victim):
    def freeze():
        (tmp_path / "frozen").touch()
        os.kill(os.getpid(), signal.SIGSTOP)

    swarm = SWARM | {"network": {"heartbeat_timeout": 1.0}}
    own = [{"callbacks": [hold_for_peers(3, 20, tmp_path / "gone on")]} for _ in range(3)]
    own[victim] = {"callbacks": [in_a_batch(freeze, 4)]}
    common = {"model": Net(pause=0.005), "data": loader(8, 288), "max_epochs": 10}
    started = [peers.start(swarm, together=3, **common, **each) for each in own]
    wait_until((tmp_path / "gone on").exists)
    os.kill(started[victim].process.pid, signal.SIGCONT)
    records = [process.result() for process in started]
    assert_one_model(*records)
    assert records[victim].stats.dropped_batches.keys() == {"late"}
    assert (records[victim].stats.downloads, records[victim].stats.replays) == (victim, 1)
    assert records[victim].weights.keys() == set(range(61))
    assert [(record.end, record.final_epoch) for record in records] == [(60, 10)] * 3
    assert records[victim].samples.keys() & set(range(25, 60))


def test_late_batch_is_dropped_after_matchmaking_time_and_its_peer_replays(peers, tmp_path):
    def hang():
        wait_until((tmp_path / "gone on").exists)

    gone_on = on("on_train_batch_start", lambda *_: (tmp_path / "gone on").touch(), step=20)
    first, late = peers.train(
        SWARM | {"matchmaking_time": 0.5},
        {"callbacks": [gone_on]},
        {"callbacks": [in_a_batch(hang, 4)]},
        model=Validated(pause=0.005),
        val=loader(8, 64),
        max_steps=60,
    )
    assert_one_model(first, late)
    assert (late.stats.downloads, late.stats.dropped_batches) == (1, {"late": 1})
    assert late.said("raise matchmaking_time")
    assert late.weights.keys() == first.weights.keys()
    assert late.validations == first.validations
    del late.samples[min(step for step in late.samples if step >= 4)]
    assert_matches_replay([first, late], Net())


def swallow_pieces(exchanges):
    """Lose all that arrives of so many exchanges, from the third on, as a link that has gone bad would."""
    receive, attempts = ExchangeRunner.receive, {}

    async def faulty(self, sender, chunk: Chunk, body):
        if not 2 <= attempts.setdefault(chunk.attempt, len(attempts)) < 2 + exchanges:
            await receive(self, sender, chunk, body)

    ExchangeRunner.receive = faulty


@pytest.mark.parametrize("option", ["next_chunk_timeout", "allreduce_timeout"])
def test_stalled_exchange_is_retried(peers, option):
    # Without the option, the stall would outlast wait_timeout.
    swarm = SWARM | {option: 0.5, "network": {"wait_timeout": 10}}
    records = peers.train(swarm, {}, {"prepare": lambda: swallow_pieces(1)}, max_steps=6)
    assert_one_model(*records)
    assert_matches_replay(records, Net())
    assert longest_pause(records[0]) > 0.3


def test_averaging_timeout_ends_a_stalled_step(peers):
    limited = SWARM | {"averaging_timeout": 1, "matchmaking_time": 1, "shutdown_timeout": 0.2}
    first = peers.start(SWARM, together=2, max_steps=6)
    second = peers.start(limited, together=2, prepare=lambda: swallow_pieces(math.inf), max_steps=6)
    with pytest.raises(SwarmTimeoutError, match="longer than averaging_timeout=1 s"):
        second.result(20)  # Without shutdown_timeout, it would stay for the stalled exchange.
    assert first.result().end == 6


def test_shutdown_timeout_bounds_the_goodbye(peers, tmp_path):
    def freeze():
        wait_until((tmp_path / "ending").exists)
        os.kill(os.getpid(), signal.SIGSTOP)

    def end(trainer, model):
        (tmp_path / "ending").touch()
        wait_until(lambda: psutil.Process(coordinator).status() == psutil.STATUS_STOPPED)

    swarm = SWARM | {"network": {"heartbeat_timeout": 600}}
    coordinator = peers.start(swarm, together=2, callbacks=[on("on_train_end", once(freeze))], max_steps=2).process.pid

    def without_a_default():  # So that only the option can end the wait.
        ProtocolConfig.__init__.__kwdefaults__["shutdown_timeout"] = 600.0

    ending = {"callbacks": [on("on_train_end", end)], "prepare": without_a_default, "max_steps": 2}
    leaver = peers.start(swarm | {"shutdown_timeout": 0.1}, **ending)
    wait_until((tmp_path / "ending").exists)
    assert leaver.result().end == 2


def break_uploads(then):
    frames = Uploads.frames

    def faulty(self, *args):
        yield from itertools.islice(frames(self, *args), 3)
        then()

    Uploads.frames = faulty


def test_load_state_timeout_ends_a_stalled_download(peers, tmp_path):
    hold = on("on_train_end", lambda *_: wait_until((tmp_path / "done").exists))
    callbacks = [hold_for_peers(2, 2, tmp_path / "go"), hold]
    peers.start(SWARM, prepare=lambda: break_uploads(lambda: None), callbacks=callbacks, max_steps=4)
    with pytest.raises(SwarmTimeoutError, match="longer than load_state_timeout=1 s"):
        peers.start(SWARM | {"load_state_timeout": 1}, after=tmp_path / "go", max_steps=4).result()


def test_joiner_goes_on_from_another_donor(peers, tmp_path):
    common = {"model": Net(pause=0.02), "max_steps": 40}
    first = peers.start(SWARM, together=2, callbacks=[hold_for_peers(3, 5, tmp_path / "go")], **common)
    donor = peers.start(SWARM, together=2, prepare=lambda: break_uploads(die), **common)
    late = peers.start(SWARM, after=tmp_path / "go", **common | {"model": Net(seed=1)}).result()
    assert_one_model(first.result(), late)
    assert donor.process.exitcode == -signal.SIGKILL
    assert late.stats.samples > 0


def touch_when_logged(text, path):
    def look(record):
        if text in record.getMessage():
            path.touch()
        return True

    return lambda: log.addFilter(look)


def test_joiner_waits_for_its_only_donor_to_come_back(peers, tmp_path):
    swarm, common = SWARM | {"network": {"heartbeat_timeout": 1.0}}, {"model": Net(pause=0.02), "max_steps": 40}
    freeze = once(lambda: os.kill(os.getpid(), signal.SIGSTOP))

    def freeze_before_the_first_upload():
        frames = Uploads.frames
        Uploads.frames = lambda *args: (freeze(), frames(*args))[1]

    hold = hold_for_peers(2, 5, tmp_path / "go")
    donor = peers.start(swarm, prepare=freeze_before_the_first_upload, callbacks=[hold], **common)
    noting = touch_when_logged("out of reach", tmp_path / "lost")
    late = peers.start(swarm, after=tmp_path / "go", prepare=noting, **common)
    wait_until((tmp_path / "lost").exists)
    assert psutil.Process(donor.process.pid).status() == psutil.STATUS_STOPPED
    os.kill(donor.process.pid, signal.SIGCONT)
    records = [donor.result(), late.result()]
    assert records[1].said("out of reach")
    assert_one_model(*records)


def test_joiner_does_not_pass_its_random_weights_off_as_a_lost_swarm(peers, tmp_path):
    swarm = SWARM | {"network": {"heartbeat_timeout": 1.0}}
    peers.start(
        swarm,
        prepare=lambda: break_uploads(die),
        callbacks=[hold_for_peers(2, 5, tmp_path / "go")],
        model=Net(pause=0.02),
        max_steps=400,
    )
    with pytest.raises(SwarmError, match="its last member left before this peer had the state"):
        peers.start(swarm, after=tmp_path / "go", max_steps=400).result()


def kill_daemon():
    psutil.Process().children()[0].kill()


@pytest.mark.parametrize("victim", mostly_exhaustive([0, 1], 0), ids=["coordinator", "follower"])
def test_peer_outlives_its_daemon(peers, victim):
    own = [{}, {}]
    own[victim] = {"callbacks": [in_a_batch(kill_daemon, 3)]}
    records = peers.train(SWARM | {"min_peers": 2}, *own, max_steps=12)
    assert_one_model(*records)
    assert_matches_replay(records, Net())
    assert records[victim].said("has exited, and is started again")
    assert [(record.end, record.stats.downloads) for record in records] == [(12, 0), (12, 1)]


def test_daemon_that_keeps_dying_is_an_error(peers):
    def kill_each_new_one():
        restart = Endpoint.restart

        async def faulty(self):
            await restart(self)
            kill_daemon()

        Endpoint.restart = faulty

    killing = [on("on_after_backward", once(kill_daemon))]
    with pytest.raises(SwarmError, match=r"daemon \(p2pd\) has exited 6 times"):
        peers.start(SWARM, model=Net(pause=0.1), prepare=kill_each_new_one, callbacks=killing, max_steps=200).result()


def test_survivor_of_two_kills_at_once_goes_on(peers):
    dying = {"callbacks": [in_a_batch(die, 4)]}
    swarm = SWARM | {"network": {"heartbeat_timeout": 1.0}}
    *victims, survivor = (peers.start(swarm, together=3, max_steps=12, **own) for own in (dying, dying, {}))
    record = survivor.result()
    assert [victim.process.exitcode for victim in victims] == [-signal.SIGKILL] * 2
    assert (record.end, record.stats.peers, record.stats.dropped_batches) == (12, 1, {})


@pytest.mark.parametrize("error", [-3000, 3000])
def test_peers_whose_clocks_are_far_apart_train_together(peers, error):
    def skew():
        wall, wall_ns = time.time, time.time_ns
        time.time, time.time_ns = (lambda: wall() + error), (lambda: wall_ns() + error * 10**9)

    records = peers.train(SWARM, {}, {"prepare": skew}, max_steps=8)
    assert_one_model(*records)
    assert all(record.stats.samples for record in records)


def test_swarm_outlives_its_seed_node_and_can_be_joined_through_a_member(peers, tmp_path):
    def seed():
        with seed_node() as addresses:
            (tmp_path / "seed").write_text(addresses[0])
            wait_until((tmp_path / "stop").exists)
            die()

    def go_on(trainer, _):
        (tmp_path / "member").write_text(trainer.strategy.addresses[0])
        (tmp_path / "stop").touch()
        wait_until(lambda: trainer.strategy.stats.peers == 3)

    def address_in(name):
        wait_until(lambda: (tmp_path / name).exists() and (tmp_path / name).read_text())
        return SWARM | {"initial_peers": (tmp_path / name).read_text()}

    gone = peers.run(seed)
    common = {"model": Net(pause=0.02), "max_steps": 30}
    first = peers.start(address_in("seed"), together=2, **common)
    second = peers.start(
        address_in("seed"), together=2, callbacks=[on("on_train_batch_start", go_on, step=3)], **common
    )
    gone.process.join(60)
    records = [each.result() for each in (peers.start(address_in("member"), **common), first, second)]
    assert_one_model(*records)
    assert (gone.process.exitcode, records[0].stats.samples > 0) == (-signal.SIGKILL, True)


@under("delayed", "diloco")
@pytest.mark.parametrize(
    ("victim", "fault"),
    [(0, {"prepare": lambda: die_in_exchange(reduced=True)}), (1, {"prepare": lambda: die_in_exchange(reduced=False)})],
    ids=["coordinator while receiving", "follower while reducing"],
)
def test_survivors_of_a_kill_stay_one_model_while_rounds_overlap(peers, victim, fault, algorithm):
    own = [fault if index == victim else {} for index in range(3)]
    model = Net(pause=0.02, width=40)  # Wide enough for each peer to reduce a block of a codec.
    started = [peers.start(SWARM | algorithm, together=3, model=model, max_steps=24, **each) for each in own]
    records = [process.result() for process in started if process is not started[victim]]
    assert_one_model(*records)
    assert all(record.end == 24 and record.said("is out of reach") for record in records)


@under("delayed", "diloco")
def test_frozen_member_replays_while_rounds_overlap(peers, tmp_path, algorithm):
    swarm = SWARM | algorithm | {"network": {"heartbeat_timeout": 1.0}}
    freezing = [in_a_batch(lambda: os.kill(os.getpid(), signal.SIGSTOP), 7)]
    own = [[hold_for_peers(3, 20, tmp_path / "gone on")]] * 2 + [freezing]
    common = {"model": Net(pause=0.02), "max_steps": 45}
    started = [peers.start(swarm, together=3, callbacks=each, **common) for each in own]
    wait_until((tmp_path / "gone on").exists)
    os.kill(started[2].process.pid, signal.SIGCONT)
    records = [process.result() for process in started]
    assert_one_model(*records)
    assert (records[2].stats.downloads, records[2].stats.replays) == (1, 1)
    assert records[2].samples.keys() & set(range(30, 45))
