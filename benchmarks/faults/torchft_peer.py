"""torchft's fault-tolerant DDP. The first peer runs the lighthouse, whose loss would end the run."""

import logging
import os
from datetime import timedelta

from torch.distributed import TCPStore
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchft import Manager, Optimizer, ProcessGroupGloo
from torchft.coordination import LighthouseServer

from benchmarks.faults.job import BATCH_SIZE, PATIENCE, PEERS, Job, asked_to_leave

if __name__ == "__main__":
    logging.disable(logging.INFO)
    job = Job.from_arguments()
    net, batches = job.model(), job.batches()
    inner = job.optimizer(net)
    if not job.invite:
        # With less time to join than a step takes, each quorum leaves another healthy peer out.
        lighthouse = LighthouseServer(
            f"{job.address}:29510", 2, join_timeout_ms=int(1000 * PATIENCE), quorum_tick_ms=10, heartbeat_timeout_ms=500
        )
    invite = job.invite or f"http://{job.address}:29510"
    job.note("start", invite=invite)
    store = TCPStore(job.address, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        pg=ProcessGroupGloo(timeout=timedelta(seconds=PATIENCE)),
        state_dict=lambda: {"model": net.state_dict(), "optimizer": inner.state_dict()},
        load_state_dict=lambda state: (net.load_state_dict(state["model"]), inner.load_state_dict(state["optimizer"])),
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=job.address,
        store_port=store.port,
        lighthouse_addr=invite,
        replica_id=str(job.number),
        hostname=job.address,
        timeout=timedelta(seconds=PATIENCE),
        quorum_timeout=timedelta(seconds=job.lifetime),
    )
    optimizer = Optimizer(manager, inner)
    leaving, own_batches, step = asked_to_leave(), job.target // BATCH_SIZE // PEERS, 0
    while not leaving.is_set():
        optimizer.zero_grad()
        for _ in range(own_batches):
            (job.loss(net, next(batches)) / own_batches).backward()
        # Not through its DDP wrapper, whose hook fails an assertion if the step has already met an error.
        gradients = [parameter.grad for parameter in net.parameters()]
        manager.allreduce(flat := parameters_to_vector(gradients)).wait()
        vector_to_parameters(flat, gradients)
        optimizer.step()
        if step != (step := manager.current_step()):
            job.note("step", step=step, peers=manager.num_participants(), samples=step * own_batches * BATCH_SIZE)
    manager.shutdown(wait=False)
    os._exit(0)
