"""Scheduling for members that go on training while a round is under way."""

from lightning_swarm.protocol.messages import WORK, Key, Pace, Report, StandingQuota, Status
from lightning_swarm.protocol.scheduling.quotas import split_samples
from lightning_swarm.protocol.scheduling.scheduler import JITTER_SECONDS, MemberState, RoundScheduler

# The part of a round by which a member may trail before it is hurried, and by which quotas make up for that.
_SLACK = 0.15


class _OverlappedState(MemberState):
    standing_quota: StandingQuota | None = None
    arrived = 0.0
    """When its latest report came."""
    lag = 0.0


class OverlappedScheduler(RoundScheduler[_OverlappedState]):
    """Keeps members in step with standing quotas, and tells one that falls behind to skip batches.

    Their reports are final, so a round closes with what they bring. Samples that one round lacks are made up in the
    next.
    """

    state_type = _OverlappedState
    _split_among: object = None
    _owed = 0

    def update(self, name: str, status: Status, now: float) -> None:
        member = self.members[name]
        if member.status is None or member.status.key != status.key:
            member.arrived = now
        if not status.synced:
            member.standing_quota = None
        super().update(name, status, now)

    @property
    def _span(self) -> int:
        return self._config.span

    @property
    def _round_seconds(self) -> float:
        rate = sum(member.pace.samples / member.pace.seconds for member in self._awaited.values() if member.pace)
        return self._span * self._config.target_batch_size / rate if rate else 0.0

    def _assign_quotas(self, now: float) -> None:
        members = self._awaited
        among = [(name, member.pace is None) for name, member in members.items()]
        if (
            among == self._split_among and all(member.standing_quota for member in members.values())
        ) or not self._has_quorum(len(members)):
            return
        self._split_among = among
        known = [member.pace for member in members.values() if member.pace]
        assumed = min(known, key=lambda pace: pace.samples / pace.seconds, default=Pace(1, 1.0))
        paces = {name: member.pace or assumed for name, member in members.items()}
        samples = self._span * self._config.target_batch_size + self._owed // 2
        quotas = split_samples(samples, paces, {name: member.lag for name, member in members.items()})
        round_seconds = self._round_seconds
        for name, quota in quotas.items():
            member = members[name]
            # One whose pace is unknown or in doubt needs a batch to be timed.
            trial = not quota and (member.pace is None or member.deserves_trial(round_seconds))
            member.trial_batches = 0 if quota else member.trial_batches + trial
            self._tell(name, max(quota, trial) / self._span, 0)

    def _begin_step(self, merged_samples: int, now: float) -> None:
        due, full = (
            steps * self._config.target_batch_size for steps in (self.head.steps - self.merged_steps, self._span)
        )
        self._owed = max(0, min(full // 2, self._owed + due - merged_samples))
        self._split_among = None
        for name in self.refused:
            self.members[name].awaited = True
        workers = [
            member for member in self._awaited.values() if (each := member.report_for(self.head.key)) and each.samples
        ]
        first, most = min((member.arrived for member in workers), default=now), _SLACK * self._round_seconds
        for member in self.members.values():
            # A single step is too short for that: the lag would be the noise of one batch.
            member.lag = min(most, member.arrived - first) / 2 if member in workers and self._span > 1 else 0.0

    def _is_short(self, reports: dict[str, Report]) -> bool:
        return False

    def _hurry(self, name: str, key: Key, reports: dict[str, Report], since: float, now: float) -> float:
        # A member without batches is early, and says nothing about when the others are due.
        workers = [self.members[each] for each, report in reports.items() if report.samples or key[1] != WORK]
        arrivals = [member.arrived for member in workers if member.standing_quota and member.standing_quota.samples]
        seconds, member = self._round_seconds, self.members[name]
        due = max(since, min(arrivals, default=since + 2 * seconds)) + _SLACK * seconds + JITTER_SECONDS
        if now > due and member.standing_quota:
            self._tell(name, member.standing_quota.samples, key[0] + (key[1] == WORK))
        return due + member.batch_seconds

    def _readmits(self, member: _OverlappedState) -> bool:
        return member.status is not None and (
            member.status.report is None or member.status.report.layout_signature == self._previous_signature
        )

    def _tell(self, name: str, samples: float, skip_to: int) -> None:
        member = self.members[name]
        standing_quota = StandingQuota(
            samples, max(skip_to, member.standing_quota.skip_to if member.standing_quota else 0)
        )
        if standing_quota != member.standing_quota:
            member.standing_quota = standing_quota
            self._send(name, standing_quota)
