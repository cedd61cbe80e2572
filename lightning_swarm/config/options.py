"""The groups of options."""

import itertools
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torch.nn import Module

from lightning_swarm.config import checks
from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.transport.addresses import read_announced

OPTIMIZER_STATES = {"8bit": "{}8bit", "paged": "Paged{}", "paged_8bit": "Paged{}8bit"}
"""The values of `optimizer_state`, with the pattern of the name of their bitsandbytes class."""
_NESTED_TIMEOUTS = [
    ("matchmaking_time", "averaging_timeout"),
    *itertools.combinations(["next_chunk_timeout", "allreduce_timeout", "averaging_timeout"], 2),
]


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """How rounds run. The names are those of `hivemind.Optimizer`, and times are in seconds.

    Args:
        average_state_every: Every this many steps, peers average their buffers and remove any drift between their
            parameters. They also do so before validation, and at the end of an epoch or the run.
        matchmaking_time: The longest that a round waits for a live member that is late.
        averaging_timeout: Raise an error if a step's exchange, retries included, takes longer.
        allreduce_timeout: Abandon and retry one attempt at an exchange that takes longer.
        next_chunk_timeout: Abandon and retry an exchange or a download that has moved no bytes for this long.
            Unset, it is 30.
        load_state_timeout: Raise an error if downloading the swarm's state takes longer.
        shutdown_timeout: The longest that a leaving peer stays to finish what others need from it.
        offload_optimizer: Keep the optimizer's state in host memory, and compute updates there.
        reuse_grad_buffers: Sum fp32 gradients in `.grad`, which saves a copy of the trained parameters. A batch that
            is not finite then costs all of this peer's batches in that step.
        delay_grad_averaging: Run the next step's batches while a gradient travels, and apply it one step late.
        delay_optimizer_step: The same switch.
        delay_state_averaging: Always in effect: parameters that are averaged travel in the background.
        use_local_updates: Step on this peer's own gradients, and average the weights after each step.
    """

    average_state_every: int = 10
    matchmaking_time: float = ProtocolConfig.matchmaking_time
    averaging_timeout: float | None = None
    allreduce_timeout: float | None = None
    next_chunk_timeout: float | None = None
    load_state_timeout: float | None = None
    shutdown_timeout: float = ProtocolConfig.shutdown_timeout
    offload_optimizer: bool = False
    reuse_grad_buffers: bool = False
    delay_grad_averaging: bool = False
    delay_optimizer_step: bool = False
    delay_state_averaging: bool = False
    use_local_updates: bool = False

    def __post_init__(self) -> None:
        for name in [each.name for each in fields(self) if each.default is False]:
            value = getattr(self, name)
            checks.store(self, **{name: value is not None and checks.flag(name, value)})  # To hivemind, None is unset.
        checks.store(self, average_state_every=checks.count("average_state_every", self.average_state_every))
        _check_times(self)
        for inner, outer in _NESTED_TIMEOUTS:
            part, whole = getattr(self, inner), getattr(self, outer)
            if part is not None and whole is not None and part > whole:
                raise ValueError(
                    f"{inner} must not be above {outer}, but they are {part:g} and {whole:g}. "
                    f"Lower {inner}, or leave {outer} unset."
                )


@dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    """Who may join, how this peer is reached, and how long it waits for other machines, in seconds.

    Args:
        secret_file: A file that holds the swarm's secret, in place of the variable SWARM_INVITE or SWARM_SECRET.
        open: Have no secret, so that anyone who can reach a peer can read the model and send updates.
        identity_file: Keeps this peer's address and invite the same across restarts. It is made if it is missing.
        announce_maddrs: Where others reach this peer, if not at its own addresses, as behind a forwarded port.
        connect_timeout: Raise an error if none of `initial_peers` has answered in this time.
        heartbeat_timeout: Go on without a member that has been silent for this long.
        rank_timeout: Raise an error if the processes of a peer with several devices have not met in this time.
        wait_timeout: Raise an error if any other wait, such as for `min_peers`, makes no progress for this long.
    """

    secret_file: str | None = None
    open: bool = False
    identity_file: str | None = None
    announce_maddrs: list[str] | str | None = None
    connect_timeout: float = ProtocolConfig.connect_timeout
    heartbeat_timeout: float = ProtocolConfig.heartbeat_timeout
    rank_timeout: float = 300.0
    wait_timeout: float = ProtocolConfig.wait_timeout

    def __post_init__(self) -> None:
        checks.flag("open", self.open)
        checks.store(
            self, **{name: checks.path(name, getattr(self, name)) for name in ("secret_file", "identity_file")}
        )
        checks.store(self, announce_maddrs=read_announced(self.announce_maddrs) or None)
        _check_times(self)
        if self.heartbeat_timeout < 0.5:
            raise checks.bad_value("heartbeat_timeout", "at least 0.5 seconds", self.heartbeat_timeout)


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """Ways to fit a larger model, besides `offload_optimizer` and `reuse_grad_buffers`.

    Args:
        optimizer_state: Put bitsandbytes' 8-bit or paged optimizer in the place of Adam or AdamW.
        activation_checkpointing: The modules that recompute their activations in the backward pass, as classes,
            class names, or module names in which `*` matches anything.
    """

    optimizer_state: Literal["8bit", "paged", "paged_8bit"] | None = None
    activation_checkpointing: list[str | type[Module]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.optimizer_state not in (None, *OPTIMIZER_STATES):
            raise checks.bad_value(
                "optimizer_state", f"None or one of {', '.join(OPTIMIZER_STATES)}", self.optimizer_state
            )
        if self.optimizer_state:
            load_bitsandbytes()
        given = self.activation_checkpointing
        items = list(given) if isinstance(given, list | tuple | set) else [given]
        if not all(isinstance(item, str) or (isinstance(item, type) and issubclass(item, Module)) for item in items):
            raise checks.bad_value("activation_checkpointing", "a list of module classes or names", given)
        checks.store(self, activation_checkpointing=[item.strip() if isinstance(item, str) else item for item in items])


def load_bitsandbytes() -> Any:
    """Import bitsandbytes, which is optional and slow to import."""
    try:
        import bitsandbytes
    except ImportError:
        raise ValueError(
            "optimizer_state needs bitsandbytes. Install it with: pip install 'bitsandbytes>=0.50'"
        ) from None
    return bitsandbytes


def _check_times(options: Any) -> None:
    for each in fields(options):
        value = getattr(options, each.name)
        if each.name.endswith(("_time", "_timeout")) and not (value is None and each.default is None):
            checks.store(options, **{each.name: checks.seconds(each.name, value)})
