"""Real `Node`s and `Participant`s on a simulated network and clock. Training is a stand-in whose weights are a hash."""

import heapq
import itertools
import random
from collections import defaultdict, deque
from statistics import median_low
from types import SimpleNamespace

import numpy as np

from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.member import Contribution, StartExchange
from lightning_swarm.protocol.messages import WORK, Pace, Report, Stalled, StandingQuota, Waiting, decode, encode, tag
from lightning_swarm.protocol.node import Node, Send
from lightning_swarm.protocol.participant import Participant, RoundStatus, Wait
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.protocol.state_transfer import Snapshot, Upload

METRICS = 1
NO_BATCHES = frozenset()
VECTOR_BYTES = 8


def as_bytes(*numbers):
    return np.array(numbers, np.int64).view(np.uint8)


class SimPeer:
    """A process with exact steps. Its training thread is the generator `train`, which yields what it waits for."""

    def __init__(self, world, name, batch, seconds):
        self.world, self.name, self.batch, self.seconds = world, name, batch, seconds
        self.node = Node(name, b"spec", world.config, 0, 0, world.now)
        self.member = self.node.member
        listener = SimpleNamespace(on_round_taken=ignore, on_replay=ignore, on_left_alone=ignore)
        self.participant = Participant(self.node, world.config, lambda: world.now, lambda _: VECTOR_BYTES, listener)
        self.alive, self.paused_until, self.hung_until = True, 0.0, 0.0
        self.link_seconds, self.norm = 0.0, 1.0
        """What its link adds to an exchange, and the norm of its gradient for one sample."""
        self.delays = []
        """What the operating system adds to each of its next batches."""
        self.weights, self.step, self.total_samples = hash(name), 0, 0
        self.key, self.batches, self.pace = (0, WORK), [], None
        self.busy = self.leaving = False
        self.merged = self.dropped = self.downloads = 0
        self.step_times = []
        self._durations = deque(maxlen=5)
        self._training, self._wait = self.train(), Wait(lambda: self.node.settled)

    @property
    def replays(self):
        return self.participant.replays

    def run(self, action):
        """Do something in this peer's process, once it is running."""
        if not self.alive:
            return
        if self.world.now < self.paused_until:
            self.world.at(self.paused_until, self.run, action)
            return
        action()
        self.node.update(self.world.now)
        while not self.busy and self.world.now >= self.hung_until:
            self.serve_state()
            if not self._wait.done():
                break
            self._wait = next(self._training)
        while self.node.outbox:
            match effect := self.node.outbox.pop(0):
                case Send(to, message):
                    self.world.send(self, to, encode(message))
                case Upload(to, request_id, snapshot):
                    for frame in self.node.transfers.uploads.frames(to, request_id, snapshot):
                        self.world.send(self, to, *frame)
                case StartExchange():
                    self.world.start_exchange(self, effect)
        if self.node.released:
            self.world.kill(self)

    def tick(self):
        self.node.tick(self.world.now)
        self.world.at(self.world.now + self.world.tick, self.run, self.tick)

    def serve_state(self):
        if self.key[1] == WORK and self.node.transfers.uploads.requests:
            snapshot = Snapshot(self.member.round_log.applied, [as_bytes(self.weights, self.total_samples, self.step)])
            for name, request in self.node.transfers.take_due(self.world.now).items():
                self.node.outbox.append(Upload(name, request.id, snapshot))

    def train(self):
        while True:
            outcome = yield from self.run_round(self.key, self.batches, len(self.batches) * self.batch)
            if outcome is RoundStatus.MORE:
                yield from self.run_batch()
            elif outcome is RoundStatus.OUTDATED:
                yield from self.download()
            elif self.key[1] == WORK:
                self.apply(outcome)
            else:
                self.key = (self.step, WORK)

    def run_round(self, key, batches, samples=0, wait=True):
        outcome = yield from self.participant.run_round(key, samples, self.pace, None, wait=wait)
        while outcome is RoundStatus.CONTRIBUTE:
            total = len(batches) * self.batch
            report = Report(size=int(key[1] == WORK), samples=total, norm=total and total * self.norm)
            contribution = Contribution(report, self.world.vector_of(frozenset(batches)))
            outcome = yield from self.participant.run_round(key, samples, self.pace, contribution, wait=wait)
        return outcome

    def run_batch(self):
        delay = self.delays.pop(0) if self.delays else 0.0
        self.busy = True
        end = self.world.now + self.seconds * self.world.jitter() + delay
        self.world.at(end, self.run, lambda: setattr(self, "busy", False))
        yield Wait(lambda: True)
        self._durations.append(self.seconds + delay)
        self.pace = Pace(self.batch, median_low(self._durations))
        self.batches.append((next(self.world.ids), self.batch, self.weights))

    def apply(self, entry):
        batches = self.world.batches_in(entry.vector)
        assert all(weights == self.weights for *_, weights in batches), "a batch from other weights was merged"
        assert entry.plan.report.samples >= self.world.config.target_batch_size
        assert entry.key == (self.step, WORK)
        self.merge(entry, self.batches)
        self.step, self.batches = self.step + 1, []
        self.key = (self.step, METRICS if self.step % 5 == 0 else WORK)

    def merge(self, entry, own):
        batches = self.world.batches_in(entry.vector)
        self.world.check_step(self, entry.plan, batches)
        mine = len(batches.intersection(own))
        self.merged += mine * self.batch
        self.dropped += len(own) - mine
        self.weights, self.total_samples = hash((self.weights, batches)), entry.plan.head.samples
        self.step_times.append(self.world.now)

    def download(self):
        if snapshot := (yield from self.participant.download([])):
            self.weights, self.total_samples, self.step = snapshot.blobs[0].view(np.int64).tolist()
            self.downloads += 1
            self.hung_until = self.world.now + self.world.random.random()  # Loading takes time.
        else:
            self.participant.start_over(self.step, self.total_samples)
        self.dropped += len(self.batches)
        self.key, self.batches = (self.step, WORK), []


class OverlappingPeer(SimPeer):
    """Takes steps of its own, and merges every `span` of them while it goes on."""

    def train(self):
        pending, due = None, 0.0
        while True:
            outcome = pending and (yield from self.run_round(*pending, wait=False))
            if outcome in (None, RoundStatus.UNDECIDED):
                outcome = yield from self.participant.standing_quota(self.step, self.pace, self.step)
            if isinstance(outcome, StandingQuota):
                quota = 0 if self.step < outcome.skip_to else outcome.samples
                ends_round = (self.step + 1) % self.world.config.span == 0
                if due + quota - 1e-6 > len(self.batches) * self.batch:
                    yield from self.run_batch()
                elif pending and (ends_round or not pending[1]):
                    outcome = yield from self.run_round(*pending)
                elif ends_round:
                    pending = (self.step, WORK), self.batches
                    self.step, self.batches, due = self.step + 1, [], 0.0
                else:
                    self.step, due = self.step + 1, due + quota
            if isinstance(outcome, Entry):
                is_own = pending and pending[0] == outcome.key
                self.merge(outcome, pending[1] if is_own else [])
                pending = None if is_own else pending
            elif outcome is RoundStatus.SKIPPED:
                pending = None
            elif outcome is RoundStatus.OUTDATED:
                yield from self.download()
                pending, due = None, 0.0


def ignore(*_):
    pass


class World:
    def __init__(self, seed, target=64, latency=0.01, noise=0.2, tick=0.1, **config):
        self.random = random.Random(seed)
        self.config = ProtocolConfig(
            target_batch_size=target, **{"matchmaking_time": 1.0, "heartbeat_timeout": 2.0} | config
        )
        self.now, self.latency, self.noise, self.tick = 0.0, latency, noise, tick
        self.peers, self.cut = {}, set()
        self.ids = itertools.count()
        self.steps, self.overshoots = {}, 0
        self._batches, self._vectors = {}, []
        self._events, self._last_delivery = [], defaultdict(float)
        self._attempts = defaultdict(lambda: SimpleNamespace(started={}, seconds={}, result=None))

    @property
    def live(self):
        return [peer for peer in self.peers.values() if peer.alive]

    def jitter(self):
        return 1 + self.noise * (2 * self.random.random() - 1)

    def at(self, time, action, *args):
        heapq.heappush(self._events, (time, next(self.ids), action, args))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        self.now = end

    def add(self, batch=8, seconds=0.05, clock_error=0.0, client=False):
        name = f"{client:d}{int((1000 + self.now + clock_error) * 1000):013x}-{len(self.peers):04d}"
        known = list(self.peers)
        peer = self.peers[name] = (OverlappingPeer if self.config.overlaps(0) else SimPeer)(self, name, batch, seconds)
        self._batches[tag(name)] = batch

        def look():
            peer.node.probe([each.name for each in self.live])
            self.at(self.now + 3, peer.run, look)

        peer.run(lambda: peer.node.start(known, self.now))
        self.at(self.now + self.tick * self.random.random(), peer.run, peer.tick)
        self.at(self.now + 1, peer.run, look)
        return peer

    def connected(self, source, target):
        return source.alive and target.alive and (source.name, target.name) not in self.cut

    def send(self, source, name, header, body=b""):
        target = self.peers[name]
        if not target.alive:
            self._deliver(target, source, lambda: source.node.lost(name, self.now))
        elif self.connected(source, target):
            message = decode(header)
            self._deliver(source, target, lambda: target.node.receive(source.name, message, self.now, body))

    def _deliver(self, source, target, action):
        link = source.name, target.name
        time = self._last_delivery[link] = max(self._last_delivery[link], self.now + self.latency * self.jitter())
        self.at(time, self._arrive, target, link, action)

    def _arrive(self, target, link, action):
        if self.now < target.paused_until:
            self.at(target.paused_until, self._arrive, target, link, action)
        else:
            target.run(action)

    def kill(self, peer):
        peer.alive = False
        for other in self.live:
            self.reset_link(peer, other)

    def reset_link(self, source, target):
        if (source.name, target.name) not in self.cut:
            self._deliver(source, target, lambda: target.node.lost(source.name, self.now))

    def partition(self, pairs):
        self.cut |= {(a.name, b.name) for a, b in pairs}

    def heal(self):
        """Streams that lost bytes are reset, as TCP never delivers around a gap."""
        cut, self.cut = self.cut, set()
        for source, target in sorted(cut):
            self.reset_link(self.peers[source], self.peers[target])
            self.reset_link(self.peers[target], self.peers[source])

    def vector_of(self, batches):
        """A vector is the index of the set of batches that it stands for."""
        self._vectors.append(batches)
        return as_bytes(len(self._vectors) - 1)

    def batches_in(self, vector):
        return NO_BATCHES if vector is None else self._vectors[vector.view(np.int64)[0]]

    def start_exchange(self, peer, start):
        attempt = self._attempts[start.attempt]
        attempt.started[peer.name] = start.vector
        needed = {*start.sources, *start.reducers}
        slow = [name for name in sorted(needed) if self.peers[name].link_seconds]
        link_seconds = max(self.peers[name].link_seconds for name in [*slow, peer.name])
        if slow and peer.name not in slow:
            self.at(self.now + 0.05, peer.run, lambda: peer.member.tell(Waiting(start.attempt, slow, True)))
        self.at(self.now + 3 + link_seconds, peer.run, lambda: self._stall(peer, start.attempt, needed))
        attempt.seconds[peer.name] = link_seconds
        if needed <= attempt.started.keys():
            if attempt.result is None:
                parts = (self.batches_in(attempt.started[name]) for name in start.sources)
                attempt.result = self.vector_of(NO_BATCHES.union(*parts))
            for name in sorted(attempt.seconds):
                delay = self.latency * (1 + 4 * self.random.random()) + attempt.seconds.pop(name)
                self.at(self.now + delay, self._finish, self.peers[name], start.attempt, needed, attempt.result)

    def _finish(self, peer, attempt, needed, result):
        if all(self.connected(self.peers[name], peer) for name in needed):
            peer.run(lambda: peer.member.exchanged(attempt, result))

    def _stall(self, peer, attempt, needed):
        if peer.member.plan and peer.member.plan.attempt == attempt:
            suspects = [name for name in needed if not self.connected(self.peers[name], peer)]
            peer.member.tell(Stalled(attempt, sorted(suspects or needed)))

    def check_step(self, peer, plan, batches):
        if plan.head.id not in self.steps:
            samples = sum(size for _, size, _ in batches)
            assert samples == plan.report.samples
            assert len(plan.samples_by_member) + len(plan.refused) >= self.config.min_peers
            assert plan.head.samples == peer.total_samples + samples
            room = sum(self._batches[each] for each in plan.samples_by_member)
            self.overshoots += samples > self.config.target_batch_size * self.config.span + room
        assert self.steps.setdefault(plan.head.id, (peer.weights, batches)) == (peer.weights, batches)

    def is_one_swarm(self):
        names = sorted(peer.name for peer in self.live)
        return all(
            peer.node.members == names and peer.member.round_log.synced and not peer.leaving for peer in self.live
        )

    def assert_one_swarm(self, patience=0.0):
        """Within `patience`, all live peers are one group. Then each applies two new rounds, to the same weights."""
        deadline, applied = self.now + patience + 30, {}
        while applied is not None:
            assert self.now < deadline, "no progress as one swarm"
            if not self.is_one_swarm():
                assert self.now < deadline - 30, "the swarm is split"
                applied = {}
            elif not applied:
                newest = max(peer.total_samples for peer in self.live)
                applied = {peer: set() for peer in self.live}
            else:
                for peer, seen in applied.items():
                    seen.update([(peer.total_samples, peer.weights)] * (peer.total_samples > newest))
                if all(len(seen) > 1 for seen in applied.values()):
                    states = set().union(*applied.values())
                    assert len(states) == len(dict(states)), "members hold different weights"
                    applied = None
            self.run(0.1)
