"""torchft's fault-tolerant DDP, with one replica group for each peer."""

import contextlib
import logging
import os
import time
from datetime import timedelta

from torch.distributed import TCPStore
from torchft import DistributedDataParallel, Manager, Optimizer, ProcessGroupGloo
from torchft.coordination import LighthouseServer

from benchmarks.workload import Job

if __name__ == "__main__":
    logging.disable(logging.INFO)
    job = Job.from_arguments()
    host, scenario = job.hosts[job.rank], job.scenario
    net, batches = job.model(), job.batches()
    inner = job.optimizer(net.parameters())
    if job.rank == 0:
        lighthouse = LighthouseServer(f"{host}:29510", scenario.peers, join_timeout_ms=100, quorum_tick_ms=10)
    job.meet("lighthouse")
    store = TCPStore(host, 29511, is_master=True, wait_for_workers=False)
    manager = Manager(
        pg=ProcessGroupGloo(timeout=timedelta(seconds=60)),
        state_dict=lambda: {"model": net.state_dict(), "optimizer": inner.state_dict()},
        load_state_dict=lambda state: (net.load_state_dict(state["model"]), inner.load_state_dict(state["optimizer"])),
        min_replica_size=scenario.peers,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{job.hosts[0]}:29510",
        replica_id=str(job.rank),
        hostname=host,
        init_sync=False,
    )
    model, optimizer = DistributedDataParallel(manager, net), Optimizer(manager, inner)
    times: dict[int, float] = {}
    for _ in range(2 * job.total_steps):
        optimizer.zero_grad()
        for left in reversed(range(scenario.batches_each)):
            with model.no_sync() if left else contextlib.nullcontext():
                (job.loss(model, next(batches)) / scenario.batches_each).backward()
        optimizer.step()
        times.setdefault(manager.current_step(), time.perf_counter())
        if manager.current_step() >= job.total_steps:
            break
    job.report(times)
    job.meet("done")
    os._exit(0)  # Its servers do not stop in any order that leaves the other peer in peace.
