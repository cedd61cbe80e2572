"""One peer's protocol, as a state machine with no I/O and no clock: it takes events and leaves effects in `outbox`.

The node decides whom to follow, by one rule: the oldest peer that it knows to be alive. Starting a swarm,
joining one, replacing a coordinator and healing a partition are all cases of that rule.
"""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.coordinator import Coordinator
from lightning_swarm.protocol.member import AbortExchange, Member, StartExchange
from lightning_swarm.protocol.messages import (
    Beat,
    Halt,
    Head,
    Hello,
    Join,
    Leave,
    Message,
    Plan,
    Quota,
    ReplayRequest,
    RestCause,
    StandingQuota,
    StateCancel,
    StateChunk,
    StateOffer,
    StateRequest,
    View,
)
from lightning_swarm.protocol.state_transfer import Transfers, Upload
from lightning_swarm.transport.names import is_client

STARTING_PEERS_SECONDS = 60.0
_REMEMBERED_ABSENTEES = 256
# For this long after a loss, the group calls those it has lost at every beat, and keeps results for their replay.
_MISSING_SECONDS = 120.0


@dataclass(frozen=True)
class Send:
    """Effect: send a message to another peer."""

    to: str
    message: Message


@dataclass(frozen=True)
class Arrived:
    """Effect: a peer has become a member."""

    name: str


@dataclass(frozen=True)
class Departed:
    """Effect: a peer is no longer a member."""

    name: str
    said_goodbye: bool


@dataclass(frozen=True)
class Silent:
    """Effect: a peer has missed its heartbeats, so its connection should be closed."""

    name: str


@dataclass(frozen=True)
class Rested:
    """Effect: a member has been excluded from rounds for a while."""

    name: str
    cause: RestCause


@dataclass(frozen=True)
class Mismatch:
    """Effect: another peer of this run has another version, model or settings."""

    name: str
    spec: bytes
    refused: bool
    """Whether this peer is the one that has to go."""


Effect = Send | StartExchange | AbortExchange | Upload | Arrived | Departed | Silent | Rested | Mismatch


class Node:
    """Elects the coordinator, tracks the members, and routes messages to this peer's `Member` and `Coordinator`.

    `steps` and `samples` say how far this peer's own state has been trained. Every event brings the time with it.
    """

    def __init__(self, name: str, spec: bytes, config: ProtocolConfig, steps: int, samples: int, now: float) -> None:
        self.name = name
        self.outbox: list[Effect] = []
        self.coordinator = name
        self.members = [name]
        """As of the last view."""
        self.resting: dict[str, RestCause] = {}
        self.absent: dict[str, float] = {}
        """When members left without a goodbye. They may be on the other side of a partition."""
        self.settled = False
        """Whether this node has been in a view, if only of itself."""
        self.released = False
        """Whether this node has said goodbye, and nobody needs it any longer."""
        self._spec = spec
        self._config = config
        self._ids = (f"{name[:14]}{name[-4:]}.{number}" for number in itertools.count())
        self._to_self: deque[Message] = deque()
        self._candidates: set[str] = set()
        self._goodbyes: set[str] = set()
        self._role: Coordinator | None = None
        """Exists while this node is the coordinator."""
        self._leaving = False
        self._starting_peers = config.starting_peers
        self._unanswered: set[str] | None = None
        self._reunion: tuple[int, set[str], float] = (0, set(), now)
        """How many of which members this node waits to have again, and until when."""
        self._born = self._now = self._last_tick = self._coordinator_heard = self._next_beat = now
        self.member = Member(name, self._root(steps, samples), self._tell_coordinator, self.outbox.append)
        self.transfers = Transfers(self.member, config, lambda: self.donors, self._send, self.outbox.append)
        self._follow(name)

    @property
    def is_coordinator(self) -> bool:
        """Whether this peer coordinates its group."""
        return self._role is not None

    @property
    def has_peers(self) -> bool:
        """Whether another peer may want this one's results."""
        return len(self.members) > 1 or bool(self._missing())

    @property
    def donors(self) -> list[str]:
        """The members to download from, in order. The coordinator's link is the busiest, and clients need relays."""
        others = [name for name in reversed(self.members) if name != self.name and name not in self.resting]
        return sorted(others, key=is_client)

    @property
    def awaits_reunion(self) -> bool:
        """Whether this node holds rounds back, in the hope that the members it has lost return."""
        return self._now < self._reunion[2]

    def await_reunion(self, members: int, now: float) -> None:
        """Hold rounds back until so many of the present members are together again, or the time for it is up."""
        self._reunion = members, {*self.members}, now + self._config.reunion

    def start(self, peers: Iterable[str], now: float) -> None:
        """Greet the peers that were found. No round is planned until each has answered or failed."""
        self._now = now
        self._invite(peers, self._config.heartbeat_timeout)
        self.update(now)

    def probe(self, peers: Iterable[str]) -> None:
        """Look for other groups of this run, without holding this one up."""
        if self._role and not self._leaving:
            for name in sorted({*peers} - self._role.heard.keys()):
                self._hello(name, wants_reply=True)

    def start_over(self, steps: int, samples: int) -> None:
        """Begin a history from this peer's own state, when the group has lost every copy of its own."""
        self.member.round_log.restart(self._root(steps, samples), synced=True)
        self.member.halt()
        self._tell_coordinator(Join([]))

    def leave(self) -> None:
        """Say goodbye. `released` is set once the exchange under way no longer needs this node."""
        self._leaving = True
        for name in sorted({*self.members} - {self.name} | {self.coordinator}):
            self._send(name, Leave(finishing=True))

    def receive(self, sender: str, message: Message, now: float, body: bytes | memoryview = b"") -> None:
        """Handle a message from another peer. Only a `StateChunk` has a body."""
        self._now = now
        match message:
            case StateRequest() | ReplayRequest():
                if sender not in self.members or not self.transfers.accept(sender, message):
                    self._send(sender, StateOffer(message.id, None, []))
            case StateCancel():
                self.transfers.uploads.cancel(sender)
            case StateOffer() | StateChunk():
                self.heard_from(sender, now)
                if self.transfers.download:
                    self.transfers.download.receive(sender, message, body, now)
            case _:
                if self._unanswered:
                    self._unanswered.discard(sender)
                self._dispatch(sender, message)
                self.update(now)

    def heard_from(self, sender: str, now: float) -> None:
        """Count other traffic as a heartbeat, as tensors can crowd heartbeats out of a slow link."""
        if sender == self.coordinator:
            self._coordinator_heard = now
        if self._role and sender in self._role.heard:
            self._role.heard[sender] = now

    def lost(self, name: str, now: float) -> None:
        """Handle a stream to or from a peer that has closed, or could not be opened."""
        self._now = now
        self.transfers.lost(name)
        was_with_us = name == self.coordinator or (self._role is not None and name in self._role.heard)
        self._forget(name)
        if was_with_us:  # It may be alive, and a step taken without it would cost it a download.
            self._invite([name], self._config.grace)
        self.update(now)

    def tick(self, now: float) -> None:
        """Send heartbeats and check timeouts. Call this several times in each `beat_interval`."""
        self._now, pause, self._last_tick = now, now - self._last_tick, now
        self.transfers.tick(now)
        if pause > self._config.beat_interval:  # This process was not running, so the silence was its own.
            for name in [self.coordinator, *(self._role.heard if self._role else ())]:
                self.heard_from(name, now)
        if self._role:
            self.outbox.extend(map(Silent, self._role.tick(now)))
        elif now - self._coordinator_heard > self._config.heartbeat_timeout:
            self._replace_silent_coordinator()
        if now >= self._next_beat:
            self._next_beat = now + self._config.beat_interval
            self.probe(self._missing())
            if not self._role:
                self._tell_coordinator(Beat())
        self.update(now)

    def update(self, now: float) -> None:
        """Run until nothing more can happen without another event. Call this after changing `member`."""
        self._now = now
        while not self.released:
            starting = self.member.round_log.head.index == 0 and now - self._born < STARTING_PEERS_SECONDS
            self.member.min_peers = max(self._config.min_peers, self._starting_peers * starting)
            self.member.report_changes(holding=self.awaits_reunion)
            if self._role and not self._to_self:
                self._role.proceed(now)
            if not self._to_self:
                return
            while self._to_self:
                self._dispatch(self.name, self._to_self.popleft())

    def _dispatch(self, sender: str, message: Message) -> None:
        role = self._role
        if self.released:
            return
        if isinstance(message, Leave) and sender in self.members:
            self._goodbyes.add(sender)
            self._candidates.discard(sender)
        if isinstance(message, Hello):
            self._greeted(sender, message)
        elif isinstance(message, Leave) and not message.finishing:
            self._forget(sender)
        elif sender == self.coordinator and isinstance(message, Beat | Halt | View | Plan | Quota | StandingQuota):
            self._coordinator_heard = self._now
            self.member.receive(message)
            if isinstance(message, View):
                self._enter(message)
        elif role and (sender in role.heard or isinstance(message, Join)):
            role.receive(sender, message, self._now)
        elif isinstance(message, Beat | Join | Halt) and sender != self.name:
            self._hello(sender, wants_reply=True)  # It is mistaken about who coordinates.

    def _greeted(self, sender: str, hello: Hello) -> None:
        if self._leaving:
            if sender == self.coordinator or sender not in self.members:
                self._send(sender, Leave())
                self._forget(sender)
            return
        if self._role and hello.coordinator < self.name and sender in self._role.heard:
            self._role.drop(sender)
        if hello.spec != self._spec:
            refused = not self.settled and (hello.settled or sender < self.name)
            self.outbox.append(Mismatch(sender, hello.spec, refused))
            if not refused:
                self._forget(sender)
        elif hello.coordinator == sender and sender < self.coordinator:
            self._follow(sender)
        elif hello.coordinator == sender == self.coordinator:
            self._tell_coordinator(Join([]))
        elif hello.coordinator < self.coordinator:
            self._hello(hello.coordinator, wants_reply=True)
        if hello.wants_reply and sender != self.coordinator:
            self._hello(sender, wants_reply=False)

    def _missing(self) -> list[str]:
        return [name for name, since in self.absent.items() if self._now < since + _MISSING_SECONDS]

    def _replace_silent_coordinator(self) -> None:
        """Call all possible successors at once. In a partition, each in turn would take a timeout to fail."""
        silent = self.coordinator
        self.outbox.append(Silent(silent))
        self._candidates -= self._unanswered or set()
        self._forget(silent)
        self._unanswered = {name for name in self._candidates if self.coordinator < name < self.name}
        for name in sorted(self._unanswered):
            self._hello(name, wants_reply=True)

    def _forget(self, name: str) -> None:
        self._candidates.discard(name)
        if name != self.coordinator:
            if self._role:
                self._role.drop(name)
        elif self._leaving:
            self.released = True
        else:
            self._follow(min({self.name, *self._candidates}), previous_gone=True)

    def _follow(self, coordinator: str, *, previous_gone: bool = False) -> None:
        previous, followers = self.coordinator, self._role.heard.keys() if self._role else set()
        self.member.halt()
        self._to_self.clear()
        self.coordinator, self._coordinator_heard, self._role = coordinator, self._now, None
        for name in sorted(followers - {self.name}):
            self._hello(name, wants_reply=False)
        if previous != self.name and not previous_gone:
            self._hello(previous, wants_reply=False)
        if coordinator == self.name:
            self._role = Coordinator(self.name, self._config, self._send, self._ids.__next__)
            self._invite(self._candidates, self._config.heartbeat_timeout)
        self._tell_coordinator(Join(sorted(self._candidates - {self.name})))

    def _invite(self, names: Iterable[str], patience: float) -> None:
        strangers = sorted(set(names) - {self.name, self.coordinator})
        for name in strangers:
            self._hello(name, wants_reply=True)
        if self._role:
            self._role.expect(strangers, self._now + patience)

    def _enter(self, view: View) -> None:
        for name in view.members:
            if name not in self.members:
                self.outbox.append(Arrived(name))
            if name in view.resting and name not in self.resting:
                self.outbox.append(Rested(name, view.resting[name]))
            self.absent.pop(name, None)
        for name in self.members:
            if name not in view.members:
                self.outbox.append(Departed(name, name in self._goodbyes))
                self.transfers.uploads.cancel(name)
                if name not in self._goodbyes:
                    self.absent[name] = self._now
        self.absent = dict(list(self.absent.items())[-_REMEMBERED_ABSENTEES:])
        stayers = len({*self.members} - self._goodbyes)
        # Without the state, not even half of the members can go on.
        needed = max((stayers + 1) // 2, min(stayers, 2) * (view.head is None))
        # Only the old members count: one that has come back can lead a few away from a group that goes on.
        if self.awaits_reunion and len(self._reunion[1] & {*view.members}) >= self._reunion[0]:
            self._reunion = 0, set(), self._now
        elif len({*self.members} & {*view.members}) < needed and not self.awaits_reunion:
            self.await_reunion(needed, self._now)
        if max(len(self.members), len(view.members)) >= self._starting_peers:
            self._starting_peers = min(self._starting_peers, len(view.active))  # They came, and some have failed.
        self._goodbyes.clear()
        self.resting, self._unanswered = view.resting, None
        self.members, self._candidates, self.settled = view.members, set(view.members), True

    def _root(self, steps: int, samples: int) -> Head:
        return Head(next(self._ids), "", 0, (steps, 0), samples)

    def _hello(self, name: str, *, wants_reply: bool) -> None:
        self._send(name, Hello(self.coordinator, self._spec, self.settled, wants_reply))

    def _tell_coordinator(self, message: Message) -> None:
        self._send(self.coordinator, message)

    def _send(self, name: str, message: Message) -> None:
        if name == self.name:
            self._to_self.append(message)
        else:
            self.outbox.append(Send(name, message))
