"""The speeds and the loss curve that a member keeps for monitors."""

from collections import Counter, deque
from dataclasses import dataclass, field

from lightning_swarm.protocol.messages import LOSS, Plan, tag

MAX_CURVE_POINTS = 256
_PERIODS = 10
_MIN_PERIOD_SECONDS = 1.0


@dataclass
class _Period:
    start: float
    end: float
    steps: int = 0
    samples: Counter[bytes] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Point:
    step: int
    total: float
    weight: float
    rounds: int = 1

    def __add__(self, later: "_Point") -> "_Point":
        return _Point(later.step, self.total + later.total, self.weight + later.weight, self.rounds + later.rounds)


class ProgressTracker:
    """Tracks the swarm's recent speeds and its whole loss curve, in memory that does not grow."""

    def __init__(self) -> None:
        self.loss: float | None = None
        self.last_step_at: float | None = None
        self._steps = self._samples = 0
        self._periods: deque[_Period] = deque(maxlen=_PERIODS)
        self._points: list[_Point] = []
        self._rounds_per_point = 1

    def note(self, plan: Plan, now: float) -> None:
        """Record a round that merged work."""
        head, loss = plan.head, plan.report.metrics.get(LOSS)
        if self.last_step_at is None or head.samples - plan.report.samples != self._samples:
            # After a download, the rounds in between are unknown, and those before may be of another history.
            self._periods.clear()
            self._points = [point for point in self._points if point.step < head.steps]
        else:
            if not self._periods or self._periods[-1].end - self._periods[-1].start >= _MIN_PERIOD_SECONDS:
                self._periods.append(_Period(self.last_step_at, now))
            period = self._periods[-1]
            period.end = now
            period.steps += head.steps - self._steps
            period.samples.update(plan.samples_by_member)
        self._steps, self._samples, self.last_step_at = head.steps, head.samples, now
        if loss and loss.weight and loss.weight > 0:
            self.loss = loss.sum / loss.weight
            self._plot(_Point(head.steps, loss.sum, loss.weight))

    @property
    def curve(self) -> list[tuple[int, float]]:
        """Steps, each with the mean loss since the one before."""
        return [(point.step, point.total / point.weight) for point in self._points]

    @property
    def steps_per_second(self) -> float:
        """The swarm's recent speed in steps."""
        return self._per_second(sum(period.steps for period in self._periods), [*self._periods])

    @property
    def samples_per_second(self) -> float:
        """The swarm's recent speed in samples."""
        return self._per_second(sum(period.samples.total() for period in self._periods), [*self._periods])

    def speed_of(self, name: str) -> float:
        """Return a member's samples per second, counted from its first round so that a newcomer does not look slow."""
        periods = [period for period in self._periods if tag(name) in period.samples]
        return self._per_second(sum(period.samples[tag(name)] for period in periods), periods)

    def _per_second(self, amount: int, periods: list[_Period]) -> float:
        seconds = self._periods[-1].end - periods[0].start if periods else 0.0
        return amount / seconds if seconds else 0.0

    def _plot(self, point: _Point) -> None:
        points = self._points
        if points and points[-1].rounds < self._rounds_per_point:
            point = points.pop() + point
        elif len(points) == MAX_CURVE_POINTS:
            points[:] = [first + second for first, second in zip(points[::2], points[1::2], strict=True)]
            self._rounds_per_point *= 2
        points.append(point)
