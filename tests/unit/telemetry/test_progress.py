"""The speeds and the loss curve that a member keeps for monitors."""

from lightning_swarm.protocol.messages import LOSS, WORK, Head, Plan, Report, Total, tag
from lightning_swarm.telemetry.progress import MAX_CURVE_POINTS, ProgressTracker


def plan(steps, samples, loss, **shares):
    report = Report(samples=sum(shares.values()), metrics={LOSS: Total(2 * loss, 2.0)})
    head = Head("", "", steps, (steps - 1, WORK), samples)
    return Plan("", head, report, {tag(name): share for name, share in shares.items()}, {}, [])


def test_curve_covers_a_long_run_in_bounded_memory_and_forgets_a_lost_history():
    progress = ProgressTracker()
    for step in range(1, 4097):
        progress.note(plan(step, 8 * step, float(step), a=8), step)
    assert progress.curve == [(step, step - 7.5) for step in range(16, 4097, 16)]
    assert len(progress.curve) == MAX_CURVE_POINTS
    progress.note(plan(40, 10**6, 1.0, a=8), 5000)
    assert (progress.curve, progress.samples_per_second) == ([(16, 8.5), (32, 24.5), (40, 1.0)], 0)


def test_speeds_count_rounds_of_many_steps_and_newcomers_from_their_start():
    progress, samples = ProgressTracker(), 0
    for number in range(1, 31):
        shares = {"old": 300} | ({"new": 100} if number > 28 else {})
        progress.note(plan(25 * number, samples := samples + sum(shares.values()), 1.0, **shares), 2.0 * number)
    assert [progress.speed_of(name) for name in ("old", "new", "absent")] == [150, 50, 0]
    assert (progress.steps_per_second, progress.samples_per_second) == (12.5, 160)
