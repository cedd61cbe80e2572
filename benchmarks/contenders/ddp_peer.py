"""PyTorch's DDP in a bare loop, plain or with its fp16 or PowerSGD hook."""

import contextlib

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workload import Job

if __name__ == "__main__":
    job = Job.from_arguments()
    net, batches, count = job.model(), job.batches(), job.scenario.batches_each
    dist.init_process_group("gloo", f"tcp://{job.hosts[0]}:29500", rank=job.rank, world_size=len(job.hosts))
    # One bucket, as each costs round trips.
    model = DistributedDataParallel(net, bucket_cap_mb=100, gradient_as_bucket_view=True, broadcast_buffers=False)
    if job.contender == "ddp-fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if job.contender == "ddp-powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer, scheduler = job.optimizer(net)
    for step in range(job.total_steps):
        optimizer.zero_grad()
        for left in reversed(range(count)):
            with model.no_sync() if left else contextlib.nullcontext():
                (job.loss(model, next(batches)) / count).backward()
        optimizer.step()
        scheduler.step()
        job.reach(step + 1, net)
    job.report()
    dist.destroy_process_group()
