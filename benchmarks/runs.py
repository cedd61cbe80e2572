"""One run of one contender: a process for each peer, on hosts of their own."""

import argparse
import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import network
from benchmarks.scenarios import Scenario
from benchmarks.tasks import FASHION_MNIST

ROOT = Path(__file__).parent.parent
TORCHFT_PYTHON = ROOT / ".venv-torchft/bin/python"
MAX_SECONDS = 480
Results = list[dict[str, Any]]


def prepare(parser: argparse.ArgumentParser) -> None:
    if not network.is_available() or not FASHION_MNIST.exists():
        parser.error("this needs root, and Debian's iproute2, nftables, dataset-fashion-mnist and bible-kjv")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that processes and namespaces are cleaned up.


def run_once(scenario: Scenario, contender: str) -> Results:
    family = contender.partition("-")[0]
    python = TORCHFT_PYTHON if family == "torchft" else sys.executable
    module = "lightning" if family in ("swarm", "plain") or contender == "ddp" else family
    environment = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "SWARM_SECRET": secrets.token_hex(16)}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        machines = stack.enter_context(network.hosts(scenario.peers, scenario.mbit, scenario.round_trip))
        log, processes = Path(folder, "log"), []
        output = stack.enter_context(log.open("w"))
        for rank, host in enumerate(machines):
            arguments = [json.dumps(asdict(scenario)), contender, str(rank), ",".join(h.address for h in machines)]
            command = host.command([str(python), "-m", f"benchmarks.contenders.{module}_peer", *arguments, folder])
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            processes.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **options))
            stack.callback(_end_group, processes[-1])
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                if process.wait(MAX_SECONDS):
                    break
        results = sorted(Path(folder).glob("result-?"))
        if len(results) < len(machines):
            sys.exit(f"{contender} failed:\n{log.read_text()[-5000:]}")
        return [json.loads(result.read_text()) for result in results]


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
