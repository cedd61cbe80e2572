"""Gathering for steps that wait for their round: each member gets a quota, and all finish together."""

import math

from lightning_swarm.protocol.messages import WORK, Key, Report, Status
from lightning_swarm.protocol.reports import form
from lightning_swarm.protocol.scheduling.quotas import seconds_for, share_out
from lightning_swarm.protocol.scheduling.scheduler import JITTER_SECONDS, RoundScheduler, Seat

# A member that a step does not need still runs a batch whenever that costs the others less than this share of
# their time. Its pace stays known, and its data stays in use.
_SPARE_BATCH_COST = 0.025
_NEGLIGIBLE_SECONDS = 0.005


class _QuotaSeat(Seat):
    quota = 0
    work_seconds = 0.0
    """How long its quota should take, counted from `started`."""
    started: float | None = None
    batches_seen = 0
    last_contributed = -math.inf

    def report_for(self, key: Key) -> Report | None:
        # A report from before the latest quota may be out of date, and its vector may be changing.
        current = key[1] != WORK or (self.status is not None and self.status.quota_serial == self.serial)
        return super().report_for(key) if current else None

    def promised(self, key: Key) -> int:
        report = self.report_for(key)
        return report.samples if report else self.quota

    def busy_for(self, key: Key, now: float) -> float:
        if self.report_for(key):
            return 0.0
        return self.work_seconds if self.started is None else max(0.0, self.started + self.work_seconds - now)


class ExactScheduler(RoundScheduler[_QuotaSeat]):
    seat_type = _QuotaSeat

    def update(self, name: str, status: Status, now: float) -> None:
        super().update(name, status, now)
        seat = self.seats[name]
        if status.key == self._work_key and seat.started is None:
            seat.started = now
        if not status.synced or status.key is None:
            seat.quota = 0

    @property
    def _work_key(self) -> Key:
        return self.head.steps, WORK

    def _hand_out(self, now: float) -> None:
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

    def _begin_step(self, merged_samples: int, now: float) -> None:
        for seat in self.seats.values():
            seat.quota, seat.work_seconds, seat.started = 0, 0.0, None

    def _is_short(self, reports: dict[str, Report]) -> bool:
        return sum(report.samples for report in reports.values()) < self._rules.target_batch_size

    def _chase(self, name: str, key: Key, reports: dict[str, Report], since: float, now: float) -> float:
        seat = self.seats[name]
        if key[1] != WORK or seat.started is None:
            return since
        due, batch = seat.started + seat.work_seconds, seat.batch_seconds
        late_from = max(since, due + batch * (seat.quota != 1))
        if seat.quota > 1:
            overdue = now > due + min(max(batch, JITTER_SECONDS), self._rules.matchmaking_time / 2)
            quickest_idle = min(self.seats[name].batch_seconds for name in reports)
            if overdue or due - now > 2 * (quickest_idle + batch) + JITTER_SECONDS:
                self._assign(name, 0)
                seat.work_seconds = min(due, now) - seat.started
        return late_from

    def _readmits(self, seat: _QuotaSeat) -> bool:
        """Only if its samples still fit in the step."""
        key, others = self._work_key, self._awaited.values()
        report = seat.report_for(key)
        if report is None:
            return False
        if any(theirs.samples and form(theirs) != form(report) for s in others if (theirs := s.report_for(key))):
            return False
        room = max(0, self._rules.target_batch_size - sum(other.promised(key) for other in others))
        return report.samples <= room + (seat.pace.samples if seat.pace else 0) or not self._has_quorum(len(others))

    def _assign(self, name: str, samples: int, other_signature: bytes | None = None) -> None:
        self.seats[name].quota = samples
        super()._assign(name, samples, other_signature)
