"""Real `Node`s on a simulated network and clock, with a stand-in for training whose weights are a hash."""

import heapq
import itertools
import random
from collections import defaultdict
from types import SimpleNamespace

from lightning_swarm.config.protocol import ProtocolConfig
from lightning_swarm.protocol.member import Contribution, StartExchange
from lightning_swarm.protocol.messages import WORK, Pace, Report, Stalled, Waiting, decode, encode, tag
from lightning_swarm.protocol.node import Node, Send

METRICS = 1
NO_BATCHES = frozenset()


class SimPeer:
    def __init__(self, world, name, batch, seconds):
        self.world, self.name, self.batch, self.seconds = world, name, batch, seconds
        self.node = Node(name, b"spec", world.config, 0, 0, world.now)
        self.member = self.node.member
        self.alive, self.paused_until, self.hung_until = True, 0.0, 0.0
        self.link_seconds, self.norm = 0.0, 1.0
        """What its link adds to an exchange, and the norm of its gradient for one sample."""
        self.weights, self.step, self.total_samples = hash(name), 0, 0
        self.key, self.batches, self.pace = (0, WORK), [], None
        self.busy = self.leaving = False
        self.merged = self.dropped = self.downloads = self.replays = 0
        self.step_times = []

    def run(self, action):
        """Do something in this peer's process, once it is running."""
        if not self.alive:
            return
        if self.world.now < self.paused_until:
            self.world.at(self.paused_until, self.run, action)
            return
        action()
        while not self.busy and self.node.settled and self.world.now >= self.hung_until and self.train():
            pass
        self.node.update(self.world.now)
        while self.node.outbox:
            match effect := self.node.outbox.pop(0):
                case Send(to, message):
                    self.world.send(self, to, message)
                case StartExchange():
                    self.world.start_exchange(self, effect)
        if self.node.released:
            self.world.kill(self)

    def tick(self):
        self.node.tick(self.world.now)
        self.world.at(self.world.now + self.world.tick, self.run, self.tick)

    def train(self):
        """Take one action. False if there is none to take."""
        member, round_log = self.member, self.member.round_log
        if not round_log.synced or (member.resting and not round_log.backlog):
            return self.catch_up()
        if round_log.backlog and round_log.backlog[0].key <= self.key:
            self.apply(round_log.take())
        elif round_log.head.key >= self.key:
            self.key = (self.step, WORK)
        elif member.wanted(self.key) > len(self.batches) * self.batch:
            member.reach(self.key, None)
            self.start_batch()
        elif member.key != self.key or member.contribution is None:
            self.contribution(self.key, self.batches)
        else:
            return False
        return True

    def contribution(self, key, batches):
        samples = len(batches) * self.batch
        self.member.pace = self.pace
        report = Report(size=int(key[1] == WORK), samples=samples, norm=samples and samples * self.norm)
        self.member.reach(key, Contribution(report, frozenset(batches)))
        self.node.update(self.world.now)

    def start_batch(self):
        self.busy = True
        self.world.at(self.world.now + self.seconds * self.world.jitter(), self.run, self.finish_batch)

    def finish_batch(self):
        self.busy, self.pace = False, Pace(self.batch, self.seconds)
        self.batches.append((next(self.world.ids), self.batch, self.weights))

    def apply(self, entry):
        if entry.key[1] == WORK:
            assert all(weights == self.weights for *_, weights in entry.vector), "a batch from other weights was merged"
            assert entry.plan.report.samples >= self.world.config.target_batch_size
            assert entry.key == (self.step, WORK)
            self.merge(entry, self.batches)
            self.step, self.batches = self.step + 1, []
            self.key = (self.step, METRICS if self.step % 5 == 0 else WORK)

    def merge(self, entry, own):
        batches = entry.vector or NO_BATCHES
        self.world.check_step(self, entry.plan, batches)
        mine = len(batches.intersection(own))
        self.merged += mine * self.batch
        self.dropped += len(own) - mine
        self.weights, self.total_samples = hash((self.weights, batches)), entry.plan.head.samples
        self.step_times.append(self.world.now)

    def catch_up(self):
        member, round_log = self.member, self.member.round_log
        if member.view and member.view.head is None:
            self.node.start_over(self.step, self.total_samples)
            self.begin_at(self.step)
            return True
        donors = [self.world.peers[name] for name in self.node.members if name not in (self.name, *self.node.resting)]
        donors = [each for each in donors if self.world.connected(self, each) and each.paused_until <= self.world.now]
        since, until = (round_log.head, None) if round_log.synced else (round_log.replay_from, round_log.applied.id)
        for donor in donors if since else ():
            entries = donor.member.round_log.between(since.id, until)
            if entries is not None and round_log.splice(entries):
                self.replays += until is not None
                return bool(entries)
        for donor in donors:
            theirs = donor.member.round_log
            if theirs.synced and donor.key[1] == WORK:
                round_log.give_up()
                if member.resting:
                    round_log.restart(theirs.applied, synced=True)
                if round_log.resume_from(theirs.applied):
                    self.weights, self.total_samples = donor.weights, donor.total_samples
                    self.begin_at(donor.step)
                    self.downloads += 1
                    self.hung_until = self.world.now + self.world.random.random()
                    return False
        return False

    def begin_at(self, step):
        self.dropped += len(self.batches)
        self.step, self.key, self.batches = step, (step, WORK), []


class OverlappingPeer(SimPeer):
    """Takes steps of its own, and merges every `span` of them while it goes on."""

    pending, due = None, 0.0

    def train(self):
        member, round_log, span = self.member, self.member.round_log, self.world.config.span
        if not round_log.synced or (member.resting and not round_log.backlog and round_log.head.steps <= self.step):
            return self.catch_up()
        if round_log.backlog and round_log.backlog[0].key[0] < self.step:
            entry = round_log.take()
            own = self.pending[1] if self.pending and self.pending[0] == entry.key else []
            self.merge(entry, own)
            return True
        if self.pending and round_log.head.key >= self.pending[0]:
            self.pending = None
        if self.pending and not member.contribution and not member.resting:
            self.contribution(*self.pending)
        if member.key is None or (member.pace is None and self.pace):
            member.pace = self.pace
            member.reach(member.key or round_log.head.key, member.contribution)
        behind = round_log.head.steps > self.step
        if not behind and member.share is None:
            return False
        share = 0 if behind or self.step < member.share.skip_to else member.share.samples
        ends_round = (self.step + 1) % span == 0
        if self.due + share - 1e-6 > len(self.batches) * self.batch:
            self.start_batch()
        elif self.pending and (ends_round or not self.pending[1]):
            return False
        elif ends_round:
            self.pending = (self.step, WORK), self.batches
            self.contribution(*self.pending)
            self.step, self.batches, self.due = self.step + 1, [], 0.0
        else:
            self.step, self.due = self.step + 1, self.due + share
        return True

    def begin_at(self, step):
        super().begin_at(step)
        self.pending, self.due = None, 0.0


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
        self._batches = {}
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

    def send(self, source, name, message):
        target = self.peers[name]
        if not target.alive:
            self._deliver(target, source, lambda: source.node.lost(name, self.now))
        elif self.connected(source, target):
            message = decode(encode(message))
            self._deliver(source, target, lambda: target.node.receive(source.name, message, self.now))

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
            attempt.result = attempt.result or NO_BATCHES.union(*(attempt.started[name] for name in start.sources))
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
