"""`hivemind.Optimizer`, tuned for a known number of peers on a fast network."""

import time

import hivemind

from benchmarks.scenarios import BATCH_SIZE
from benchmarks.workload import Job

MAX_SECONDS = 90

if __name__ == "__main__":
    job = Job.from_arguments()
    model, batches = job.model(), job.batches()
    initial_peers = job.wait_for("address") if job.rank else None
    dht = hivemind.DHT(initial_peers, host_maddrs=[job.host_maddr], nat_port_map=False, start=True)
    if job.rank == 0:
        job.publish("address", [str(address) for address in dht.get_visible_maddrs()])
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id="benchmark",
        optimizer=job.optimizer(model.parameters()),
        target_batch_size=job.scenario.target,
        batch_size_per_step=BATCH_SIZE,
        # Below this, rounds of the large model find no group, and it steps on local gradients.
        matchmaking_time=0.1 if len(job.scenario.widths) < 5 else 1.0,
        averaging_timeout=30,
        average_state_every=10**6,
        averager_opts={"target_group_size": job.scenario.peers, "request_timeout": 0.05},
        tracker_opts={"min_refresh_period": 0.02, "default_refresh_period": 0.05, "max_refresh_period": 0.1},
    )
    job.meet("ready")
    times: dict[int, float] = {}
    deadline = time.monotonic() + MAX_SECONDS
    while optimizer.local_epoch < job.total_steps and time.monotonic() < deadline:
        if any(job.folder.glob("result-*")):
            break  # The other has finished, and steps taken alone would not count.
        optimizer.zero_grad()
        job.loss(model, next(batches)).backward()
        optimizer.step()
        times.setdefault(optimizer.local_epoch, time.perf_counter())
    job.report(times)
    optimizer.shutdown()
    dht.shutdown()
