"""Peers on hosts of their own, the faults that can hit them, and what their journals say."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from benchmarks import network
from benchmarks.faults import swarm_peer
from benchmarks.faults.job import PEERS, Job

TORCHFT_PYTHON = Path(__file__).parents[2] / ".venv-torchft/bin/python"
OUTAGES = ("freeze", "partition", "one-way partition")
forkserver = multiprocessing.get_context("forkserver")
forkserver.set_forkserver_preload([__name__, "torch._dynamo"])
_MAX_WAIT_SECONDS = 300
_interrupted = threading.Event()


class StuckError(Exception):
    """A peer has ended unasked, or what was waited for has not happened."""


def _live(job: Job, host: network.Host, log: Path) -> None:
    signal.alarm(job.lifetime)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if job.contender == "swarm":
        host.enter()
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        swarm_peer.train(job)
    else:
        python = TORCHFT_PYTHON if job.contender == "torchft" else sys.executable
        command = host.command([str(python), "-m", f"benchmarks.faults.{job.contender}_peer", json.dumps(asdict(job))])
        os.execvpe(command[0], command, os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"})


class Peer:
    """One training process on a host of its own, and the journal that it writes."""

    def __init__(self, job: Job, host: network.Host) -> None:
        self.job, self.host = job, host
        self.log = Path(job.journal).with_suffix(".log")
        self._notes: dict[str, list[Any]] = defaultdict(list)
        self._read = 0
        Path(job.journal).touch()
        started = forkserver.Process(target=_live, args=(job, host, self.log))
        started.start()
        self.pid = started.pid
        self._process = psutil.Process(self.pid)

    def __str__(self) -> str:
        return f"peer {self.job.number}"

    def notes(self, kind: str) -> list[Any]:
        with open(self.job.journal, "rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    self._read += len(line)
                    note = SimpleNamespace(**json.loads(line))
                    self._notes[note.kind].append(note)
        return self._notes[kind]

    def steps(self, since: float = 0.0) -> list[Any]:
        return [step for step in self.notes("step") if step.time >= since]

    @property
    def processes(self) -> list[psutil.Process]:
        """Its own and its daemon's. Empty once it has ended."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def signal_all(self, number: int) -> None:
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    @contextlib.contextmanager
    def outage(self, kind: str) -> Iterator[None]:
        if kind == "freeze":
            self.signal_all(signal.SIGSTOP)
            yield
            self.signal_all(signal.SIGCONT)
        else:
            self.host.cut(outward=kind == "partition")
            yield
            self.host.heal()


class Crew:
    """Starts, stops and waits for the peers of one swarm."""

    def __init__(self, job: Job, hosts: list[network.Host], folder: Path) -> None:
        self.everyone: list[Peer] = []
        self.peers: list[Peer] = []
        """Those that should be running, oldest first. The oldest that can be reached coordinates."""
        self._job, self._hosts, self._folder = job, hosts, folder

    @property
    def free_host(self) -> network.Host:
        return next(host for host in self._hosts if host not in [peer.host for peer in self.peers])

    def start(self, count: int) -> None:
        for _ in range(count):
            self.join(together=count)
        self.settle()

    def join(self, **changes: Any) -> Peer:
        """Start a peer with the invite of the oldest."""
        invite, host, number = None, self.free_host, len(self.everyone)
        if self.peers:
            invite = self.wait(lambda: self.peers[0].notes("start"), "the first peer to start")[0].invite
        own = {"number": number, "address": host.address, "journal": str(self._folder / f"peer-{number}.jsonl")}
        peer = Peer(replace(self._job, invite=invite, **own, **changes), host)
        self.everyone.append(peer)
        self.peers.append(peer)
        return peer

    def kill(self, peer: Peer) -> None:
        self.peers.remove(peer)
        peer.signal_all(signal.SIGKILL)

    def dismiss(self, peer: Peer) -> None:
        self.peers.remove(peer)
        peer.processes[0].terminate()

    def freeze_for_good(self, peer: Peer) -> None:
        self.peers.remove(peer)
        peer.signal_all(signal.SIGSTOP)

    def kill_leavers(self) -> None:
        for peer in {*self.everyone} - {*self.peers}:
            peer.signal_all(signal.SIGKILL)

    def settle(self, seconds: float = _MAX_WAIT_SECONDS) -> None:
        """Wait until every peer has taken further steps with all the others, and has had samples merged in them."""
        now = time.monotonic()

        def works(peer: Peer) -> bool:
            steps = [step for step in peer.steps(now) if step.peers == len(self.peers)]
            return len(steps) > 1 and steps[-1].samples > steps[0].samples

        self.wait(lambda: all(map(works, self.peers)), f"all {len(self.peers)} peers to contribute", seconds)

    def wait(self, condition: Callable[[], Any], what: str, seconds: float = _MAX_WAIT_SECONDS) -> Any:
        deadline = time.monotonic() + seconds
        while not (outcome := condition()):
            if _interrupted.is_set():
                sys.exit(1)
            for peer in self.peers:
                if not psutil.pid_exists(peer.pid) and not peer.notes("end"):
                    raise StuckError(f"{peer} has ended:\n{peer.log.read_text()[-3000:]}")
            if time.monotonic() > deadline:
                logs = "".join(f"\n{peer}:\n{peer.log.read_text()[-1000:]}" for peer in self.peers)
                raise StuckError(f"waited {seconds:g} s for {what}{logs}")
            time.sleep(0.1)
        return outcome


@contextlib.contextmanager
def crew_for(job: Job, keep_in: Path | None = None) -> Iterator[Crew]:
    """Set up hosts for a swarm, and kill its peers afterwards. Journals and logs go to `keep_in` if it is given."""
    with network.hosts(PEERS) as hosts, tempfile.TemporaryDirectory() as folder:
        crew = Crew(job, hosts, keep_in or Path(folder))
        try:
            yield crew
        finally:
            crew.peers.clear()
            crew.kill_leavers()


def prepare_command(fail: Callable[[str], object]) -> None:
    """Call `fail` if network namespaces are unavailable, and make signals clean up before they end the command."""
    if not network.is_available():
        fail("this needs root, for network namespaces, and Debian's iproute2 and nftables")

    def interrupt(*_: object) -> None:
        """Unwind every thread, so that processes and namespaces are cleaned up."""
        _interrupted.set()
        sys.exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
