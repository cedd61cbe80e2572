"""What a peer can tell about its part in a run."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class SwarmStats:
    peers: int = 0
    """The members, this one included."""
    samples: int = 0
    """This peer's samples that went into steps, in this `fit`."""
    total_samples: int = 0
    """The samples in all steps of the run so far."""
    merged_step: int = 0
    """The step that the shared weights have reached. Where rounds overlap training, `global_step` is ahead."""
    dropped_batches: dict[str, int] = field(default_factory=dict)
    """By reason: "not finite", "late", "outdated" or "refused"."""
    refused_updates: dict[str, dict[str, int]] = field(default_factory=dict)
    """Updates that the swarm left out, by the peer that sent them and the reason."""
    downloads: int = 0
    """How often this peer took over the swarm's state."""
    replays: int = 0
    """How often it caught up on missed rounds without that."""
    repairs: int = 0
    """How often parameters differed between peers, and were made equal."""
    bytes_sent: int = 0
    seconds_waited: float = 0.0
