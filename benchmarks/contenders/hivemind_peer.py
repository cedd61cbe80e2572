"""`hivemind.Optimizer`, tuned for a known number of peers: averaging gradients, or weights in the background."""

import time

import hivemind
from hivemind.compression import Float16Compression, NoCompression

from benchmarks.workload import Job

MAX_SECONDS = 400

if __name__ == "__main__":
    job = Job.from_arguments()
    model, batches, scenario, options = job.model(), job.batches(), job.scenario, job.options
    initial_peers = job.wait_for("address") if job.rank else None
    dht = hivemind.DHT(initial_peers, host_maddrs=[job.host_maddr], nat_port_map=False, start=True)
    if job.rank == 0:
        job.publish("address", [str(address) for address in dht.get_visible_maddrs()])
    inner, scheduler = job.optimizer(model)
    compression = Float16Compression() if options.get("fp16") else NoCompression()
    # With local updates, one of its epochs is the span between two averagings.
    span, matchmaking_time = options.get("sync_every", 1), options.get("matchmaking_time", 0.1)
    patience = max(0.05, 4 * scenario.round_trip)
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id="benchmark",
        optimizer=inner,
        target_batch_size=span * scenario.target,
        batch_size_per_step=scenario.batch_size,
        use_local_updates=span > 1,
        grad_compression=compression,
        state_averaging_compression=compression,
        matchmaking_time=matchmaking_time,
        averaging_timeout=30,
        average_state_every=1 if span > 1 else 10**6,
        averager_opts={"target_group_size": scenario.peers, "request_timeout": max(patience, matchmaking_time / 2)},
        tracker_opts={
            "min_refresh_period": 0.4 * patience,
            "default_refresh_period": patience,
            "max_refresh_period": 2 * patience,
        },
    )
    job.meet("ready")
    job.reach(step := 0, model)
    deadline = time.monotonic() + MAX_SECONDS
    while step < job.total_steps and time.monotonic() < deadline:
        if any(job.folder.glob("ended-*")) and not (scenario.task and job.rank == 0):
            break  # Another has finished, and steps taken alone would not count.
        optimizer.zero_grad()
        job.loss(model, next(batches)).backward()
        optimizer.step()
        within = min(span - 1, optimizer.tracker.global_progress.samples_accumulated // scenario.target)
        step = max(step, optimizer.local_epoch * span + within)
        while scheduler.last_epoch < step:
            scheduler.step()
        job.reach(step, model)
    job.report()
    optimizer.shutdown()
    dht.shutdown()
