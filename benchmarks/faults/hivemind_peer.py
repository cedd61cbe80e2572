"""`hivemind.Optimizer`, tuned for four peers on a fast network, and to give up on one as soon as the swarm does."""

import hivemind

from benchmarks.faults.job import BATCH_SIZE, PATIENCE, PEERS, Job, asked_to_leave

if __name__ == "__main__":
    job = Job.from_arguments()
    model, batches = job.model(), job.batches()
    dht = hivemind.DHT(
        job.invite and [job.invite],
        host_maddrs=[f"/ip4/{job.address}/tcp/0"],
        nat_port_map=False,
        wait_timeout=1,
        start=True,
    )
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id="benchmark",
        optimizer=job.optimizer(model),
        target_batch_size=job.target,
        batch_size_per_step=BATCH_SIZE,
        matchmaking_time=0.1,
        averaging_timeout=PATIENCE,
        average_state_every=10**6,
        averager_opts={"target_group_size": PEERS, "request_timeout": 0.05},
        tracker_opts={
            "min_refresh_period": 0.02,
            "default_refresh_period": 0.05,
            "max_refresh_period": 0.1,
            "metadata_expiration": PATIENCE,
        },
    )
    job.note("start", invite=str(dht.get_visible_maddrs()[0]))
    leaving, samples, step = asked_to_leave(), 0, 0
    while not leaving.is_set():
        optimizer.zero_grad()
        job.loss(model, next(batches)).backward()
        optimizer.step()
        samples += BATCH_SIZE
        if step != (step := optimizer.local_epoch):
            job.note("step", step=step, peers=optimizer.tracker.global_progress.num_peers, samples=samples)
    optimizer.shutdown()
    dht.shutdown()
