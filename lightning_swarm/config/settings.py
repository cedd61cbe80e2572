"""Checking the arguments of `SwarmStrategy` and `CollaborativeOptimizer`, and putting them into one form."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from lightning_swarm.config import checks, hivemind_arguments
from lightning_swarm.config.algorithms import AlgorithmConfig
from lightning_swarm.config.changes import Change, check_changes
from lightning_swarm.config.options import MemoryOptions, NetworkOptions, OptimizerOptions
from lightning_swarm.protocol.config import STARTING_PEERS_VARIABLE, ProtocolConfig
from lightning_swarm.transport.auth.access import Access, choose_access
from lightning_swarm.transport.auth.invite import given_invite

DEFAULT_RUN_ID = "lightning_run"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The checked arguments of a peer."""

    target_batch_size: int
    run_id: str
    access: Access
    min_peers: int
    starting_peers: int
    samples_per_epoch: int | None
    batch_size: int | None
    algorithm: AlgorithmConfig
    grad_codec: str
    state_codec: str
    optimizer: OptimizerOptions
    network: NetworkOptions
    memory: MemoryOptions
    changes: list[Change]
    scheduler_fn: Callable[..., Any] | None
    verbose: bool

    @property
    def facts(self) -> dict[str, str]:
        """What all peers of a run must agree on."""
        return {
            "target_batch_size": str(self.target_batch_size),
            "the algorithm": str(self.algorithm),
            "grad_compression": self.grad_codec,
            "state_averaging_compression": self.state_codec,
        }

    @property
    def protocol(self) -> ProtocolConfig:
        """The part that the protocol runs under."""
        given = vars(self) | vars(self.optimizer) | vars(self.network)
        given |= {"overlap_from": self.algorithm.first_overlapped_step, "span": self.algorithm.steps_per_round}
        names = [each.name for each in fields(ProtocolConfig)]
        return ProtocolConfig(**{name: given[name] for name in names if given.get(name) is not None})


def check_settings(owner: str, **arguments: Any) -> Settings:
    """Check the arguments that the class named `owner` was given, under our names or under hivemind's."""
    defaults = {name: each.default for name, each in inspect.signature(_check).parameters.items()}
    return _check(**hivemind_arguments.translate(owner, arguments, defaults))


def _check(
    *,
    target_batch_size: Any,
    optimizer_kwargs: OptimizerOptions,
    run_id: Any = DEFAULT_RUN_ID,
    initial_peers: Any = None,
    host_maddrs: Any = None,
    client_mode: Any = None,
    min_peers: Any = 1,
    samples_per_epoch: Any = None,
    batch_size: Any = None,
    algorithm: Any = None,
    grad_compression: Any = None,
    state_averaging_compression: Any = None,
    network: Any = None,
    memory: Any = None,
    changes: Any = None,
    scheduler_fn: Any = None,
    verbose: Any = False,
) -> Settings:
    grad_codec = hivemind_arguments.codec_name("grad_compression", grad_compression)
    network, invite = checks.options("network", network, NetworkOptions), given_invite()
    if not isinstance(run_id, str):
        raise checks.bad_value("run_id", "text", run_id)
    if scheduler_fn is not None and not callable(scheduler_fn):
        raise checks.bad_value("scheduler_fn", "a function that makes a scheduler from the optimizer", scheduler_fn)
    starting_peers = os.environ.get(STARTING_PEERS_VARIABLE, "1").strip()
    return Settings(
        target_batch_size=checks.count("target_batch_size", target_batch_size),
        run_id=invite.run_id if invite and invite.run_id is not None else run_id,
        access=choose_access(
            host_maddrs,
            initial_peers,
            client_mode=None if client_mode is None else checks.flag("client_mode", client_mode),
            announce_maddrs=network.announce_maddrs or [],
            open=network.open,
            secret_file=network.secret_file,
            identity_file=network.identity_file,
        ),
        min_peers=checks.count("min_peers", min_peers),
        starting_peers=checks.count(
            STARTING_PEERS_VARIABLE, int(starting_peers) if starting_peers.isdecimal() else starting_peers
        ),
        samples_per_epoch=checks.optional_count("samples_per_epoch", samples_per_epoch),
        batch_size=checks.optional_count("batch_size", batch_size),
        algorithm=hivemind_arguments.choose_algorithm(algorithm, optimizer_kwargs, grad_codec),
        grad_codec=grad_codec,
        state_codec=hivemind_arguments.codec_name("state_averaging_compression", state_averaging_compression),
        optimizer=optimizer_kwargs,
        network=network,
        memory=checks.options("memory", memory, MemoryOptions),
        changes=check_changes(changes),
        scheduler_fn=scheduler_fn,
        verbose=checks.flag("verbose", verbose),
    )
