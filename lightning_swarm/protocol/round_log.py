"""A member's copy of the swarm's sequence of rounds."""

import itertools
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from lightning_swarm.protocol.messages import Head, Key, Plan

# A member further behind than this downloads the state. The count lets large models queue a few results.
MAX_BACKLOG_BYTES = 1 << 30
MIN_BACKLOG_VECTORS = 8
# Kept for members that were briefly away.
MAX_RECENT_BYTES = 128 << 20
_ENTRY_OVERHEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class Entry:
    """A decided round."""

    plan: Plan
    vector: Any
    """The bytes of the result. None if the round has none, or if this member's own solo contribution is the result."""
    leftover: Any = None
    """Where the slice that this member reduced begins, and what the codec left out of it."""

    @property
    def key(self) -> Key:
        """Where the round stands in the run."""
        return self.plan.head.key

    @property
    def cost(self) -> int:
        """The bytes of memory that it is counted as."""
        return _ENTRY_OVERHEAD_BYTES + getattr(self.vector, "nbytes", 0)


class RoundLog:
    """Queues decided rounds for training, and keeps recent ones for other members to replay.

    The network appends entries, and training takes them in order, however far behind it is. `head` is the last round
    appended, and `applied` the last one taken.
    """

    def __init__(self, head: Head) -> None:
        self.restart(head, synced=True)

    def restart(self, head: Head, *, synced: bool) -> None:
        """Drop all entries, and go on from `head`."""
        self.head = head
        self.applied = head
        self.synced = synced
        """Whether the training state is the one that `applied` names."""
        self.replay_from: Head | None = None
        """If not, the round that the training state is at, as long as a replay from there is worth trying."""
        self.backlog: deque[Entry] = deque()
        self._recent: deque[Entry] = deque()
        self._vectors = self._bytes = self._recent_bytes = 0

    def fall_behind(self, head: Head) -> None:
        """Skip to `head`, which the swarm has reached without this member."""
        own = self.applied if self.synced else self.replay_from
        self.restart(head, synced=False)
        self.replay_from = own if own and 0 < own.index < head.index else None

    def give_up(self) -> None:
        """Mark the training state as one that only a download can repair."""
        self.synced, self.replay_from = False, None

    @property
    def last(self) -> Entry | None:
        """The latest round, if it is still kept."""
        return self._recent[-1] if self._recent else None

    @property
    def held(self) -> Plan | None:
        """The plan of that round."""
        return self.last.plan if self.last else None

    @property
    def fill(self) -> float:
        """How much of the backlog's limit is used."""
        return min(self._bytes / MAX_BACKLOG_BYTES, self._vectors / MIN_BACKLOG_VECTORS)

    def append(self, entry: Entry, leftover: Any = None) -> None:
        """Add the next round. If the backlog overflows, it is dropped, and the member has to download."""
        assert entry.plan.head.parent == self.head.id
        self.backlog.append(replace(entry, leftover=leftover) if leftover else entry)
        self._count(entry, 1)
        if self.fill > 1:
            self.restart(entry.plan.head, synced=False)
        self.head = entry.plan.head
        if entry.vector is None and entry.plan.report.size:
            self._recent, self._recent_bytes = deque(), 0
        else:
            self.make_room()
            self._recent.append(entry)
            self._recent_bytes += entry.cost

    def make_room(self) -> None:
        """Forget the oldest rounds that are kept for replay, down to the limit."""
        while self._recent_bytes > MAX_RECENT_BYTES:
            self._recent_bytes -= self._recent.popleft().cost

    def take(self) -> Entry:
        """Remove and return the oldest round that training has not applied."""
        entry = self.backlog.popleft()
        self._count(entry, -1)
        self.applied = entry.plan.head
        return entry

    def between(self, since: str, until: str | None) -> list[Entry] | None:
        """Return the rounds after one head, up to another or the latest. None if they are not all here."""
        heads = [*(entry.plan.head.parent for entry in self._recent), self.head.id]
        until = until or self.head.id
        if since not in heads or until not in heads[heads.index(since) :]:
            return None
        return list(itertools.islice(self._recent, heads.index(since), heads.index(until)))

    def splice(self, entries: list[Entry]) -> bool:
        """Insert missed rounds after `head`, or between `replay_from` and `applied`. False if they do not fit."""
        start = self.head if self.synced else self.replay_from
        heads = [start.id if start else None, *(entry.plan.head.id for entry in entries)]
        if start is None or heads[:-1] != [entry.plan.head.parent for entry in entries]:
            return False
        if not self.synced:
            if heads[-1] != self.applied.id:
                return False
            entries = [*entries, *self.backlog]
            self.restart(start, synced=True)
        for entry in entries:
            self.append(entry)
        return True

    def resume_from(self, head: Head) -> bool:
        """Go on from a snapshot taken at `head`. False if that is not part of this history."""
        if head.id not in (self.applied.id, *(entry.plan.head.id for entry in self.backlog)):
            return False
        while self.applied.id != head.id:
            self.take()
        self.synced, self.replay_from = True, None
        return True

    def _count(self, entry: Entry, sign: int) -> None:
        self._vectors += sign * (entry.vector is not None)
        self._bytes += sign * entry.cost
