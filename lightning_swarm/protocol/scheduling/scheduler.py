"""The coordinator's work between two rounds: whom to wait for, and when to close. Subclasses assign the quotas."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.messages import WORK, Head, Key, Message, Pace, Quota, Refusal, Report, Status
from lightning_swarm.protocol.reports import majority_report, merge_key
from lightning_swarm.protocol.screening import screen_reports

# A member this few steps behind is waited for, or it might chase a fast swarm for ever.
_CATCH_UP_STEPS = 2
# Below this, lateness is scheduling noise, and not worth a round trip.
JITTER_SECONDS = 0.05
# A pace is the median of five batches, so this many outlast a burst of noise and then replace what it measured.
_TRIAL_BATCHES = 8


class MemberState:
    """What the scheduler knows of one member."""

    status: Status | None = None
    awaited = False
    excluded = False
    """Left out of the open step."""
    serial = 0
    trial_batches = 0
    """The batches in a row that it was given although it looked too slow for them."""

    @property
    def pace(self) -> Pace | None:
        """The member's typical batch, once it has reported one."""
        return self.status.pace if self.status else None

    @property
    def batch_seconds(self) -> float:
        """How long that batch takes."""
        return self.pace.seconds if self.pace else 0.0

    def deserves_trial(self, round_seconds: float) -> bool:
        """Return whether a member that looks too slow for a round should run a batch all the same.

        Where batches are shorter than the operating system's noise, a few unlucky ones make an equal member look
        slow, and without further batches its pace would stay so. One that really is slow costs a few delays, once.
        """
        return self.trial_batches < _TRIAL_BATCHES and self.batch_seconds - round_seconds < JITTER_SECONDS

    def report_for(self, key: Key) -> Report | None:
        """Return the member's report if it is for the round `key`."""
        return self.status.report if self.status and self.status.key == key else None


S = TypeVar("S", bound=MemberState)


class RoundScheduler(ABC, Generic[S]):
    """Collects the members' reports for one round after another. Lasts as long as one view."""

    state_type: type[S]

    def __init__(
        self, names: Iterable[str], head: Head, config: ProtocolConfig, send: Callable[[str, Message], None]
    ) -> None:
        self.head = head
        self.members = {name: self.state_type() for name in names}
        self.late: list[str] = []
        """The members that kept others waiting at the last poll."""
        self.refused: dict[str, Refusal] = {}
        """In the open round."""
        self.merged_steps = head.steps
        self._config = config
        self._send = send
        self._waiting_since: float | None = None
        self._previous_signature: bytes | None = None

    @property
    def stateless(self) -> bool:
        """Whether every member has said that it lacks the training state."""
        return all(member.status and not member.status.synced for member in self.members.values())

    @property
    def min_peers(self) -> int:
        """The largest `min_peers` among the members that have the state."""
        return max(
            [1, *(member.status.min_peers * member.status.synced for member in self.members.values() if member.status)]
        )

    def update(self, name: str, status: Status, now: float) -> None:
        """Record a member's status, and decide whether the open round waits for it."""
        member = self.members[name]
        member.status = status
        if not status.synced or status.key is None:
            member.awaited = False
        elif member.excluded:
            if name not in self.refused and self._readmits(member):
                member.awaited, member.excluded = True, False
        elif status.key[0] > self.head.steps - _CATCH_UP_STEPS - self._span:
            member.awaited = True

    def poll(self, now: float) -> tuple[Key, dict[str, Report]] | None:
        """Return the next round's key and reports, if it can be closed."""
        self._assign_quotas(now)
        members, self.late = self._awaited, []
        reached = {name: member.status.key for name, member in members.items() if member.status and member.status.key}
        key = min((key for key in reached.values() if key > self.head.key), default=None)
        if key is None or any(member.status is None or member.status.holding for member in self.members.values()):
            return None
        reports = {name: report for name, member in members.items() if (report := member.report_for(key))}
        if reports and (missing := [name for name in members if name not in reports and reached[name] <= key]):
            self._waiting_since = self._waiting_since or now
            work_waits = key[1] != WORK or any(report.samples for report in reports.values())
            for name in missing:
                late_by = now - self._hurry(name, key, reports, self._waiting_since, now)
                if late_by >= 0 and work_waits:
                    self.late.append(name)
                if late_by > self._config.matchmaking_time and self._has_quorum(len(members) - 1):
                    self._exclude(name)
                    return self.poll(now)
            return None
        self._waiting_since = None
        if not reports or (key[1] == WORK and self._is_short(reports)):
            return None
        standard = majority_report(reports, self._previous_signature)
        agreeing = {name: report for name, report in reports.items() if merge_key(report) == merge_key(standard)}
        if key[1] != WORK:
            return key, {name: each for name, each in agreeing.items() if math.isfinite(each.norm)} or agreeing
        self._previous_signature = standard.layout_signature
        refused = screen_reports(agreeing, self.head, self._config.target_batch_size, self._span)
        for name in sorted(reports.keys() - agreeing.keys() | refused.keys()):
            if name in refused or reports[name].samples:
                self.refused[name] = refused.get(name, "another shape")
            self._exclude(name, None if name in refused else standard.layout_signature)
        if refused or len(agreeing) < len(reports):
            return self.poll(now)
        return (key, reports) if self._has_quorum(len(reports)) else None

    def advance(self, head: Head, now: float) -> None:
        """Move past a round as soon as it is planned, so that the next work travels with the plan."""
        before, self.head = self.head, head
        if head.key[1] == WORK:
            for member in self.members.values():
                member.excluded = False
            self._begin_step(head.samples - before.samples, now)
            self.refused, self.merged_steps = {}, head.steps
            self._assign_quotas(now)

    @property
    def _span(self) -> int:
        return 1

    @property
    def _awaited(self) -> dict[str, S]:
        return {name: member for name, member in self.members.items() if member.awaited}

    def _has_quorum(self, count: int) -> bool:
        present = sum(refusal != "another shape" for refusal in self.refused.values()) + count
        return all(member.status for member in self.members.values()) and count > 0 and present >= self.min_peers

    def _exclude(self, name: str, other_signature: bytes | None = None) -> None:
        member = self.members[name]
        member.awaited, member.excluded = False, True
        self._assign(name, 0, other_signature)

    def _assign(self, name: str, samples: int, other_signature: bytes | None = None) -> None:
        member = self.members[name]
        member.serial += 1
        step = (
            member.status.key[0]
            if other_signature is not None and member.status and member.status.key
            else self.head.steps
        )
        self._send(name, Quota(member.serial, step, samples, other_signature))

    @abstractmethod
    def _assign_quotas(self, now: float) -> None:
        """Tell members what to compute, if that has changed."""

    @abstractmethod
    def _hurry(self, name: str, key: Key, reports: dict[str, Report], since: float, now: float) -> float:
        """Hurry a member that others have waited for `since`. Return the time from which it counts as late."""

    @abstractmethod
    def _begin_step(self, merged_samples: int, now: float) -> None:
        """Reset what is kept per step, after a round that merged so many samples."""

    @abstractmethod
    def _is_short(self, reports: dict[str, Report]) -> bool:
        """Return whether these reports have too few samples to close the round."""

    @abstractmethod
    def _readmits(self, member: S) -> bool:
        """Return whether to take back a member that was excluded from the open step."""
