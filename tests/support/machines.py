"""Peers with several devices."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import pytest

from tests.support.harness import wait_until
from tests.support.paths import ROOT, SUPPORT

one_device = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(1))])

two_devices = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(2))])


class Machine:
    """A peer of two ranks, started the way users start one."""

    def __init__(self, function, launcher="lightning", **variables):
        self.job = Path(f"job{time.monotonic_ns()}.pickle").absolute()
        self.job.write_bytes(cloudpickle.dumps(function))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        script, each = [str(SUPPORT / "rank_script.py"), str(self.job)], [{}]
        if launcher == "torchrun":
            script = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}", *script]
        if launcher == "slurm":
            job = {"SLURM_NTASKS": "2", "SLURM_NODEID": "0", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train"}
            job |= {"SLURM_NODELIST": "127.0.0.1", "SLURM_NTASKS_PER_NODE": "2", "MASTER_PORT": port}
            each = [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        self.log = self.job.with_suffix(".log")
        environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | variables
        with self.log.open("w") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            self.processes = [
                subprocess.Popen([sys.executable, *script], env=environment | own, **options) for own in each
            ]

    def outcome(self, rank):
        for process in self.processes:
            process.wait(90)
        stored = self.job.with_suffix(f".{rank}")
        wait_until(lambda: stored.exists() and stored.stat().st_size, 20)
        return cloudpickle.loads(stored.read_bytes())

    def results(self):
        outcomes = [self.outcome(rank) for rank in range(2)]
        assert not any(isinstance(outcome, BaseException) for outcome in outcomes), self.log.read_text()
        return outcomes

    def stop(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def machine():
    with contextlib.ExitStack() as stack:

        def start(function, *args, **kwargs):
            stack.callback((started := Machine(function, *args, **kwargs)).stop)
            return started

        yield start


def own_seed():
    return int(os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK", 0))
