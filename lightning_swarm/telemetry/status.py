"""Snapshots of a run: `ClientStatus` for this process, and `Overview` for observers."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec

from lightning_swarm.protocol.messages import Count, RestCause
from lightning_swarm.protocol.node import Node
from lightning_swarm.telemetry.events import EventLog
from lightning_swarm.telemetry.progress import MAX_CURVE_POINTS, ProgressTracker
from lightning_swarm.transport.names import identity_of, is_client, short_name

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


@dataclass(frozen=True, kw_only=True, slots=True)
class ClientStatus:
    """This peer's place in the swarm and its running totals, cheap enough to read after every batch.

    The defaults describe a client that has not connected.
    """

    members: tuple[str, ...] = ()
    """By name, this peer included."""
    resting: bool = False
    """Whether this peer sits out."""
    uploading: bool = False
    """Whether another peer is downloading its state or a replay."""
    quota: int = 0
    """The samples that the coordinator has asked of this peer for a step. Read it through `quota_for`."""
    quota_step: int | None = None
    """That step. None if the quota holds for every step."""
    replays: int = 0
    refused_updates: dict[str, dict[str, int]] = field(default_factory=dict)
    """By the sender's short name, and by reason."""
    bytes_sent: int = 0
    bytes_received: int = 0
    seconds_waited: float = 0.0
    seconds_in_transfers: float = 0.0
    """The part of `seconds_waited` in which tensors were on their way."""

    def quota_for(self, step: int) -> int:
        """Return this peer's samples in a step, or 0 if it has been given none."""
        return self.quota if self.quota_step in (None, step) else 0


class PeerView(msgspec.Struct, frozen=True):
    """One member in an `Overview`."""

    name: str
    role: Literal["coordinator", "member", "client"]
    addresses: list[str]
    samples_per_second: Amount
    sits_out: RestCause | None
    refused_updates: Count


class EventView(msgspec.Struct, frozen=True):
    """One event in an `Overview`, rendered as text so that a monitor of any version can show it."""

    seconds_ago: Amount
    text: str


class Overview(msgspec.Struct, frozen=True):
    """The run as one member sees it. The field names are those that `monitor --json` prints."""

    seen_by: str
    step: Count
    samples: Count
    seconds_since_step: Amount | None
    steps_per_second: Amount
    samples_per_second: Amount
    loss: float | None
    min_peers: Count
    peers: list[PeerView]
    loss_curve: Annotated[list[tuple[Count, float]], msgspec.Meta(max_length=MAX_CURVE_POINTS)]
    events: list[EventView]


def overview_of(
    node: Node, progress: ProgressTracker, events: EventLog, address_book: dict[str, list[str]], now: float
) -> Overview:
    """Build this member's overview. Needs the peer's lock."""
    head = node.member.round_log.head
    peers = [
        PeerView(
            name=name,
            role="coordinator" if name == node.coordinator else "client" if is_client(name) else "member",
            addresses=address_book.get(identity_of(name), []),
            samples_per_second=progress.speed_of(name),
            sits_out=node.resting.get(name),
            refused_updates=sum(events.refused.get(short_name(name), {}).values()),
        )
        for name in node.members
    ]
    return Overview(
        seen_by=node.name,
        step=head.steps,
        samples=head.samples,
        seconds_since_step=None if progress.last_step_at is None else now - progress.last_step_at,
        steps_per_second=progress.steps_per_second,
        samples_per_second=progress.samples_per_second,
        loss=progress.loss,
        min_peers=node.member.min_peers,
        peers=peers,
        loss_curve=progress.curve,
        events=[EventView(max(0.0, now - then), event.text) for then, event in list(events.recent)],
    )
