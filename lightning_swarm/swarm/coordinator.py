"""The coordinator's side of the protocol: keeps the list of members, and plans one round at a time.

Every change of members and every failed exchange ends in the same regrouping: halt everyone, ask how far they got,
and go on from the history with the most samples. The coordinator keeps nothing that a successor would need.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from lightning_swarm.swarm.gathering import Gathering
from lightning_swarm.swarm.messages import (
    Beat,
    Done,
    Halt,
    Head,
    Join,
    Key,
    Leave,
    Message,
    Plan,
    Position,
    Report,
    Stalled,
    Status,
    View,
)
from lightning_swarm.swarm.reports import merge
from lightning_swarm.swarm.rules import Rules

# A member that keeps exchanges from finishing is kept out for this many heartbeat timeouts.
_BAN_TIMEOUTS = 8
_STRIKES_TO_BAN = 2


class Coordinator:
    def __init__(
        self, name: str, rules: Rules, send: Callable[[str, Message], None], new_id: Callable[[], str]
    ) -> None:
        self.heard: dict[str, float] = {}
        """The members and applicants, with when each was last heard from."""
        self._name = name
        self._rules = rules
        self._send = send
        self._new_id = new_id
        self._members: list[str] = []
        self._expected: dict[str, float] = {}
        self._leaving: set[str] = set()
        self._banned_until: dict[str, float] = {}
        self._strikes: Counter[str] = Counter()
        self._view = ""
        self._positions: dict[str, Position] | None = None
        self._gathering: Gathering | None = None
        self._attempt = ""
        self._unfinished: set[str] = set()
        self._uses_all_links = False
        self._must_regroup = False
        self._next_beat = 0.0

    def is_banned(self, name: str, now: float) -> bool:
        return self._banned_until.get(name, now) > now

    def expect(self, names: Iterable[str], deadline: float) -> None:
        """Hold the next view back until these peers have joined, have failed, or run out of time."""
        for name in names:
            if name not in self.heard:
                self._expected.setdefault(name, deadline)

    def drop(self, name: str) -> None:
        self._expected.pop(name, None)
        self._leaving.discard(name)
        if self.heard.pop(name, None) is not None and name in self._members:
            self._must_regroup = True

    def receive(self, sender: str, message: Message, now: float) -> None:
        self.heard[sender] = now
        match message:
            case Join(companions):
                self._expected.pop(sender, None)
                self.expect(companions, now + self._rules.grace)
                # A member that asks again has been following another, so it will not finish the exchange.
                self._must_regroup |= sender in self._members
            case Leave(finishing=True):
                self._leaving.add(sender)
            case Position(view) if view == self._view and self._positions is not None and sender in self._members:
                self._positions[sender] = message
            case Status(view) if view == self._view and self._gathering and sender in self._members:
                self._gathering.update(sender, message, now)
            case Done(attempt) if attempt == self._attempt:
                self._unfinished.discard(sender)
                if not self._unfinished and self._uses_all_links:
                    self._strikes.clear()
            case Stalled(attempt, suspects) if attempt == self._attempt:
                self._blame(sender, suspects, now)

    def tick(self, now: float) -> list[str]:
        """Return the members that have been silent for too long. They are dropped."""
        timeout = self._rules.heartbeat_timeout
        silent = [name for name, heard in self.heard.items() if name != self._name and now - heard > timeout]
        for name in silent:
            self.drop(name)
        self._expected = {name: deadline for name, deadline in self._expected.items() if deadline > now}
        self._banned_until = {name: until for name, until in self._banned_until.items() if until > now}
        if now >= self._next_beat:
            self._next_beat = now + self._rules.beat_interval
            self._broadcast(sorted(self.heard.keys() - {self._name}), Beat())
        return silent

    def proceed(self, now: float) -> None:
        """Do whatever has become possible."""
        if self._unfinished and not self._must_regroup:
            return
        if self._name in self._leaving:
            self._broadcast(self.heard, Leave())
        elif self._must_regroup or self._leaving or len(self.heard) != len(self._members):
            self._halt()
        elif self._positions is not None:
            if len(self._positions) == len(self._members) and not self._expected:
                self._regroup(self._positions)
        elif self._gathering and self._gathering.stateless:
            self._halt()
        elif self._gathering and (closed := self._gathering.poll(now)):
            self._plan(self._gathering, *closed, now)

    def _halt(self) -> None:
        for name in sorted(self._leaving):
            self._send(name, Leave())
            self.drop(name)
        self._members = sorted(self.heard)
        self._view, self._positions, self._gathering = self._new_id(), {}, None
        self._attempt, self._unfinished, self._must_regroup = "", set(), False
        self._broadcast(self._members, Halt(self._view))

    def _regroup(self, positions: dict[str, Position]) -> None:
        self._positions = None
        heads = [positions[name].head for name in self._members if positions[name].synced]
        if not heads:
            self._broadcast(self._members, View(self._view, self._members, None, []))
            return
        votes = Counter(head.id for head in heads)
        head = max(heads, key=lambda head: (head.samples, head.key, votes[head.id]))
        held = {name: plan for name in self._members if (plan := positions[name].held) and plan.head.id == head.id}
        others = [name for name in self._members if positions[name].head.id != head.id]
        one_behind = [name for name in others if held and positions[name].head.id == head.parent]
        outdated = [name for name in others if name not in one_behind]
        self._broadcast(self._members, View(self._view, self._members, head, outdated))
        self._gathering = Gathering(self._members, head, self._rules, self._send)
        if one_behind:
            holder, plan = next(iter(held.items()))
            resend = replace(plan, attempt=self._new_id(), sources=[holder], resend_to=one_behind)
            self._start(resend, [holder, *one_behind])

    def _plan(self, gathering: Gathering, key: Key, reports: dict[str, Report], now: float) -> None:
        report, sources = merge(reports)
        last, attempt = gathering.head, self._new_id()
        head = Head(attempt, last.id, last.index + 1, key, last.samples + report.samples)
        shares = {name: reports[name].samples for name in sorted(reports)}
        self._start(Plan(attempt, head, report, shares, sources), self._members)
        gathering.advance(head, now)

    def _start(self, plan: Plan, participants: list[str]) -> None:
        self._attempt, self._unfinished = plan.attempt, set(participants)
        self._uses_all_links = plan.report.size > 0 and not plan.resend_to
        self._broadcast(participants, plan)

    def _blame(self, reporter: str, suspects: list[str], now: float) -> None:
        self._attempt, self._must_regroup = "", True
        # A member that hears from none of several others is more likely at fault than all of them are.
        blamed = {reporter, *suspects} if len(suspects) == 1 else {reporter}
        self._strikes.update(blamed & self.heard.keys() - {self._name})
        if guilty := [name for name, strikes in self._strikes.items() if strikes >= _STRIKES_TO_BAN]:
            self._banned_until[max(guilty)] = now + _BAN_TIMEOUTS * self._rules.heartbeat_timeout
            self.drop(max(guilty))
            self._strikes.clear()

    def _broadcast(self, names: Iterable[str], message: Message) -> None:
        for name in names:
            self._send(name, message)
