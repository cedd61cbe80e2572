"""The limit: each peer runs batches in a bare PyTorch loop and never communicates."""

import time

from benchmarks.workload import Job

SECONDS = 4

if __name__ == "__main__":
    job = Job.from_arguments()
    model, batches = job.model(), job.batches()
    job.loss(model, next(batches)).backward()
    job.meet("ready")
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SECONDS:
        job.loss(model, next(batches)).backward()
        count += 1
    job.publish(f"result-{job.rank}", {"batch_seconds": elapsed / count})
