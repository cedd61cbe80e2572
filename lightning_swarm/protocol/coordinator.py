"""The coordinator's side of the protocol: keeps the list of members, and plans one round at a time.

Every change of members and every failed exchange ends in the same regrouping: halt everyone, ask how far they got,
and go on from the history with the most samples. The coordinator keeps nothing that a successor would need.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.messages import (
    WORK,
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
    Refusal,
    Report,
    RestCause,
    Stalled,
    Status,
    View,
    Waiting,
    tag,
)
from lightning_swarm.protocol.reports import merge
from lightning_swarm.protocol.scheduling.exact import ExactScheduler
from lightning_swarm.protocol.scheduling.overlapped import OverlappedScheduler
from lightning_swarm.protocol.scheduling.scheduler import RoundScheduler
from lightning_swarm.protocol.scheduling.stragglers import WaitBudget, find_slow_links
from lightning_swarm.protocol.screening import usual_norm
from lightning_swarm.transport.names import is_client

_STALLS_TO_REST = 2
_REFUSALS_TO_REST = 3


@dataclass
class _Attempt:
    id: str = ""
    started: float = 0.0
    unfinished: set[str] = field(default_factory=set)
    uses_all_links: bool = False
    waits: dict[str, Waiting] = field(default_factory=dict)
    culprits: set[str] = field(default_factory=set)
    held_up_since: float | None = None


class Coordinator:
    """Forms views of the members, plans their rounds, and rests those that hold the others up."""

    def __init__(
        self, name: str, config: ProtocolConfig, send: Callable[[str, Message], None], new_id: Callable[[], str]
    ) -> None:
        self.heard: dict[str, float] = {}
        """The members and applicants, with when each was last heard from."""
        self._name = name
        self._config = config
        self._send = send
        self._new_id = new_id
        self._members: list[str] = []
        self._expected: dict[str, float] = {}
        self._leaving: set[str] = set()
        self._resting: dict[str, tuple[RestCause, float]] = {}
        self._stalls: Counter[str] = Counter()
        self._once_cut_off: set[str] = set()
        self._refusals: Counter[str] = Counter()
        self._unannounced: dict[str, Refusal] = {}
        """Refusals from before the last regrouping, which go into the next plan."""
        self._budget = WaitBudget(config)
        self._view = ""
        self._positions: dict[str, Position] | None = None
        self._scheduler: RoundScheduler[Any] | None = None
        self._attempt = _Attempt()
        self._must_regroup = self._regroup_when_done = False
        self._last_beat: float | None = None

    def expect(self, names: Iterable[str], deadline: float) -> None:
        """Hold the next view back until these peers have joined, have failed, or run out of time."""
        for name in names:
            if name not in self.heard:
                self._expected.setdefault(name, deadline)

    def drop(self, name: str) -> None:
        """Remove a peer. If it was a member, the others regroup."""
        self._expected.pop(name, None)
        self._leaving.discard(name)
        if self.heard.pop(name, None) is not None and name in self._members:
            self._must_regroup = True

    def receive(self, sender: str, message: Message, now: float) -> None:
        """Record a message from a member or an applicant. `proceed` acts on it."""
        self.heard[sender] = now
        attempt, scheduler = self._attempt, self._scheduler
        match message:
            case Join(former_members):
                self._expected.pop(sender, None)
                self.expect(former_members, now + self._config.grace)
                # A member that asks again has been following another, so it will not finish the exchange.
                self._must_regroup |= sender in self._members
            case Leave(finishing=True):
                self._leaving.add(sender)
            case Position(view) if view == self._view and self._positions is not None and sender in self._members:
                self._positions[sender] = message
            case Status(view) if view == self._view and scheduler and sender in scheduler.members:
                scheduler.update(sender, message, now)
                (self._budget.joiners.add if message.downloading else self._budget.joiners.discard)(sender)
            case Done(attempt.id):
                attempt.unfinished.discard(sender)
                if not attempt.unfinished and attempt.uses_all_links:
                    self._stalls.clear()
                    self._once_cut_off &= self._resting.keys()
            case Waiting(attempt.id):
                attempt.waits[sender] = message
            case Stalled(attempt.id):
                self._blame(sender, message, now)

    def tick(self, now: float) -> list[str]:
        """Send heartbeats and check timeouts. Drop and return the members that have been silent for too long."""
        timeout = self._config.heartbeat_timeout
        silent = [name for name, heard in self.heard.items() if name != self._name and now - heard > timeout]
        for name in silent:
            self.drop(name)
        self._expected = {name: deadline for name, deadline in self._expected.items() if deadline > now}
        for name in [name for name, (_, until) in self._resting.items() if until <= now]:
            del self._resting[name]
            self._regroup_when_done |= name in self._members
        if self._last_beat is None or now >= self._last_beat + self._config.beat_interval:
            self._last_beat = now
            self._budget.allow(self._config.beat_interval, self._resting)
            self._broadcast(sorted(self.heard.keys() - {self._name}), Beat())
        if self._attempt.unfinished and self._scheduler:
            self._watch_exchange(self._scheduler, now)
        return silent

    def proceed(self, now: float) -> None:
        """Halt, form the next view or plan the next round, whichever has become possible."""
        if self._attempt.unfinished and not self._must_regroup:
            return
        scheduler = self._scheduler
        if self._name in self._leaving:
            self._broadcast(self.heard, Leave())
        elif self._must_regroup or self._regroup_when_done or self._leaving or len(self.heard) != len(self._members):
            self._halt()
        elif self._positions is not None:
            if self._knows_enough(self._positions) and not self._expected:
                self._regroup(self._positions, now)
        elif scheduler and (scheduler.stateless or self._recall_resting(scheduler)):
            self._halt()
        elif scheduler:
            closed = scheduler.poll(now)
            self._budget.blame(scheduler.late, "late", now)
            if closed:
                self._plan(scheduler, *closed, now)

    def _halt(self) -> None:
        for name in sorted(self._leaving):
            self._send(name, Leave())
            self.drop(name)
        self._members = sorted(self.heard)
        if self._scheduler:
            self._unannounced |= self._scheduler.refused
        self._view, self._positions, self._scheduler = self._new_id(), {}, None
        self._attempt, self._must_regroup, self._regroup_when_done = _Attempt(), False, False
        self._budget.keep(self._members)
        self._refusals = Counter({name: self._refusals[name] for name in self._members})
        self._broadcast(self._members, Halt(self._view))

    def _knows_enough(self, positions: dict[str, Position]) -> bool:
        """Return whether enough members have answered a halt.

        A resting member's answer may be stuck behind tensors, and matters only if nobody else has the state.
        """
        working = [positions.get(name) for name in self._members if name not in self._resting]
        return len(positions) == len(self._members) or (all(working) and any(each and each.synced for each in working))

    def _regroup(self, positions: dict[str, Position], now: float) -> None:
        self._positions = None
        synced = [name for name in sorted(positions) if positions[name].synced]
        if not synced:
            self._broadcast(self._members, View(self._view, self._members, None, []))
            return
        if not (working := [name for name in synced if name not in self._resting]):
            self._resting, working = {}, synced
        votes = Counter(positions[name].head.id for name in working)
        head = max((positions[name].head for name in working), key=lambda h: (h.samples, h.key, votes[h.id]))
        resting = {name: cause for name, (cause, _) in self._resting.items() if name in self._members}
        active = [name for name in self._members if name not in resting]
        held = {name: plan for name in active if (plan := positions[name].held) and plan.head.id == head.id}
        others = [name for name in active if positions[name].head.id != head.id]
        # Everyone waits for a result that is sent again, which must not be over a link that is known to be slow.
        quick = [name for name in others if not self._budget.has_slow_link(name)]
        one_behind = [name for name in quick if held and positions[name].head.id == head.parent]
        outdated = [name for name in others if name not in one_behind]
        self._broadcast(self._members, View(self._view, self._members, head, outdated, resting))
        kind = OverlappedScheduler if self._config.overlaps(head.steps) else ExactScheduler
        self._scheduler = kind(active, head, self._config, self._send)
        if one_behind:
            holder, plan = next(iter(held.items()))
            changes = {"sources": {tag(holder): 0.0}, "reducers": [tag(holder)], "resend_to": [*map(tag, one_behind)]}
            self._start(replace(plan, attempt=self._new_id(), **changes), [holder, *one_behind], now)

    def _plan(self, scheduler: RoundScheduler[Any], key: Key, reports: dict[str, Report], now: float) -> None:
        report, sources = merge(reports)
        last, attempt, active = scheduler.head, self._new_id(), list(scheduler.members)
        head = Head(attempt, last.id, last.index + 1, key, last.samples + report.samples, usual_norm(reports, last))
        if key[1] == WORK and not report.samples:
            report = replace(report, size=0)
        # Clients send and do not reduce, unless there is nobody else. Then their bytes go through a relay.
        reducers = [name for name in reports if not is_client(name)] or [name for name in active if not is_client(name)]
        plan = Plan(
            attempt,
            head,
            report,
            samples_by_member={tag(name): each.samples for name, each in reports.items()},
            sources={tag(name): reports[name].norm for name in sources},
            reducers=[*map(tag, reducers or reports)],
            refused={tag(name): refusal for name, refusal in (self._unannounced | scheduler.refused).items()},
        )
        self._unannounced = {}
        self._start(plan, active, now)
        if key[1] == WORK:
            self._update_budgets(scheduler, reports, now)
        scheduler.advance(head, now)
        self._regroup_when_done |= self._config.overlaps(head.steps) != isinstance(scheduler, OverlappedScheduler)

    def _start(self, plan: Plan, participants: list[str], now: float) -> None:
        self._attempt = _Attempt(plan.attempt, now, set(participants), plan.report.size > 0 and not plan.resend_to)
        self._broadcast(participants, plan)

    def _update_budgets(self, scheduler: RoundScheduler[Any], reports: dict[str, Report], now: float) -> None:
        samples = {name: report.samples for name, report in reports.items()}
        paces = {name: member.pace for name, member in scheduler.members.items()}
        self._budget.pay(samples, paces, overlapped=isinstance(scheduler, OverlappedScheduler))
        for name in scheduler.members:
            self._refusals[name] = 0 if samples.get(name) else self._refusals[name] + (name in scheduler.refused)
        repeaters = [name for name in scheduler.refused if self._refusals[name] >= _REFUSALS_TO_REST]
        costly = (repeaters[0], "bad updates") if repeaters else self._budget.overdrawn(scheduler.members)
        if costly and self._can_spare(scheduler):
            self._rest(*costly, now)  # type: ignore[arg-type]

    def _watch_exchange(self, scheduler: RoundScheduler[Any], now: float) -> None:
        attempt, members = self._attempt, scheduler.members.keys()
        culprits = find_slow_links(attempt.unfinished, attempt.waits, len(members), attempt.culprits) & members
        attempt.culprits = culprits
        attempt.held_up_since = (attempt.held_up_since or now) if culprits and attempt.uses_all_links else None
        # Someone is always last. It counts as slow from when it has taken twice as long as the others.
        if attempt.held_up_since is None or now < 2 * attempt.held_up_since - attempt.started:
            culprits = set()
        self._budget.blame(sorted(culprits), "slow link", now)
        if (costly := self._budget.overdrawn(sorted(culprits))) and self._can_spare(scheduler):
            self._rest(*costly, now)
            self._must_regroup = True

    def _can_spare(self, scheduler: RoundScheduler[Any]) -> bool:
        return len(scheduler.members) > scheduler.min_peers

    def _recall_resting(self, scheduler: RoundScheduler[Any]) -> bool:
        """Take slow members back if `min_peers` cannot be met without them. Return whether there were any."""
        if not self._resting or len(scheduler.members) >= scheduler.min_peers:
            return False
        slow = [name for name, (cause, _) in self._resting.items() if cause in ("slow link", "late")]
        for name in slow:
            del self._resting[name]
        return bool(slow)

    def _rest(self, name: str, cause: RestCause, now: float) -> None:
        seconds = self._budget.rest(name)
        if cause == "cut off" and name not in self._once_cut_off:  # Just after an outage, some dials still fail.
            self._once_cut_off.add(name)
            seconds = 2 * self._config.heartbeat_timeout
        self._resting[name] = cause, now + seconds
        self._regroup_when_done = True

    def _blame(self, reporter: str, stall: Stalled, now: float) -> None:
        self._attempt, self._must_regroup = _Attempt(), True
        suspects = [name for name in stall.suspects if name in self.heard]
        if stall.lied and suspects:
            self._unannounced[suspects[0]] = "not as declared"
            self._rest(suspects[0], "bad updates", now)
            return
        # A member that hears from none of several others is more likely at fault than all of them are.
        self._stalls.update(({reporter, *suspects} if len(stall.suspects) == 1 else {reporter}) - {self._name})
        if guilty := [
            name for name, stalls in self._stalls.items() if stalls >= _STALLS_TO_REST and name in self.heard
        ]:
            self._rest(max(guilty), "cut off", now)
            self._stalls.clear()

    def _broadcast(self, names: Iterable[str], message: Message) -> None:
        for name in names:
            self._send(name, message)
