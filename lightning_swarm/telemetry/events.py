"""What happens to the swarm, as typed events. The log and the monitor show the same text."""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from lightning_swarm.errors import log
from lightning_swarm.protocol.messages import Plan, Refusal, RestCause, tag
from lightning_swarm.transport.names import short_name

_REMEMBERED_EVENTS = 20
_REST_CAUSES: dict[RestCause, tuple[str, str]] = {
    "slow link": (
        "its link is far slower than the others'",
        'It would be useful with grad_compression="4bit" or algorithm=DiLoCo() on every peer, or a larger '
        "target_batch_size.",
    ),
    "late": (
        "the others wait longer for it than its batches save them",
        "It would be useful with smaller batches, quicker validation and hooks, or a larger target_batch_size.",
    ),
    "cut off": (
        "its exchanges with another member keep failing",
        "If a firewall or a router keeps other peers from calling it, set client_mode=True.",
    ),
    "bad updates": (
        "its updates keep being refused",
        "Check that it has the same loss, data scaling and code as the others, and sound hardware.",
    ),
}


class Event(ABC):
    """Something that the user should hear of."""

    level: ClassVar[int] = logging.INFO
    once: ClassVar[bool] = False
    """Whether an event that equals an earlier one is left out."""

    @property
    @abstractmethod
    def text(self) -> str:
        """The event in words."""


@dataclass(frozen=True)
class PeerJoined(Event):
    """Another peer and this one have become members of one swarm."""

    peer: str
    members: int

    @property
    def text(self) -> str:
        return f"now with peer {short_name(self.peer)} ({self.members} peers)."


@dataclass(frozen=True)
class PeerLeft(Event):
    """A member has left, or has been lost."""

    peer: str
    members: int
    said_goodbye: bool

    @property
    def text(self) -> str:
        how = "said goodbye" if self.said_goodbye else "is out of reach"
        return f"peer {short_name(self.peer)} {how} ({self.members} left)."


@dataclass(frozen=True)
class PeerRefused(Event):
    """A peer cannot join, as its version, model or settings differ."""

    level = logging.WARNING
    once = True
    peer: str
    difference: str

    @property
    def text(self) -> str:
        return f"peer {short_name(self.peer)} cannot join: {self.difference}."


@dataclass(frozen=True)
class PeerSitsOut(Event):
    """Another member is excluded from rounds for a while."""

    once = True
    peer: str
    cause: RestCause

    @property
    def text(self) -> str:
        return f"peer {short_name(self.peer)} sits out for a while, as {_REST_CAUSES[self.cause][0]}."


@dataclass(frozen=True)
class SittingOut(Event):
    """This peer is excluded from rounds for a while."""

    level = logging.WARNING
    once = True
    cause: RestCause

    @property
    def text(self) -> str:
        reason, advice = _REST_CAUSES[self.cause]
        return f"this peer sits out for a while, and only follows the run, as {reason}. {advice}"


@dataclass(frozen=True)
class UpdateRefused(Event):
    """A member's contribution was left out of a round."""

    level = logging.WARNING
    once = True
    peer: str
    reason: Refusal
    is_own: bool

    @property
    def text(self) -> str:
        whose = "this peer" if self.is_own else f"peer {short_name(self.peer)}"
        return f"an update of {whose} was left out ({self.reason}). strategy.stats counts further ones."


@dataclass(frozen=True)
class Replaying(Event):
    """This peer catches up by applying the rounds that it missed."""

    step: int

    @property
    def text(self) -> str:
        return f"this peer is back, and replays from step {self.step}."


@dataclass(frozen=True)
class LeftAlone(Event):
    """All other members have left while this peer sat out."""

    level = logging.WARNING

    @property
    def text(self) -> str:
        return "the others have left while this peer sat out. It goes on from the last step of theirs that it has."


@dataclass(frozen=True)
class DaemonRestarted(Event):
    """hivemind's daemon has died, and this peer starts a new one."""

    level = logging.WARNING

    @property
    def text(self) -> str:
        return "hivemind's network daemon (p2pd) has exited, and is started again."


class EventLog:
    """Logs one peer's events, keeps the latest for monitors, and counts refused updates."""

    def __init__(self, name: str) -> None:
        self.recent: deque[tuple[float, Event]] = deque(maxlen=_REMEMBERED_EVENTS)
        """With their times, by the monotonic clock."""
        self.refused: dict[str, Counter[str]] = {}
        """By the peer's short name, and by reason."""
        self._name = name
        self._departed: deque[str] = deque(maxlen=_REMEMBERED_EVENTS)
        self._seen: set[Event] = set()

    def emit(self, event: Event) -> None:
        """Record an event and write it to the log."""
        if event in self._seen:
            return
        if event.once:
            self._seen.add(event)
        if isinstance(event, PeerLeft):
            self._departed.append(event.peer)
        self.recent.append((time.monotonic(), event))
        log.log(event.level, f"Swarm: {event.text}")

    def count_refusals(self, plan: Plan, members: Iterable[str]) -> None:
        """Count the updates that a round left out, including those of members that have left since."""
        names = {tag(name): name for name in [*members, *self._departed]}
        for each, reason in plan.refused.items():
            name = names.get(each, "former")
            self.refused.setdefault(short_name(name), Counter())[reason] += 1
            self.emit(UpdateRefused(name, reason, is_own=name == self._name))
