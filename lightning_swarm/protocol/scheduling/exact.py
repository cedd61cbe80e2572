"""Scheduling for steps that wait for their round."""

import math

from lightning_swarm.protocol.messages import WORK, Key, Report, Status
from lightning_swarm.protocol.reports import merge_key
from lightning_swarm.protocol.scheduling.quotas import seconds_for, split_samples
from lightning_swarm.protocol.scheduling.scheduler import JITTER_SECONDS, MemberState, RoundScheduler

# A member that a step does not need still runs a batch whenever that costs the others less than this fraction of
# their time. Its pace stays known, and its data stays in use.
_SPARE_BATCH_COST = 0.025
_NEGLIGIBLE_SECONDS = 0.005


class _ExactState(MemberState):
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

    def gets_spare_batch(self, step_seconds: float, now: float) -> bool:
        """Return whether it runs a batch in a step that the others can fill sooner without it."""
        delay = self.batch_seconds - step_seconds - _NEGLIGIBLE_SECONDS
        affordable = delay <= _SPARE_BATCH_COST * (now - self.last_contributed)
        # A first batch is often far slower than the rest, so it alone does not rule a member out.
        return self.batches_seen < 2 or affordable or self.deserves_trial(step_seconds)

    def busy_for(self, key: Key, now: float) -> float:
        if self.report_for(key):
            return 0.0
        return self.work_seconds if self.started is None else max(0.0, self.started + self.work_seconds - now)


class ExactScheduler(RoundScheduler[_ExactState]):
    """Gives each member a quota so that all finish together, and splits the rest again if one falls behind."""

    state_type = _ExactState

    def update(self, name: str, status: Status, now: float) -> None:
        super().update(name, status, now)
        member = self.members[name]
        if status.key == self._work_key and member.started is None:
            member.started = now
        if not status.synced or status.key is None:
            member.quota = 0

    @property
    def _work_key(self) -> Key:
        return self.head.steps, WORK

    def _assign_quotas(self, now: float) -> None:
        key, members = self._work_key, self._awaited
        if not self._has_quorum(len(members)):
            return
        if any(
            member.started is not None and not member.quota and not member.report_for(key)
            for member in members.values()
        ):
            return  # One has been asked for its count, without which the rest cannot be split.
        promised = {name: member.promised(key) for name, member in members.items()}
        busy = {name: member.busy_for(key, now) for name, member in members.items()}
        extra = {name: int(not promised[name]) for name, member in members.items() if member.pace is None}
        paces = {name: member.pace for name, member in members.items() if member.pace}
        missing = self._config.target_batch_size - sum(promised.values()) - sum(extra.values())
        if paces and missing > 0:
            extra |= split_samples(missing, paces, busy)
        seconds = {name: busy[name] + seconds_for(extra.get(name, 0), member.pace) for name, member in members.items()}
        step_seconds = max(seconds.values())
        for name, member in members.items():
            if extra.get(name):
                member.trial_batches = 0
            elif not promised[name] and member.gets_spare_batch(step_seconds, now):
                member.trial_batches += member.batch_seconds > step_seconds + _NEGLIGIBLE_SECONDS
                extra[name], seconds[name] = 1, min(member.batch_seconds, step_seconds)
            if extra.get(name):
                member.batches_seen += 1
                self._assign(name, promised[name] + extra[name])
                member.work_seconds, member.last_contributed = seconds[name], now
                member.started = None if member.started is None else now

    def _begin_step(self, merged_samples: int, now: float) -> None:
        for member in self.members.values():
            member.quota, member.work_seconds, member.started = 0, 0.0, None

    def _is_short(self, reports: dict[str, Report]) -> bool:
        return sum(report.samples for report in reports.values()) < self._config.target_batch_size

    def _hurry(self, name: str, key: Key, reports: dict[str, Report], since: float, now: float) -> float:
        member = self.members[name]
        if key[1] != WORK or member.started is None:
            return since
        due, batch = member.started + member.work_seconds, member.batch_seconds
        late_from = max(since, due + batch * (member.quota != 1))
        if member.quota > 1:
            overdue = now > due + min(max(batch, JITTER_SECONDS), self._config.matchmaking_time / 2)
            quickest_idle = min(self.members[name].batch_seconds for name in reports)
            if overdue or due - now > 2 * (quickest_idle + batch) + JITTER_SECONDS:
                self._assign(name, 0)
                member.work_seconds = min(due, now) - member.started
        return late_from

    def _readmits(self, member: _ExactState) -> bool:
        """Take a member back only if its samples still fit in the step."""
        key, others = self._work_key, self._awaited.values()
        report = member.report_for(key)
        if report is None:
            return False
        if any(
            theirs.samples and merge_key(theirs) != merge_key(report) for s in others if (theirs := s.report_for(key))
        ):
            return False
        room = max(0, self._config.target_batch_size - sum(other.promised(key) for other in others))
        return report.samples <= room + (member.pace.samples if member.pace else 0) or not self._has_quorum(len(others))

    def _assign(self, name: str, samples: int, other_signature: bytes | None = None) -> None:
        self.members[name].quota = samples
        super()._assign(name, samples, other_signature)
