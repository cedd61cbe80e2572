"""Bytes on the wire against fp32 DDP's, and the loss that they buy against exact training's."""

import argparse
from dataclasses import replace
from statistics import mean, median
from typing import Any

import torch

from benchmarks import trials
from benchmarks.runs import prepare, run_once
from benchmarks.scenarios import Scenario
from benchmarks.tasks import TASKS

_DDP_STEPS = 100
# The task, the steps, and the strategy's options.
CASES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "every-25": ("mlp", 1000, {"algorithm": {"sync_every": 25}}),
    "least-cnn": ("cnn", 2000, {"algorithm": {"sync_every": 40, "compression": "sparse"}}),
    "least-lm": ("lm", 2000, {"algorithm": {"sync_every": 16}}),
}


def measure(task: str, steps: int, options: dict[str, Any], seeds: int) -> str:
    target = TASKS[task].target
    scenario = Scenario(task=task, target=target, batch_size=target // 4, steps=steps, warm_up=0, sleeps=(0,) * 4)
    ddp = run_once(replace(scenario, steps=_DDP_STEPS - 1, warm_up=1), "ddp-fp32")
    ddp_bytes = sum(peer["bytes_sent"] for peer in ddp) * steps / _DDP_STEPS
    runs = [run_once(replace(scenario, seed=seed, options={"swarm": options}), "swarm") for seed in range(seeds)]
    sent = median(sum(peer["bytes_sent"] for peer in peers) for peers in runs)
    loss = mean(peers[0]["curve"][-1][2] for peers in runs)
    exact = mean(trials.run(TASKS[task], replace(trials.EXACT, steps=steps), seed) for seed in range(seeds))
    return f"{sent / 1e6:.1f} MB | {ddp_bytes / sent:.1f}x | {loss:.4f} | {exact:.4f} | {loss / exact - 1:+.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}")
    prepare(parser)
    torch.set_num_threads(1)
    print("| Case | Sent | Fewer than DDP | Loss | Exact | Above exact |\n|---|---|---|---|---|---|")
    for name in given.cases or CASES:
        print(f"| {name} | {measure(*CASES[name], given.seeds)} |", flush=True)


if __name__ == "__main__":
    main()
