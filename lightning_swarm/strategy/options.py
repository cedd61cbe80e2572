"""The groups of options, and the checked settings that a run reads."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torch.nn import Module

from lightning_swarm.errors import printable
from lightning_swarm.optimizer import eight_bit
from lightning_swarm.strategy import checks
from lightning_swarm.strategy.changes import Change
from lightning_swarm.swarm.codecs import CODECS
from lightning_swarm.swarm.rules import Rules
from lightning_swarm.transport import addresses
from lightning_swarm.transport.engine import Float16Compression, NoCompression, ScaledFloat16Compression

INITIAL_PEERS_VARIABLES = ("PL_INITIAL_PEERS", "INITIAL_PEERS")
STARTING_PEERS_VARIABLE = "SWARM_STARTING_PEERS"
_HIVEMIND_CODECS = {NoCompression: "none", Float16Compression: "fp16", ScaledFloat16Compression: "fp16"}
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
    """

    average_state_every: int = 10
    matchmaking_time: float = Rules.matchmaking_time
    averaging_timeout: float | None = None
    allreduce_timeout: float | None = None
    next_chunk_timeout: float | None = None
    load_state_timeout: float | None = None
    shutdown_timeout: float = Rules.shutdown_timeout
    offload_optimizer: bool = False
    reuse_grad_buffers: bool = False

    def __post_init__(self) -> None:
        for name in ("offload_optimizer", "reuse_grad_buffers"):  # None is hivemind's way to leave them unset.
            checks.store(self, **{name: getattr(self, name) is not None and checks.flag(name, getattr(self, name))})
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
    """How long to wait for other machines, in seconds.

    Args:
        connect_timeout: Raise an error if none of `initial_peers` has answered in this time.
        heartbeat_timeout: Go on without a member that has been silent for this long.
        rank_timeout: Raise an error if the processes of a peer with several devices have not met in this time.
        wait_timeout: Raise an error if any other wait, such as for `min_peers`, makes no progress for this long.
    """

    connect_timeout: float = Rules.connect_timeout
    heartbeat_timeout: float = Rules.heartbeat_timeout
    rank_timeout: float = 300.0
    wait_timeout: float = Rules.wait_timeout

    def __post_init__(self) -> None:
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
        if self.optimizer_state not in (None, *eight_bit.STATES):
            raise checks.bad_value(
                "optimizer_state", f"None or one of {', '.join(eight_bit.STATES)}", self.optimizer_state
            )
        if self.optimizer_state:
            eight_bit.load_bitsandbytes()
        given = self.activation_checkpointing
        items = list(given) if isinstance(given, list | tuple | set) else [given]
        if not all(isinstance(item, str) or (isinstance(item, type) and issubclass(item, Module)) for item in items):
            raise checks.bad_value("activation_checkpointing", "a list of module classes or names", given)
        checks.store(self, activation_checkpointing=[item.strip() if isinstance(item, str) else item for item in items])


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `SwarmStrategy`, checked and in one form."""

    target_batch_size: int
    run_id: str
    initial_peers: list[str]
    host_maddrs: list[str]
    min_peers: int
    starting_peers: int
    samples_per_epoch: int | None
    batch_size: int | None
    grad_codec: str
    state_codec: str
    optimizer: OptimizerOptions
    network: NetworkOptions
    memory: MemoryOptions
    changes: list[Change]
    verbose: bool

    @property
    def rules(self) -> Rules:
        given = vars(self) | vars(self.optimizer) | vars(self.network)
        return Rules(**{each.name: given[each.name] for each in fields(Rules) if given[each.name] is not None})


def codec(name: str, value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, str) and value.strip() in CODECS:
        return value.strip()
    if type(value) in _HIVEMIND_CODECS:
        return _HIVEMIND_CODECS[type(value)]
    raise checks.bad_value(name, 'None, "fp16" or hivemind\'s Float16Compression()', value)


def initial_peers(value: Any) -> list[str]:
    sources = {"initial_peers": value} | {name: os.environ.get(name) for name in INITIAL_PEERS_VARIABLES}
    for name, source in sources.items():
        if found := _addresses(name, source, names_peer=True):
            return found
    return []


def host_maddrs(value: Any) -> list[str]:
    return _addresses("host_maddrs", value, names_peer=False) or [addresses.LOOPBACK]


def starting_peers() -> int:
    text = os.environ.get(STARTING_PEERS_VARIABLE, "1").strip()
    return checks.count(STARTING_PEERS_VARIABLE, int(text) if text.isdecimal() else text)


def _addresses(name: str, value: Any, *, names_peer: bool) -> list[str]:
    many = isinstance(value, list | tuple | set)
    items: Iterable[Any] = value if many else [] if value is None else [value]
    found = [address for item in items for address in str(item).replace(",", " ").split()]
    for address in found:
        if not addresses.is_valid(address, names_peer=names_peer):
            example = "/ip4/127.0.0.1/tcp/31337" + "/p2p/Qm..." * names_peer
            source = ", as another peer prints when it starts" * names_peer
            raise ValueError(
                f"{name} holds {printable(repr(address))}, which is not an address like {example}{source}."
            )
    return found


def _check_times(options: Any) -> None:
    for each in fields(options):
        value = getattr(options, each.name)
        if each.name.endswith(("_time", "_timeout")) and not (value is None and each.default is None):
            checks.store(options, **{each.name: checks.seconds(each.name, value)})
