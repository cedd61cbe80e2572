"""The coordinator's work between two rounds: who is waited for, and when to close. Subclasses share the work out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from lightning_swarm.config.protocol import ProtocolConfig
from lightning_swarm.protocol.messages import WORK, Head, Key, Message, Pace, Quota, Refusal, Report, Status
from lightning_swarm.protocol.reports import form, prevailing
from lightning_swarm.protocol.screening import judge

# A member this few steps behind is waited for, or it might chase a fast swarm for ever.
_CATCH_UP_STEPS = 2
# Below this, lateness is scheduling noise, and not worth a round trip.
JITTER_SECONDS = 0.05


class Seat:
    status: Status | None = None
    awaited = False
    passed_over = False
    """Left out of the open step."""
    serial = 0

    @property
    def pace(self) -> Pace | None:
        return self.status.pace if self.status else None

    @property
    def batch_seconds(self) -> float:
        return self.pace.seconds if self.pace else 0.0

    def report_for(self, key: Key) -> Report | None:
        return self.status.report if self.status and self.status.key == key else None


S = TypeVar("S", bound=Seat)


class RoundScheduler(ABC, Generic[S]):
    """Lasts as long as one view of the members."""

    seat_type: type[S]

    def __init__(
        self, members: Iterable[str], head: Head, rules: ProtocolConfig, send: Callable[[str, Message], None]
    ) -> None:
        self.head = head
        self.seats = {name: self.seat_type() for name in members}
        self.late: list[str] = []
        """Those who kept others waiting at the last poll."""
        self.refused: dict[str, Refusal] = {}
        """In the open round."""
        self.merged_steps = head.steps
        self._rules = rules
        self._send = send
        self._waiting_since: float | None = None
        self._previous_terms: bytes | None = None

    @property
    def stateless(self) -> bool:
        return all(seat.status and not seat.status.synced for seat in self.seats.values())

    @property
    def min_peers(self) -> int:
        return max([1, *(seat.status.min_peers * seat.status.synced for seat in self.seats.values() if seat.status)])

    def update(self, name: str, status: Status, now: float) -> None:
        seat = self.seats[name]
        seat.status = status
        if not status.synced or status.key is None:
            seat.awaited = False
        elif seat.passed_over:
            if name not in self.refused and self._readmits(seat):
                seat.awaited, seat.passed_over = True, False
        elif status.key[0] > self.head.steps - _CATCH_UP_STEPS - self._span:
            seat.awaited = True

    def poll(self, now: float) -> tuple[Key, dict[str, Report]] | None:
        """Return the next round's key and reports, if it can be closed."""
        self._hand_out(now)
        seats, self.late = self._awaited, []
        reached = {name: seat.status.key for name, seat in seats.items() if seat.status and seat.status.key}
        key = min((key for key in reached.values() if key > self.head.key), default=None)
        if key is None or any(seat.status is None or seat.status.holding for seat in self.seats.values()):
            return None
        reports = {name: report for name, seat in seats.items() if (report := seat.report_for(key))}
        if reports and (missing := [name for name in seats if name not in reports and reached[name] <= key]):
            self._waiting_since = self._waiting_since or now
            work_waits = key[1] != WORK or any(report.samples for report in reports.values())
            for name in missing:
                late_by = now - self._chase(name, key, reports, self._waiting_since, now)
                if late_by >= 0 and work_waits:
                    self.late.append(name)
                if late_by > self._rules.matchmaking_time and self._has_quorum(len(seats) - 1):
                    self._pass_over(name)
                    return self.poll(now)
            return None
        self._waiting_since = None
        if not reports or (key[1] == WORK and self._is_short(reports)):
            return None
        standard = prevailing(reports, self._previous_terms)
        agreeing = {name: report for name, report in reports.items() if form(report) == form(standard)}
        if key[1] != WORK:
            return key, {name: each for name, each in agreeing.items() if math.isfinite(each.norm)} or agreeing
        self._previous_terms = standard.layout_signature
        refused = judge(agreeing, self.head, self._rules.target_batch_size, self._span)
        for name in sorted(reports.keys() - agreeing.keys() | refused.keys()):
            if name in refused or reports[name].samples:
                self.refused[name] = refused.get(name, "another shape")
            self._pass_over(name, None if name in refused else standard.layout_signature)
        if refused or len(agreeing) < len(reports):
            return self.poll(now)
        return (key, reports) if self._has_quorum(len(reports)) else None

    def advance(self, head: Head, now: float) -> None:
        """Move past a round as soon as it is planned, so that the next work travels with the plan."""
        before, self.head = self.head, head
        if head.key[1] == WORK:
            for seat in self.seats.values():
                seat.passed_over = False
            self._begin_step(head.samples - before.samples, now)
            self.refused, self.merged_steps = {}, head.steps
            self._hand_out(now)

    @property
    def _span(self) -> int:
        return 1

    @property
    def _awaited(self) -> dict[str, S]:
        return {name: seat for name, seat in self.seats.items() if seat.awaited}

    def _has_quorum(self, count: int) -> bool:
        present = sum(refusal != "another shape" for refusal in self.refused.values()) + count
        return all(seat.status for seat in self.seats.values()) and count > 0 and present >= self.min_peers

    def _pass_over(self, name: str, other_signature: bytes | None = None) -> None:
        seat = self.seats[name]
        seat.awaited, seat.passed_over = False, True
        self._assign(name, 0, other_signature)

    def _assign(self, name: str, samples: int, other_signature: bytes | None = None) -> None:
        seat = self.seats[name]
        seat.serial += 1
        step = (
            seat.status.key[0] if other_signature is not None and seat.status and seat.status.key else self.head.steps
        )
        self._send(name, Quota(seat.serial, step, samples, other_signature))

    @abstractmethod
    def _hand_out(self, now: float) -> None:
        """Tell members what to compute, if that has changed."""

    @abstractmethod
    def _chase(self, name: str, key: Key, reports: dict[str, Report], since: float, now: float) -> float:
        """Hurry a member that others have waited for `since`. Return from when it counts as late."""

    @abstractmethod
    def _begin_step(self, merged_samples: int, now: float) -> None: ...

    @abstractmethod
    def _is_short(self, reports: dict[str, Report]) -> bool: ...

    @abstractmethod
    def _readmits(self, seat: S) -> bool:
        """Whether to take back a member that was passed over."""
