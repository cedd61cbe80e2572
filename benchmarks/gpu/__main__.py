"""Prints a lone peer against plain Lightning, two peers on one card, codec speeds, and memory against its estimate."""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from benchmarks.gpu.workload import Job, Result, prepare_process, run
from lightning_swarm import DiLoCo
from lightning_swarm.exchange.compressors import COMPRESSIONS, Compression
from lightning_swarm.exchange.staging import to_host
from lightning_swarm.transport.seed import seed_node

RUNS = 3
PARAMETERS = 124_439_808
ALGORITHMS: dict[str, dict[str, Any]] = {
    "exact": {},
    "exact, 4bit": {"grad_compression": "4bit"},
    "delayed, 4bit": {"grad_compression": "4bit", "delay_grad_averaging": True},
    "DiLoCo(5)": {"algorithm": DiLoCo(5)},
}
MEMORY_SETTINGS: dict[str, dict[str, Any]] = ALGORITHMS | {
    "reuse_grad_buffers": {"reuse_grad_buffers": True},
    "offload_optimizer": {"offload_optimizer": True},
    "optimizer_state: 8bit": {"memory": {"optimizer_state": "8bit"}},
}


def lone_peer() -> None:
    header("A step", "Plain Lightning, tokens a second", "Lone peer", "Ratio")
    for job in Job(steps=10), Job(batches=1, steps=33), Job(batch_size=2, tokens=256, steps=13):
        pairs = [[run(each).tokens_per_second for each in (replace(job, swarm=None), job)] for _ in range(RUNS)]
        plain, swarm = map(median, zip(*pairs, strict=True))
        row(
            f"{job.batches} x {job.batch_size} x {job.tokens:,}",
            f"{plain:,.0f}",
            f"{swarm:,.0f}",
            f"{swarm / plain:.3f}",
        )


def two_peers() -> None:
    header("Two peers on one card", "Tokens a second", "Share of the first", "Same weights")
    with seed_node() as addresses, workers(2) as pool:
        for name, options in ALGORITHMS.items():
            first, second = run_pair(pool, addresses, name, Job(swarm=options, batches=16, steps=10))()
            row(name, f"{first.tokens_per_second:,.0f}", f"{first.share:.0%}", first.checksum == second.checksum)


def memory() -> None:
    """With so few tokens in a batch that activations do not count. All pairs run at once, as nothing is timed."""
    header("Two peers", "Estimate", "Higher peak", "Ratio")
    with seed_node() as addresses, workers(2 * len(MEMORY_SETTINGS)) as pool:
        jobs = {name: Job(swarm=each, batch_size=1, tokens=16, steps=6) for name, each in MEMORY_SETTINGS.items()}
        for name, finish in [(name, run_pair(pool, addresses, name, job)) for name, job in jobs.items()]:
            worst = max(finish(), key=lambda result: result.peak_bytes)
            peak, estimate = worst.peak_bytes, worst.estimated_bytes
            row(name, f"{estimate / 1e6:,.0f} MB", f"{peak / 1e6:,.0f} MB", f"{peak / estimate:.2f}")


def codecs() -> None:
    header("124M values", "Encode", "Error feedback", "Copy to the host", "Copy back and decode")
    vector = torch.randn(PARAMETERS, device="cuda")
    host = torch.from_numpy(to_host(vector, copy=True))
    row("fp32", "", "", timed(lambda: to_host(vector, copy=True)), timed(lambda: vector.copy_(host)))
    for name, compression in COMPRESSIONS.items():
        row(name, *time_compression(compression, vector))


def time_compression(compression: Compression, vector: torch.Tensor) -> list[str]:
    compressor, result = compression.new_compressor([vector.shape], vector), torch.empty_like(vector)
    rows = compressor.encode(vector)[0]
    host = rows.cpu()
    return [
        timed(lambda: compressor.encode(vector)),
        timed(lambda: compressor.commit(vector, rows)),
        timed(lambda: to_host(rows, copy=False)),
        timed(lambda: compression.codec.decode_into(result, host)),
    ]


def timed(action: Callable[[], object]) -> str:
    times = []
    for _ in range(1 + RUNS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        action()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return f"{1000 * median(times[1:]):.0f} ms"


def workers(count: int) -> Executor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.gpu.workload"])
    return ProcessPoolExecutor(count, context, initializer=prepare_process, initargs=[max(1, os.cpu_count() // count)])


def run_pair(pool: Executor, addresses: list[str], name: str, job: Job) -> Callable[[], list[Result]]:
    """Start two peers, and return a function that waits for their results."""
    job = replace(job, swarm=job.swarm | {"initial_peers": addresses, "run_id": name, "min_peers": 2})
    futures = [pool.submit(run, job) for _ in range(2)]
    return lambda: [future.result() for future in futures]


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (lone_peer, codecs, two_peers, memory)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    prepare_process(torch.get_num_threads())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in chosen:
        parts[name]()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
