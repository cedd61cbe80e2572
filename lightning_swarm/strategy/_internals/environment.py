"""Which processes make up this peer."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_swarm.errors import log
from lightning_swarm.strategy._internals.packages import instantiate, package_of

if TYPE_CHECKING:
    from lightning.pytorch.plugins.environments import ClusterEnvironment
    from lightning.pytorch.strategies import DDPStrategy


class _OneMachine:
    """A mixin for `LightningEnvironment` that ignores stray cluster variables, with which it would wait for ever."""

    @property
    def main_address(self) -> str:
        return "127.0.0.1"

    def node_rank(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return instantiate, type(self).__bases__, vars(self)


class _OneProcess(_OneMachine):
    def local_rank(self) -> int:
        return 0

    def teardown(self) -> None:
        pass


def choose_environment(strategy: DDPStrategy) -> ClusterEnvironment:
    """Return the environment whose ranks are this peer's, given the one that Lightning has detected."""
    detected, nodes = strategy.cluster_environment, strategy.num_nodes
    assert detected is not None
    default = import_module(f"{package_of(strategy).__name__}.plugins.environments").LightningEnvironment
    plain = type(detected) is default
    if strategy.num_processes * nodes > 1:
        return instantiate(_OneMachine, default) if plain and nodes == 1 else detected
    if not plain and detected.world_size() > 1:
        log.warning(
            f"Swarm: the job has {detected.world_size()} processes, and the Trainer one device, so each process is a "
            "peer of its own, and needs initial_peers. To make them one peer, set devices and num_nodes to match."
        )
    return instantiate(_OneProcess, default) if plain or detected.world_size() > 1 else detected
