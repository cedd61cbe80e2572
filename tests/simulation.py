"""Real `Node`s on a simulated network and clock, with a stand-in for training whose weights are a hash."""

import heapq
import itertools
import random
from collections import defaultdict
from types import SimpleNamespace

from lightning_swarm.swarm.member import AbortExchange, Offer, StartExchange
from lightning_swarm.swarm.messages import WORK, Pace, Report, decode, encode
from lightning_swarm.swarm.node import Node, Send
from lightning_swarm.swarm.rules import Rules

TICK = 0.1
METRICS = 1


class SimPeer:
    def __init__(self, world, name, batch, seconds):
        self.world, self.name, self.batch, self.seconds = world, name, batch, seconds
        self.node = Node(name, b"spec", world.rules, 0, 0, world.now)
        self.member = self.node.member
        self.alive, self.paused_until, self.hung_until = True, 0.0, 0.0
        self.weights, self.step, self.total_samples = hash(name), 0, 0
        self.key, self.batches, self.pace = (0, WORK), [], None
        self.busy = False
        self.exchange = None
        self.merged = self.dropped = self.downloads = 0
        self.step_times = []

    def run(self, action):
        """Do something in this peer's process, once it is running."""
        if not self.alive:
            return
        if self.world.now < self.paused_until:
            self.world.at(self.paused_until, self.run, action)
            return
        action()
        self.train()
        self.node.update(self.world.now)
        while self.node.outbox:
            match effect := self.node.outbox.pop(0):
                case Send(to, message):
                    self.world.send(self, to, decode(encode(message)))
                case StartExchange():
                    self.exchange = effect
                    self.world.start_exchange(self, effect)
                case AbortExchange():
                    self.exchange = None
        if self.node.released:
            self.world.kill(self)

    def tick(self):
        self.node.tick(self.world.now)
        self.world.at(self.world.now + TICK, self.run, self.tick)

    def train(self):
        member, history = self.member, self.member.history
        while not self.busy and self.node.settled and self.world.now >= self.hung_until:
            if not history.synced:
                self.download()
                return
            if history.backlog and history.backlog[0].key <= self.key:
                self.apply(history.take())
            elif history.head.key >= self.key:
                self.key = (self.step, WORK)
            elif member.wanted(self.key) > len(self.batches) * self.batch:
                member.reach(self.key, None)
                self.busy = True
                self.world.at(self.world.now + self.seconds * self.world.jitter(), self.run, self.finish_batch)
            elif member.key != self.key or member.offer is None:
                member.pace = self.pace
                report = Report(size=int(self.key[1] == WORK), samples=len(self.batches) * self.batch)
                member.reach(self.key, Offer(report, frozenset(self.batches)))
                self.node.update(self.world.now)
            else:
                return

    def finish_batch(self):
        self.busy, self.pace = False, Pace(self.batch, self.seconds)
        self.batches.append((next(self.world.ids), self.batch, self.weights))

    def apply(self, entry):
        if entry.key[1] != WORK:
            return
        batches = frozenset(self.batches) if entry.vector is None else entry.vector
        self.world.check_step(self, entry.plan, batches)
        mine = len(batches & set(self.batches))
        self.merged += mine * self.batch
        self.dropped += len(self.batches) - mine
        self.weights, self.step, self.batches = hash((self.weights, batches)), self.step + 1, []
        self.total_samples = entry.plan.head.samples
        self.key = (self.step, METRICS if self.step % 5 == 0 else WORK)
        self.step_times.append(self.world.now)

    def download(self):
        history, view = self.member.history, self.member.view
        if view and view.head is None:
            self.node.start_over(self.step, self.total_samples)
            self.key = (self.step, WORK)
            return
        for name in self.node.members:
            donor = self.world.peers[name]
            ready = self.world.connected(self, donor) and donor.member.history.synced and donor.key[1] == WORK
            if ready and donor.paused_until <= self.world.now and history.resume_from(donor.member.history.applied):
                self.dropped += len(self.batches)
                self.weights, self.step, self.total_samples = donor.weights, donor.step, donor.total_samples
                self.key, self.batches = (self.step, WORK), []
                self.downloads += 1
                self.hung_until = self.world.now + self.world.random.random()
                return


class World:
    def __init__(self, seed, target=64, latency=0.01, noise=0.2, **rules):
        self.random = random.Random(seed)
        self.rules = Rules(target_batch_size=target, matchmaking_time=1.0, heartbeat_timeout=2.0, **rules)
        self.now, self.latency, self.noise = 0.0, latency, noise
        self.peers, self.cut = {}, set()
        self.ids = itertools.count()
        self.steps, self.overshoots = {}, 0
        self._events, self._last_delivery = [], defaultdict(float)
        self._attempts = defaultdict(lambda: SimpleNamespace(started={}, served=set()))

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

    def add(self, batch=8, seconds=0.05, clock_error=0.0):
        name = f"{int((1000 + self.now + clock_error) * 1000):014x}-{len(self.peers):04d}"
        known = list(self.peers)
        peer = self.peers[name] = SimPeer(self, name, batch, seconds)

        def look():
            peer.node.probe(self.peers)
            self.at(self.now + 3, peer.run, look)

        peer.run(lambda: peer.node.start(known, self.now))
        self.at(self.now + TICK * self.random.random(), peer.run, peer.tick)
        self.at(self.now + 1, peer.run, look)
        return peer

    def connected(self, source, target):
        return source.alive and target.alive and (source.name, target.name) not in self.cut

    def send(self, source, name, message):
        target = self.peers[name]
        if not target.alive:
            self._deliver(target, source, lambda: source.node.lost(name, self.now))
        elif self.connected(source, target):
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
        plan, attempt = start.plan, self._attempts[start.plan.attempt]
        attempt.started[peer.name] = start.offer.vector
        needed = plan.sources if plan.resend_to else list(plan.shares)
        self.at(self.now + 3, peer.run, lambda: self._stall(peer, plan.attempt, needed))
        if all(name in attempt.started for name in needed):
            result = frozenset().union(*(attempt.started[name] for name in plan.sources))
            for name in sorted(attempt.started.keys() - attempt.served):
                attempt.served.add(name)
                delay = self.latency * (1 + 4 * self.random.random())
                self.at(self.now + delay, self._finish, self.peers[name], plan.attempt, needed, result)

    def _finish(self, peer, attempt, needed, result):
        if all(self.connected(self.peers[name], peer) for name in needed):
            peer.run(lambda: peer.member.exchanged(attempt, result))

    def _stall(self, peer, attempt, needed):
        suspects = [name for name in needed if not self.connected(self.peers[name], peer)]
        peer.member.stalled(attempt, suspects or needed)

    def check_step(self, peer, plan, batches):
        assert all(weights == peer.weights for _, _, weights in batches), "a batch from other weights was merged"
        samples = sum(size for _, size, _ in batches)
        assert samples == plan.report.samples >= self.rules.target_batch_size
        assert plan.head.key == (peer.step, WORK)
        assert len(plan.shares) >= self.rules.min_peers
        if plan.head.id not in self.steps:
            room = sum(self.peers[name].batch for name in plan.shares)
            self.overshoots += samples > self.rules.target_batch_size + room
        assert self.steps.setdefault(plan.head.id, (peer.weights, batches)) == (peer.weights, batches)

    def assert_one_swarm(self):
        names = sorted(peer.name for peer in self.live)
        before = {peer.name: peer.step for peer in self.live}
        weights = defaultdict(set)
        for _ in range(40):
            self.run(0.1)
            for peer in self.live:
                weights[peer.step].add(peer.weights)
        assert all(len(seen) == 1 for seen in weights.values())
        for peer in self.live:
            assert peer.node.members == names
            assert peer.step > before[peer.name]
