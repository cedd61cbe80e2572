"""Measures what faults, joins, slow peers and growth cost a swarm, and prints the medians."""

import argparse
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from benchmarks.faults import scenarios
from benchmarks.faults.crew import TORCHFT_PYTHON, StuckError, prepare_command
from benchmarks.tasks import FASHION_MNIST

SCENARIOS = {
    "stalls": partial(scenarios.stalls, "swarm"),
    "stalls-hivemind": partial(scenarios.stalls, "hivemind"),
    "stalls-torchft": partial(scenarios.stalls, "torchft"),
    "joining": scenarios.joining,
    "churn": scenarios.churn,
    "slow-peer": scenarios.slow_peer,
    "growth-peers": scenarios.growth_in_peers,
    "growth-size": scenarios.growth_in_size,
    "bad-updates": scenarios.bad_updates,
}
# These take minutes and mostly sleep, so their runs share the machine, each on a network of its own.
SIDE_BY_SIDE = {"churn": 3, "slow-peer": 3}
NEEDS = {"stalls-torchft": TORCHFT_PYTHON, "bad-updates": FASHION_MNIST}


def measure(name: str, runs: int) -> dict[tuple[str, str], list[float]]:
    """Run a scenario several times, and return its figures by case and measure."""
    figures = defaultdict(list)
    with ThreadPoolExecutor(SIDE_BY_SIDE.get(name, 1)) as pool:
        for run in pool.map(lambda number: list(SCENARIOS[name](number)), range(runs)):
            for case, what, figure in run:
                figures[case, what].append(figure)
    return figures


def main() -> None:
    """Run the scenarios on the command line, and print their figures."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    names = given.scenarios or list(SCENARIOS)
    for name in names:
        if name not in SCENARIOS:
            parser.error(f"there is no scenario {name!r}")
        if name in NEEDS and not NEEDS[name].exists():
            parser.error(f"{name} needs {NEEDS[name]}. See docs/faults.md.")
    if given.runs < 1:
        parser.error("--runs must be at least 1")
    prepare_command(parser.error)
    print("| Scenario | Case | Measure | Median | Range |\n|---|---|---|---|---|", flush=True)
    failed = False
    for name in names:
        try:
            for (case, what), own in measure(name, given.runs).items():
                print(
                    f"| {name} | {case} | {what} | {median(own):.4g} | {min(own):.4g} to {max(own):.4g} |", flush=True
                )
        except StuckError as error:
            failed = True
            print(f"{name} failed: {error}", file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main()
