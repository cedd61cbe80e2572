"""Gathering for members that go on training while a round is under way.

Their reports are final, so a round closes with what they bring. Shares keep them abreast, a member that falls behind
is told to skip batches, and samples that one round lacks are made up in the next.
"""

from lightning_swarm.protocol.messages import WORK, Key, Pace, Report, StandingQuota, Status
from lightning_swarm.protocol.scheduling.quotas import share_out
from lightning_swarm.protocol.scheduling.scheduler import JITTER_SECONDS, RoundScheduler, Seat

# The part of a round by which a member may trail before it is hurried, and by which shares make up for that.
_SLACK = 0.15


class _ShareSeat(Seat):
    share: StandingQuota | None = None
    arrived = 0.0
    """When its latest report came."""
    lag = 0.0


class OverlappedScheduler(RoundScheduler[_ShareSeat]):
    seat_type = _ShareSeat
    _shared_among: object = None
    _owed = 0

    def update(self, name: str, status: Status, now: float) -> None:
        seat = self.seats[name]
        if seat.status is None or seat.status.key != status.key:
            seat.arrived = now
        if not status.synced:
            seat.share = None
        super().update(name, status, now)

    @property
    def _span(self) -> int:
        return self._rules.span

    @property
    def _round_seconds(self) -> float:
        rate = sum(seat.pace.samples / seat.pace.seconds for seat in self._awaited.values() if seat.pace)
        return self._span * self._rules.target_batch_size / rate if rate else 0.0

    def _hand_out(self, now: float) -> None:
        seats = self._awaited
        among = [(name, seat.pace is None) for name, seat in seats.items()]
        if (among == self._shared_among and all(seat.share for seat in seats.values())) or not self._has_quorum(
            len(seats)
        ):
            return
        self._shared_among = among
        known = [seat.pace for seat in seats.values() if seat.pace]
        assumed = min(known, key=lambda pace: pace.samples / pace.seconds, default=Pace(1, 1.0))
        paces = {name: seat.pace or assumed for name, seat in seats.items()}
        samples = self._span * self._rules.target_batch_size + self._owed // 2
        for name, share in share_out(samples, paces, {name: seat.lag for name, seat in seats.items()}).items():
            # One that has not been timed yet needs a batch for that.
            self._tell(name, max(share, seats[name].pace is None) / self._span, 0)

    def _begin_step(self, merged_samples: int, now: float) -> None:
        due, full = (
            steps * self._rules.target_batch_size for steps in (self.head.steps - self.merged_steps, self._span)
        )
        self._owed = max(0, min(full // 2, self._owed + due - merged_samples))
        self._shared_among = None
        for name in self.refused:
            self.seats[name].awaited = True
        workers = [seat for seat in self._awaited.values() if (each := seat.report_for(self.head.key)) and each.samples]
        first, most = min((seat.arrived for seat in workers), default=now), _SLACK * self._round_seconds
        for seat in self.seats.values():
            # A single step is too short for that: the lag would be the noise of one batch.
            seat.lag = min(most, seat.arrived - first) / 2 if seat in workers and self._span > 1 else 0.0

    def _is_short(self, reports: dict[str, Report]) -> bool:
        return False

    def _chase(self, name: str, key: Key, reports: dict[str, Report], since: float, now: float) -> float:
        # A member without batches is early, and says nothing about when the others are due.
        workers = [self.seats[each] for each, report in reports.items() if report.samples or key[1] != WORK]
        arrivals = [seat.arrived for seat in workers if seat.share and seat.share.samples]
        seconds, seat = self._round_seconds, self.seats[name]
        due = max(since, min(arrivals, default=since + 2 * seconds)) + _SLACK * seconds + JITTER_SECONDS
        if now > due and seat.share:
            self._tell(name, seat.share.samples, key[0] + (key[1] == WORK))
        return due + seat.batch_seconds

    def _readmits(self, seat: _ShareSeat) -> bool:
        return seat.status is not None and (
            seat.status.report is None or seat.status.report.layout_signature == self._previous_terms
        )

    def _tell(self, name: str, samples: float, skip_to: int) -> None:
        seat = self.seats[name]
        share = StandingQuota(samples, max(skip_to, seat.share.skip_to if seat.share else 0))
        if share != seat.share:
            seat.share = share
            self._send(name, share)
