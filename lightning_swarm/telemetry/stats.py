"""The public statistics of a peer."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class SwarmStats:
    """A snapshot of this peer's part in the run, and of the swarm's progress."""

    peers: int = 0
    """The members, this one included."""
    peers_merged: int = 0
    """The members whose samples were in the latest merge."""
    step: int = 0
    """The Trainer's `global_step`."""
    step_samples: int = 0
    """The swarm's samples toward the next step, estimated from how far this peer is with its own part."""
    loss: float | None = None
    """The mean of what `training_step` returned, over all samples of the latest merge."""
    samples_per_second: float = 0.0
    """Of the whole swarm. Like `share` and `waiting_share`, it is measured over the last 20 merges."""
    share: float = 0.0
    """The fraction of the swarm's samples that came from this peer, from 0 to 1."""
    waiting_share: float = 0.0
    """The fraction of its time that this peer waited for the swarm, from 0 to 1."""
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
    bytes_received: int = 0
    seconds_waited: float = 0.0
    metric_peers: dict[str, int] = field(default_factory=dict)
    """For each logged torchmetrics `Metric`, the peers that its latest value covers."""
