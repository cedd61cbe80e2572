"""Many members in one process, as threads that sum vectors with no model or Trainer."""

import logging
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import network
from lightning_swarm.errors import log
from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import WORK, Pace, Report
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.protocol.spec import Spec
from lightning_swarm.runtime.client import RoundStatus, SwarmClient
from lightning_swarm.transport.addresses import LOOPBACK
from lightning_swarm.transport.auth.access import Access
from lightning_swarm.transport.auth.identity import Identity
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.seed import seed_node

VALUES = 1 << 18
_STEPS = 3
# They share one interpreter, so a member can be silent for long.
_PATIENCE = 120.0


def _take_step(swarm: SwarmClient, step: int) -> None:
    vector = torch.randn(VALUES)
    contribution = Contribution(Report(size=VALUES, samples=1, norm=vector.norm().item()), vector)
    with swarm.serving(lambda _: []):
        while not isinstance(outcome := swarm.run_round((step, WORK), 1, Pace(1, 1.0), contribution), Entry):
            if outcome is not RoundStatus.OUTDATED:
                raise RuntimeError(f"step {step} ended in {outcome}")
            swarm.download([])
    if len(outcome.plan.sources) < len(swarm.members):
        raise RuntimeError(f"step {step} merged only {len(outcome.plan.sources)} vectors")


def bytes_a_step(count: int, host: network.Host) -> tuple[float, float]:
    """The mean over the members as the interface counts it, and the busiest member's own count of its frames."""
    host.enter()
    log.setLevel(logging.ERROR)
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    times = dict.fromkeys(["heartbeat_timeout", "matchmaking_time", "next_chunk_timeout"], _PATIENCE)
    config = ProtocolConfig(target_batch_size=count, min_peers=count, shutdown_timeout=0.5, wait_timeout=600, **times)
    with seed_node() as addresses, ThreadPoolExecutor(count) as pool:
        access, starting = Access(host_maddrs=[LOOPBACK], initial_peers=addresses), threading.Semaphore(4)
        swarms = [SwarmClient(Endpoint(access, Identity()), config, lambda: None) for _ in range(count)]

        def connect(swarm: SwarmClient) -> None:
            with starting:
                swarm.connect("growth", Spec({}), 0, 0)
            _take_step(swarm, 0)

        def counts() -> list[int]:
            return [host.bytes_on_loopback, *(swarm.status.bytes_sent for swarm in swarms)]

        try:
            list(pool.map(connect, swarms))
            before = counts()
            for step in range(1, _STEPS + 1):
                list(pool.map(_take_step, swarms, [step] * count))
            total, *each = ((end - start) / _STEPS for start, end in zip(before, counts(), strict=True))
            return total / count, max(each)
        finally:
            list(pool.map(SwarmClient.close, swarms))
