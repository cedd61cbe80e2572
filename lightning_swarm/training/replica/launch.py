"""Bringing the ranks of a peer together."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

import torch

from lightning_swarm.config.options import NetworkOptions
from lightning_swarm.runtime.watchdog import Watchdog
from lightning_swarm.training.replica.distributed import DistributedReplica

_RANK_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def form_replica(
    start_process_group: Callable[[], None],
    watchdog: Watchdog,
    options: NetworkOptions,
    device: torch.device,
    *,
    one_machine: bool,
) -> DistributedReplica:
    """Start the process group under a deadline, and return the replica that spans it."""
    variables = ", ".join(f"{name}={os.environ[name]}" for name in _RANK_VARIABLES if name in os.environ)
    advice = (
        "Check that every rank was started and reaches Trainer.fit, and that devices and num_nodes match the job. "
        f"If LOCAL_RANK is set, Lightning starts no ranks itself. This process has {variables or 'no rank variables'}."
    )
    what = "this peer's ranks to form a process group"
    with gloo_on_loopback() if one_machine else contextlib.nullcontext():
        with watchdog.waiting(what, advice, options.rank_timeout, "rank_timeout"):
            start_process_group()
        return DistributedReplica(watchdog, device, options.wait_timeout, options.rank_timeout)


@contextlib.contextmanager
def gloo_on_loopback() -> Iterator[None]:
    """Keep new gloo groups from listening on what the host name resolves to, which may be nothing, or the internet."""
    name = "GLOO_SOCKET_IFNAME"
    if name in os.environ or sys.platform != "linux":
        yield
        return
    os.environ[name] = "lo"
    try:
        yield
    finally:
        del os.environ[name]
