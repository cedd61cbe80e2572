"""Running several peers of one script on this machine."""

import contextlib
import io
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO

import torch

from lightning_swarm.protocol.config import STARTING_PEERS_VARIABLE
from lightning_swarm.transport.auth.access import INITIAL_PEERS_VARIABLES
from lightning_swarm.transport.auth.invite import given_invite
from lightning_swarm.transport.seed import seed_node

PEER_INDEX_VARIABLE = "SWARM_PEER_INDEX"
_GOODBYE_SECONDS = 30
_MAX_LINE = 1 << 16


def launch(script: str, arguments: Sequence[str], peers: int, *, module: bool, late_peers: int = 0) -> int:
    """Run `peers` copies of a script as one swarm, and return the first exit status that is not 0.

    The first peer has the terminal, and the others' lines are marked. The first step does not wait for the last
    `late_peers`.
    """
    processes: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as stack:
        addresses = [] if given_invite() else stack.enter_context(seed_node())
        try:
            for index in range(peers):
                process = subprocess.Popen(
                    [sys.executable, "-u", *["-m"] * module, script, *arguments],
                    env=_environment(index, peers, peers - late_peers, addresses),
                    stdin=subprocess.DEVNULL if index else None,
                    stdout=subprocess.PIPE if index else None,
                    stderr=subprocess.STDOUT if index else None,
                )
                processes.append(process)
                if process.stdout:
                    relay = threading.Thread(target=_relay, args=(process.stdout, index), daemon=True)
                    relay.start()
                    stack.callback(relay.join, 1)
            statuses = [process.wait() for process in processes]
        finally:
            _stop(processes)
    for index, status in enumerate(statuses):
        if status:
            print(f"lightning-swarm: peer {index} ended with status {status}.", file=sys.stderr)
    return next((status if status > 0 else 128 - status for status in statuses if status), 0)


def _environment(index: int, peers: int, starting: int, addresses: Sequence[str]) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // peers))}
    own = {
        STARTING_PEERS_VARIABLE: str(starting),
        PEER_INDEX_VARIABLE: str(index),
    }
    if addresses:
        own[INITIAL_PEERS_VARIABLES[0]] = ",".join(addresses)
    if gpus := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")[:gpus]
        own["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index % gpus :: peers])
    return defaults | dict(os.environ) | own


def _relay(output: IO[bytes], index: int) -> None:
    with io.TextIOWrapper(output, errors="replace", newline="") as text:
        while line := text.readline(_MAX_LINE):
            if not line.endswith("\r") and line.strip():  # A progress bar is shown in its final state only.
                print(f"[peer {index}] {line.rstrip()}", flush=True)


def _stop(processes: list["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(_GOODBYE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
