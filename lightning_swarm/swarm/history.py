"""A member's copy of the swarm's sequence of rounds."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from lightning_swarm.swarm.messages import Head, Key, Plan

# A member further behind than this downloads the state. The count lets large models queue a few results.
MAX_BACKLOG_BYTES = 1 << 30
MIN_BACKLOG_VECTORS = 8
_ENTRY_OVERHEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class Entry:
    """A decided round."""

    plan: Plan
    vector: Any
    """The result. None if the round has none, or if this member was alone, so that its own vector is the result."""

    @property
    def key(self) -> Key:
        return self.plan.head.key


class History:
    """The network appends entries, and training takes them in order, however far behind it is."""

    def __init__(self, head: Head) -> None:
        self.generation = 0
        self.restart(head, synced=True)

    def restart(self, head: Head, *, synced: bool) -> None:
        self.generation += 1
        self.head = head
        self.applied = head
        self.synced = synced
        """Whether the training state is the one that `applied` names."""
        self.backlog: deque[Entry] = deque()
        self.last: Entry | None = None
        self._vectors = self._bytes = 0

    @property
    def held(self) -> Plan | None:
        if self.last is None or (self.last.plan.report.size and self.last.vector is None):
            return None
        return self.last.plan

    @property
    def fill(self) -> float:
        """How much of the backlog's limit is used."""
        return min(self._bytes / MAX_BACKLOG_BYTES, self._vectors / MIN_BACKLOG_VECTORS)

    def append(self, entry: Entry) -> None:
        assert entry.plan.head.parent == self.head.id
        self.backlog.append(entry)
        self._count(entry, 1)
        if self.fill > 1:
            self.restart(entry.plan.head, synced=False)
        self.head = entry.plan.head
        self.last = entry

    def take(self) -> Entry:
        entry = self.backlog.popleft()
        self._count(entry, -1)
        self.applied = entry.plan.head
        return entry

    def resume_from(self, head: Head) -> bool:
        """Go on from a snapshot taken at `head`. False if that is not part of this history."""
        if head.id not in (self.applied.id, *(entry.plan.head.id for entry in self.backlog)):
            return False
        while self.applied.id != head.id:
            self.take()
        self.synced = True
        return True

    def _count(self, entry: Entry, sign: int) -> None:
        self._vectors += sign * (entry.vector is not None)
        self._bytes += sign * (_ENTRY_OVERHEAD_BYTES + getattr(entry.vector, "nbytes", 0))
