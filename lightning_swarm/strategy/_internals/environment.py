"""Which processes make up this peer."""

from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment

from lightning_swarm.errors import log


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
    """Return the environment whose ranks are this peer's, given the one that Lightning has detected."""
    plain = type(detected) is LightningEnvironment
    if processes * nodes > 1:
        return _OneMachine() if plain and nodes == 1 else detected
    if not plain and detected.world_size() > 1:
        log.warning(
            f"Swarm: the job has {detected.world_size()} processes, and the Trainer one device, so each process is a "
            "peer of its own, and needs initial_peers. To make them one peer, set devices and num_nodes to match."
        )
    return _OneProcess() if plain or detected.world_size() > 1 else detected
