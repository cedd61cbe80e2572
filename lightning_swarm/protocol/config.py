"""The settings that the protocol runs under."""

from dataclasses import dataclass

STARTING_PEERS_VARIABLE = "SWARM_STARTING_PEERS"


@dataclass(frozen=True, kw_only=True)
class ProtocolConfig:
    """The protocol's settings, with times in seconds. The user-facing options of the same names document them."""

    target_batch_size: int
    min_peers: int = 1
    starting_peers: int = 1
    """How many peers were launched together. The first round waits a while for them."""
    matchmaking_time: float = 5.0
    heartbeat_timeout: float = 4.0
    next_chunk_timeout: float = 30.0
    allreduce_timeout: float | None = None
    averaging_timeout: float | None = None
    load_state_timeout: float | None = None
    shutdown_timeout: float = 10.0
    connect_timeout: float = 30.0
    wait_timeout: float = 1800.0
    overlap_from: int | None = None
    """From this step on, members go on training while a round is under way."""
    span: int = 1
    """The steps that such a round covers."""
    max_bytes: int = 1 << 30
    """No vector or snapshot of this model is larger."""

    def overlaps(self, step: int) -> bool:
        """Return whether members go on training while this step's round is under way."""
        return self.overlap_from is not None and step >= self.overlap_from

    @property
    def beat_interval(self) -> float:
        """The time between two heartbeats."""
        return self.heartbeat_timeout / 4

    @property
    def grace(self) -> float:
        """How long a group waits for a peer that may be about to return, or to follow its former group here."""
        return self.heartbeat_timeout / 8

    @property
    def reunion(self) -> float:
        """How long a minority waits for the rest. One step of its own would cost it a download."""
        return self.heartbeat_timeout * 5

    @property
    def rest(self) -> float:
        """The least time for which a member that costs more than it brings sits out."""
        return self.heartbeat_timeout * 15
