"""torchft's fault-tolerant DDP or its DiLoCo, with one replica group for each peer."""

import contextlib
import logging
import os
from datetime import timedelta

from torch.distributed import TCPStore
from torch.optim import SGD
from torchft import DistributedDataParallel, Manager, Optimizer, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

from benchmarks.workload import Job

if __name__ == "__main__":
    logging.disable(logging.INFO)
    job = Job.from_arguments()
    host, scenario = job.hosts[job.rank], job.scenario
    net, batches = job.model(), job.batches()
    inner, scheduler = job.optimizer(net)
    is_diloco, count = job.contender == "torchft-diloco", scenario.batches_each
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
        use_async_quorum=not is_diloco,
    )
    with contextlib.ExitStack() as stack:
        if is_diloco:
            options = job.options
            momentum = options.pop("outer_momentum")
            outer = SGD(net.parameters(), options.pop("outer_lr"), momentum, nesterov=momentum > 0)
            stack.enter_context(
                DiLoCo(
                    manager, [net], inner, outer, pin_memory=False, use_bucketization=True, bucket_cap_mb=100, **options
                )
            )
            model, optimizer, no_sync = net, inner, contextlib.nullcontext
        else:
            model, optimizer = DistributedDataParallel(manager, net), Optimizer(manager, inner)
            no_sync = model.no_sync
        job.meet("ready")
        job.reach(step := 0, net)
        for attempt in range(2 * job.total_steps):
            optimizer.zero_grad()
            for left in reversed(range(count)):
                with no_sync() if left else contextlib.nullcontext():
                    (job.loss(model, next(batches)) / count).backward()
            optimizer.step()
            scheduler.step()
            job.reach(step := attempt + 1 if is_diloco else manager.current_step(), net)
            if step >= job.total_steps:
                break
    job.report()
    job.meet("done")
    os._exit(0)  # Its servers do not stop in any order that leaves the other peer in peace.
