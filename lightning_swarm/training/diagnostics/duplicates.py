"""Noticing that peers draw the same batches.

Each peer remembers the fingerprints of its first batches, and sends a few of them with its reports.
"""

import secrets

from lightning_swarm.errors import log
from lightning_swarm.protocol.messages import Fingerprint
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.data.batches import fingerprint
from lightning_swarm.training.data.source import DataSource

# Twice as far as a joiner skips into a stream.
_REMEMBERED_BATCHES = 512
_SENT, _ENOUGH_MATCHES = 8, 6
_MAX_SENDERS = 64


class Duplicates:
    """Warns once if another peer reports batches that this one has drawn too."""

    def __init__(self, clock: Clock, data: DataSource, target_batch_size: int, ranks: int) -> None:
        self._clock = clock
        self._data = data
        self._target = target_batch_size
        self._ranks = ranks
        self._sender = secrets.randbits(24)
        self._active = True
        self._drawn = self._sent = 0
        self._sent_in = -1
        self._own: dict[int, int] = {}
        """The step of each fingerprint."""
        self._theirs: dict[int, dict[int, int]] = {}
        self._compared = 0

    def before_batch(self, outgoing: list[Fingerprint], peers: int) -> None:
        """Remember the latest batch, and add it to `outgoing` if it is one of the few that are sent."""
        # Only an endless stream can be repeated by a peer that comes much later.
        needed = peers > 1 or self._data.stream.length is None
        if not (needed and self._active) or self._drawn >= _REMEMBERED_BATCHES:
            return
        self._drawn += 1
        step, mark = self._clock.step, fingerprint(self._data.stream.latest)
        if mark is None or mark in self._own:
            self._active = False  # Data that is constant, or has been through once, is the same everywhere by nature.
            return
        self._own[mark] = step
        if peers > 1 and self._sent < _SENT and self._sent_in != step:
            self._sent, self._sent_in = self._sent + 1, step
            outgoing.append(Fingerprint(self._sender, mark, step))

    def after_merge(self, marks: list[Fingerprint]) -> None:
        """Compare the fingerprints that a merge has brought with this peer's own."""
        if not self._active or not (marks or (self._theirs and self._compared < self._drawn)):
            return
        self._compared = self._drawn
        for mark in marks:
            if mark.sender != self._sender and (mark.sender in self._theirs or len(self._theirs) < _MAX_SENDERS):
                theirs = self._theirs.setdefault(mark.sender, {})
                if len(theirs) < _SENT:
                    theirs[mark.checksum] = mark.step
        for theirs in self._theirs.values():
            gaps = [abs(step - self._own[mark]) for mark, step in theirs.items() if mark in self._own]
            if len(gaps := [gap for gap in gaps if self._is_waste(gap)]) >= _ENOUGH_MATCHES:
                self._active = False
                log.warning(
                    f"Swarm: peers are seeing the same samples: this peer has drawn {len(gaps)} of {len(theirs)} "
                    f"batches that another one reported, at most {max(gaps):,} steps apart. Shuffle or shard the data "
                    "with a seed that differs between peers, and leave Trainer(use_distributed_sampler=True)."
                )
                return

    def _is_waste(self, gap: int) -> bool:
        """A finite set comes round in every epoch anyway, so only batches that are close together count."""
        stream, target = self._data.stream, self._target
        if stream.length is None:
            return True
        steps_in_pass = stream.length * stream.size * self._ranks / target
        return steps_in_pass > _SENT and gap <= steps_in_pass / 10
