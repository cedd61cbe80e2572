"""The home swarm: the time to exact training's loss, on uneven machines behind slow links."""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from matplotlib import pyplot

from benchmarks import trials
from benchmarks.runs import prepare, run_once
from benchmarks.scenarios import Scenario
from benchmarks.tasks import TASKS
from benchmarks.workload import CURVE_POINTS

TOLERANCE = 1.02
REFERENCE_STEPS = 600
SLEEPS = tuple(0.02 / speed for speed in (1, 1, 1 / 2, 1 / 4))
# These average in every step, so a few steps show their speed. They are credited with exact training's losses.
PER_STEP = {
    "ddp-fp16": {},
    "ddp-powersgd": {},
    "torchft": {},
    "hivemind": {"fp16": True, "matchmaking_time": 1.0},
}
# Settings, and the length of the schedule. The table shows whether that reaches the loss.
TUNED: dict[str, dict[str, dict[str, Any]]] = {
    task: {
        "exact": {"steps": 545},
        "swarm": {"steps": 780, "algorithm": {"sync_every": span}},
        "torchft-diloco": {
            "steps": 840,
            "sync_every": 2 * delay,
            "fragment_sync_delay": delay,
            "fragment_update_alpha": 0.5,
            "outer_lr": 0.9,
            "outer_momentum": 0.2,
        },
        "hivemind-local": {"steps": 840, "sync_every": 30, "fp16": True, "matchmaking_time": 1.0},
    }
    for task, span, delay in [("cnn", 7, 7), ("lm", 6, 5)]
}
# A contender that takes this many times as long as the swarm with the first seed is not run with the others.
OUT_OF_REACH = 2.0
Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Outcome:
    curve: Curve
    """Seconds and held-out loss."""
    computing: float | None = None
    """The share of its time in which the peer that waited most did not."""

    @property
    def seconds(self) -> float:
        return self.curve[-1][0]


def exact_curve(task: str, steps: int, seed: int) -> Curve:
    curve: Curve = []

    def note(step: int, model: torch.nn.Module) -> None:
        if step >= (len(curve) + 1) * steps / CURVE_POINTS:
            curve.append((step, TASKS[task].held_out_loss(model)))

    trials.run(TASKS[task], replace(trials.EXACT, steps=steps), seed, note)
    return curve


def contest(task: str, contender: str, seed: int, exact: Curve) -> Outcome:
    target = TASKS[task].target
    home = Scenario(
        task=task,
        target=target,
        batch_size=target // 8,
        steps=6,
        warm_up=0,
        seed=seed,
        sleeps=SLEEPS,
        mbit=10,
        round_trip=0.05,
        options=PER_STEP | TUNED[task],
    )

    def at_measured_speed(curve: Curve, briefly: Scenario) -> Outcome:
        rate = median(peer["steps_per_second"] for peer in run_once(briefly, contender))
        return Outcome([(step / rate, loss) for step, loss in curve])

    if contender in PER_STEP:
        return at_measured_speed(exact, replace(home, warm_up=3))
    if contender == "torchft-diloco":  # Its losses do not depend on time, so they come from a run without waits.
        curve = run_once(replace(home, sleeps=(0,) * 4, mbit=None, round_trip=0), contender)[0]["curve"]
        span = home.options[contender]["sync_every"]
        briefly = replace(home, warm_up=span, options={contender: home.options[contender] | {"steps": 2 * span}})
        return at_measured_speed([(step, loss) for step, _, loss in curve], briefly)
    peers = run_once(home, contender)
    computing = 1 - max(peer["waiting_share"] for peer in peers) if contender == "swarm" else None
    return Outcome([(seconds, loss) for _, seconds, loss in peers[0]["curve"]], computing)


def draw(axes: Any, task: str, outcomes: dict[str, list[Outcome]], goal: float) -> None:
    for contender, runs in outcomes.items():
        points = list(zip(*(run.curve for run in runs), strict=False))
        seconds, losses = [median(s for s, _ in each) for each in points], [mean(y for _, y in each) for each in points]
        axes.plot(
            seconds, losses, label=contender, linewidth=3 if contender == "swarm" else 1.2, marker="o", markevery=[-1]
        )
    axes.axhline(goal, color="grey", linestyle=":", label="exact + 2%")
    title = {"cnn": "CNN on Fashion-MNIST", "lm": "Transformer on the King James Bible"}[task]
    axes.set(title=title, xlabel="seconds", ylabel="held-out loss", ylim=(0.95 * goal, 1.6 * goal), xlim=(0, 400))
    axes.legend(fontsize="small")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.home", description=__doc__)
    parser.add_argument("--tasks", type=lambda text: text.split(","), default=list(TUNED))
    parser.add_argument("--only", type=lambda text: text.split(","), help="contenders, with commas between")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="a file for the picture of loss against time")
    given = parser.parse_args()
    prepare(parser)
    torch.set_num_threads(1)
    figure, panels = pyplot.subplots(1, len(given.tasks), figsize=(5 * len(given.tasks), 3.6), squeeze=False)
    print("| Model | Contender | Seconds | Range | Loss | Above exact | Computing |\n|---|---|---|---|---|---|---|")
    for task, axes in zip(given.tasks, panels[0], strict=True):
        reference = mean(
            trials.run(TASKS[task], replace(trials.EXACT, steps=REFERENCE_STEPS), s) for s in range(given.seeds)
        )
        outcomes: dict[str, list[Outcome]] = {each: [] for each in given.only or [*list(TUNED[task])[1:], *PER_STEP]}
        for seed in range(given.seeds):
            exact = exact_curve(task, TUNED[task]["exact"]["steps"], seed)
            for contender, runs in outcomes.items():
                if not seed or runs[0].seconds < OUT_OF_REACH * next(iter(outcomes.values()))[0].seconds:
                    runs.append(contest(task, contender, seed, exact))
                    print(task, contender, runs[-1], file=sys.stderr, flush=True)
        for contender, runs in outcomes.items():
            seconds, loss = [run.seconds for run in runs], mean(run.curve[-1][1] for run in runs)
            computing = f"{median(run.computing for run in runs):.1%}" if runs[0].computing else ""
            times = f"{median(seconds):.1f} | {min(seconds):.1f} to {max(seconds):.1f} ({len(runs)} runs)"
            print(
                f"| {task} | {contender} | {times} | {loss:.4f} | {loss / reference - 1:+.1%} | {computing} |",
                flush=True,
            )
        draw(axes, task, outcomes, TOLERANCE * reference)
    if given.plot:
        figure.savefig(given.plot, dpi=90, bbox_inches="tight")


if __name__ == "__main__":
    main()
