"""Which processes make up this peer, and bringing them together."""

import os
import sys
from collections.abc import Callable

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment

from lightning_swarm.config.options import NetworkOptions
from lightning_swarm.errors import log
from lightning_swarm.runtime.watchdog import Watchdog
from lightning_swarm.training.replica.distributed import DistributedReplica

_RANK_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _OneMachine(LightningEnvironment):
    """Ignores the variables of a cluster that this peer is no part of, with which it would wait for ever."""

    @property
    def main_address(self) -> str:
        return "127.0.0.1"

    def node_rank(self) -> int:
        return 0


class _OneProcess(_OneMachine):
    def local_rank(self) -> int:
        return 0

    def teardown(self) -> None:
        pass


def choose_environment(detected: ClusterEnvironment, processes: int, nodes: int) -> ClusterEnvironment:
    plain = type(detected) is LightningEnvironment
    if processes * nodes > 1:
        return _OneMachine() if plain and nodes == 1 else detected
    if not plain and detected.world_size() > 1:
        log.warning(
            f"Swarm: the job has {detected.world_size()} processes, and the Trainer one device, so each process is a "
            "peer of its own, and needs initial_peers. To make them one peer, set devices and num_nodes to match."
        )
    return _OneProcess() if plain or detected.world_size() > 1 else detected


def form_replica(
    start_process_group: Callable[[], None],
    watchdog: Watchdog,
    options: NetworkOptions,
    device: torch.device,
    nodes: int,
) -> DistributedReplica:
    variables = ", ".join(f"{name}={os.environ[name]}" for name in _RANK_VARIABLES if name in os.environ)
    advice = (
        "Check that every rank was started and reaches Trainer.fit, and that devices and num_nodes match the job. "
        f"If LOCAL_RANK is set, Lightning starts no ranks itself. This process has {variables or 'no rank variables'}."
    )
    # gloo would otherwise listen on whatever the host name resolves to, which may be nothing, or the internet.
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if nodes == 1 and sys.platform == "linux" else {}
    added = loopback.keys() - os.environ.keys()
    os.environ.update({name: loopback[name] for name in added})
    try:
        with watchdog.waiting(
            "this peer's ranks to form a process group", advice, options.rank_timeout, "rank_timeout"
        ):
            start_process_group()
        return DistributedReplica(watchdog, device, options.wait_timeout, options.rank_timeout)
    finally:
        for name in added:
            del os.environ[name]
