"""Runs the scenarios of speed, each contender in turn and then again, and prints the medians."""

import argparse
from statistics import median

from benchmarks.runs import Results, prepare, run_once
from benchmarks.scenarios import SCENARIOS, Scenario


def summarize(scenario: Scenario, contender: str, peers: Results) -> tuple[float, float | None]:
    """Steps a second, and the seconds of one exchange, which is the wait of the peer that came last."""
    if contender == "limit":  # The step ends with its last batch, if each batch goes to whoever ends it first.
        batches = scenario.target // scenario.batch_size
        ends = sorted(peer["batch_seconds"] * count for peer in peers for count in range(1, batches + 1))
        return 1 / ends[batches - 1], None
    rates = [peer["steps_per_second"] for peer in peers]
    waits = [min(step) for step in zip(*(peer.get("exchange_seconds", []) for peer in peers), strict=False)]
    return median(rates), median(waits) if waits else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", type=lambda text: text.split(","), help="contenders, with commas between")
    given = parser.parse_args()
    if unknown := set(given.scenarios) - SCENARIOS.keys():
        parser.error(f"there is no scenario {unknown.pop()!r}")
    prepare(parser)
    print("| Scenario | Contender | Steps a second | Range | Swarm is | Exchange |\n|---|---|---|---|---|---|")
    for name in given.scenarios or SCENARIOS:
        scenario = SCENARIOS[name]
        contenders = [each for each in scenario.contenders if each in (given.only or [each])]
        runs: dict[str, list[tuple[float, float | None]]] = {each: [] for each in contenders}
        for contender in contenders * given.runs:
            runs[contender].append(summarize(scenario, contender, run_once(scenario, contender)))
        rates = {contender: [rate for rate, _ in each] for contender, each in runs.items()}
        for contender, own in rates.items():
            ratio = f"{median(rates['swarm']) / median(own):.2f}x" if "swarm" in rates else ""
            waits = [wait for _, wait in runs[contender] if wait is not None]
            exchange = f"{median(waits) * 1000:.1f} ms" if waits else ""
            spread = f"{min(own):.3g} to {max(own):.3g}"
            print(f"| {name} | {contender} | {median(own):.3g} | {spread} | {ratio} | {exchange} |", flush=True)


if __name__ == "__main__":
    main()
