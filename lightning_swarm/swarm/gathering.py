"""The coordinator's work between two rounds: who is waited for, who runs how much, and when to close."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lightning_swarm.swarm.messages import WORK, Head, Key, Message, Pace, Quota, Report, Status
from lightning_swarm.swarm.quotas import seconds_for, share_out
from lightning_swarm.swarm.reports import form, prevailing
from lightning_swarm.swarm.rules import Rules

# A member this few steps behind is waited for, or it might chase a fast swarm for ever.
_CATCH_UP_STEPS = 2
# A member that a step does not need still runs a batch whenever that costs the others less than this share of
# their time. Its pace stays known, and its data stays in use.
_SPARE_BATCH_COST = 0.05
_NEGLIGIBLE_SECONDS = 0.005
# Below this, lateness is scheduling noise, and not worth a round trip.
_JITTER_SECONDS = 0.05


@dataclass
class _Seat:
    status: Status | None = None
    awaited: bool = False
    passed_over: bool = False
    """Left out of the open step, with its quota given to others."""
    serial: int = 0
    quota: int = 0
    work_seconds: float = 0.0
    """How long its quota should take, counted from `started`."""
    started: float | None = None
    batches_seen: int = 0
    last_contributed: float = -math.inf

    @property
    def pace(self) -> Pace | None:
        return self.status.pace if self.status else None

    @property
    def batch_seconds(self) -> float:
        return self.pace.seconds if self.pace else 0.0

    def report_for(self, key: Key) -> Report | None:
        if self.status is None or self.status.key != key:
            return None
        # A report from before the latest quota may be out of date, and its vector may be changing.
        return self.status.report if key[1] != WORK or self.status.quota_serial == self.serial else None

    def promised(self, key: Key) -> int:
        report = self.report_for(key)
        return report.samples if report else self.quota

    def busy_for(self, key: Key, now: float) -> float:
        if self.report_for(key):
            return 0.0
        return self.work_seconds if self.started is None else max(0.0, self.started + self.work_seconds - now)


class Gathering:
    """Lasts as long as one view of the members."""

    def __init__(self, members: Iterable[str], head: Head, rules: Rules, send: Callable[[str, Message], None]) -> None:
        self.head = head
        self._rules = rules
        self._send = send
        self._seats = {name: _Seat() for name in members}
        self._waiting_since: float | None = None
        self._previous_terms: bytes | None = None

    @property
    def stateless(self) -> bool:
        return all(seat.status and not seat.status.synced for seat in self._seats.values())

    def update(self, name: str, status: Status, now: float) -> None:
        seat = self._seats[name]
        seat.status = status
        key = self._work_key
        if status.key == key and seat.started is None:
            seat.started = now
        if not status.synced or status.key is None:
            seat.awaited, seat.quota = False, 0
        elif seat.passed_over:
            self._readmit(seat)
        elif status.key[0] >= self.head.steps - _CATCH_UP_STEPS:
            seat.awaited = True

    def hand_out_quotas(self, now: float) -> None:
        key, seats = self._work_key, self._awaited
        if not self._has_quorum(len(seats)):
            return
        if any(seat.started is not None and not seat.quota and not seat.report_for(key) for seat in seats.values()):
            return  # One has been asked for its count, without which the rest cannot be shared out.
        promised = {name: seat.promised(key) for name, seat in seats.items()}
        busy = {name: seat.busy_for(key, now) for name, seat in seats.items()}
        extra = {name: int(not promised[name]) for name, seat in seats.items() if seat.pace is None}
        paces = {name: seat.pace for name, seat in seats.items() if seat.pace}
        missing = self._rules.target_batch_size - sum(promised.values()) - sum(extra.values())
        if paces and missing > 0:
            extra |= share_out(missing, paces, busy)
        seconds = {name: busy[name] + seconds_for(extra.get(name, 0), seat.pace) for name, seat in seats.items()}
        step_seconds = max(seconds.values())
        for name, seat in seats.items():
            if not promised[name] and not extra.get(name):
                delay = seat.batch_seconds - step_seconds - _NEGLIGIBLE_SECONDS
                # A first batch is often far slower than the rest, so it alone does not rule a member out.
                if seat.batches_seen < 2 or delay <= _SPARE_BATCH_COST * (now - seat.last_contributed):
                    extra[name], seconds[name] = 1, min(seat.batch_seconds, step_seconds)
            if extra.get(name):
                seat.batches_seen += 1
                self._assign(name, promised[name] + extra[name])
                seat.work_seconds, seat.last_contributed = seconds[name], now
                seat.started = None if seat.started is None else now

    def poll(self, now: float) -> tuple[Key, dict[str, Report]] | None:
        """Return the next round's key and reports, if it can be closed."""
        self.hand_out_quotas(now)
        seats = self._awaited
        reached = {name: seat.status.key for name, seat in seats.items() if seat.status and seat.status.key}
        key = min((key for key in reached.values() if key > self.head.key), default=None)
        if key is None or any(seat.status is None or seat.status.needs_room for seat in self._seats.values()):
            return None
        reports = {name: report for name, seat in seats.items() if (report := seat.report_for(key))}
        missing = [name for name in seats if name not in reports and reached[name] <= key]
        if not reports:
            self._waiting_since = None
            return None
        if missing:
            return self.poll(now) if self._chase(key, missing, reports, now) else None
        self._waiting_since = None
        standard = prevailing(reports, self._previous_terms)
        agreeing = {name: report for name, report in reports.items() if form(report) == form(standard)}
        if key[1] != WORK:
            return key, agreeing
        if sum(report.samples for report in reports.values()) < self._rules.target_batch_size:
            return None
        if len(agreeing) < len(reports):
            for name in reports.keys() - agreeing.keys():
                self._pass_over(name, other_terms=standard.terms)
            self._previous_terms = standard.terms
            return self.poll(now)
        self._previous_terms = standard.terms
        return (key, reports) if self._has_quorum(len(reports)) else None

    def advance(self, head: Head, now: float) -> None:
        """Move past a round as soon as it is planned, so that the next quotas travel with the plan."""
        self.head = head
        if head.key[1] == WORK:
            for seat in self._seats.values():
                seat.quota, seat.work_seconds, seat.started, seat.passed_over = 0, 0.0, None, False
            self.hand_out_quotas(now)

    @property
    def _work_key(self) -> Key:
        return self.head.steps, WORK

    @property
    def _awaited(self) -> dict[str, _Seat]:
        return {name: seat for name, seat in self._seats.items() if seat.awaited}

    def _has_quorum(self, count: int) -> bool:
        statuses = [seat.status for seat in self._seats.values()]
        return all(status is not None and count >= max(1, status.min_peers * status.synced) for status in statuses)

    def _chase(self, key: Key, missing: list[str], reports: dict[str, Report], now: float) -> bool:
        """Hurry the members that others wait for. Return whether one was given up on."""
        if self._waiting_since is None:
            self._waiting_since = now
        quickest_idle = min(self._seats[name].batch_seconds for name in reports)
        for name in missing:
            seat = self._seats[name]
            late_from = self._waiting_since
            if key[1] == WORK and seat.started is not None:
                due, batch = seat.started + seat.work_seconds, seat.batch_seconds
                late_from = max(late_from, due + batch * (seat.quota != 1))
                overdue = now > due + min(max(batch, _JITTER_SECONDS), self._rules.matchmaking_time / 2)
                could_share = due - now > 2 * (quickest_idle + batch) + _JITTER_SECONDS
                if seat.quota > 1 and (overdue or could_share):
                    self._assign(name, 0)
                    seat.work_seconds = min(due, now) - seat.started
            if now > late_from + self._rules.matchmaking_time and self._has_quorum(len(self._awaited) - 1):
                self._pass_over(name)
                return True
        return False

    def _pass_over(self, name: str, other_terms: bytes | None = None) -> None:
        seat = self._seats[name]
        seat.awaited, seat.passed_over = False, True
        self._assign(name, 0, other_terms)

    def _readmit(self, seat: _Seat) -> None:
        """Take back a member that was passed over, if its samples still fit in the step."""
        key, others = self._work_key, self._awaited.values()
        report = seat.report_for(key)
        if report is None:
            return
        if any(theirs.samples and form(theirs) != form(report) for s in others if (theirs := s.report_for(key))):
            return
        room = max(0, self._rules.target_batch_size - sum(other.promised(key) for other in others))
        if report.samples <= room + (seat.pace.samples if seat.pace else 0) or not self._has_quorum(len(others)):
            seat.awaited, seat.passed_over = True, False

    def _assign(self, name: str, samples: int, other_terms: bytes | None = None) -> None:
        seat = self._seats[name]
        seat.serial += 1
        seat.quota = samples
        self._send(name, Quota(seat.serial, self.head.steps, samples, other_terms))
