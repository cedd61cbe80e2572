"""Runs the scenarios, each contender in turn and then again, and prints the medians."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.network import Host, hosts
from benchmarks.scenarios import BATCH_SIZE, SCENARIOS
from benchmarks.workload import FASHION_MNIST

ROOT = Path(__file__).parent.parent
TORCHFT_PYTHON = ROOT / ".venv-torchft/bin/python"
MODULES = dict.fromkeys(["swarm", "ddp", "plain"], "lightning")
MAX_SECONDS = 480


def run_once(scenario: str, contender: str, machines: list[Host]) -> list[dict[str, Any]]:
    python = TORCHFT_PYTHON if contender == "torchft" else sys.executable
    module = f"benchmarks.contenders.{MODULES.get(contender, contender)}_peer"
    addresses = ",".join(host.address for host in machines)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        log, processes = Path(folder, "log"), []
        output = stack.enter_context(log.open("w"))
        for rank, host in enumerate(machines):
            command = host.command([str(python), "-m", module, scenario, contender, str(rank), addresses, folder])
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
            processes.append(
                subprocess.Popen(
                    command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
                )
            )
            stack.callback(_end_group, processes[-1])
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(MAX_SECONDS)
        results = sorted(Path(folder).glob("result-*"))
        if len(results) < len(machines):
            sys.exit(f"{contender} failed in {scenario}:\n{log.read_text()[-5000:]}")
        return [json.loads(result.read_text()) for result in results]


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def summarize(scenario: str, contender: str, peers: list[dict[str, Any]]) -> tuple[float, float | None]:
    """Steps a second, and the seconds of one exchange, which is the wait of the peer that came last."""
    if contender == "limit":  # The step ends with its last batch, if each batch goes to whoever ends it first.
        batches = SCENARIOS[scenario].target // BATCH_SIZE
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
    if os.geteuid() or not FASHION_MNIST.exists():
        parser.error("this needs root, for network namespaces, and Debian's dataset-fashion-mnist and iproute2")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that processes and namespaces are cleaned up.
    print("| Scenario | Contender | Steps a second | Range | Swarm is | Exchange |\n|---|---|---|---|---|---|")
    for name in given.scenarios or SCENARIOS:
        contenders = [each for each in SCENARIOS[name].contenders if each in (given.only or [each])]
        runs: dict[str, list[tuple[float, float | None]]] = {each: [] for each in contenders}
        with hosts(SCENARIOS[name].peers) as machines:
            for contender in contenders * given.runs:
                runs[contender].append(summarize(name, contender, run_once(name, contender, machines)))
        rates = {contender: [rate for rate, _ in each] for contender, each in runs.items()}
        for contender, own in rates.items():
            ratio = f"{median(rates['swarm']) / median(own):.2f}x" if "swarm" in rates else ""
            waits = [wait for _, wait in runs[contender] if wait is not None]
            exchange = f"{median(waits) * 1000:.1f} ms" if waits else ""
            spread = f"{min(own):.3g} to {max(own):.3g}"
            print(f"| {name} | {contender} | {median(own):.3g} | {spread} | {ratio} | {exchange} |", flush=True)


if __name__ == "__main__":
    main()
