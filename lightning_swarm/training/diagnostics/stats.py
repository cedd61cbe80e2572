"""Measuring a run. Training only notes a few numbers at each merge, and the figures are worked out when asked for."""

import time
from collections import deque
from typing import NamedTuple

from lightning_swarm.telemetry.stats import SwarmStats
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.metrics.means import LOSS, read_means
from lightning_swarm.training.rounds import Rounds
from lightning_swarm.training.stepper import Stepper

_RECENT_MERGES = 20
_LOGGED = (
    "loss",
    "samples_per_second",
    "share",
    "peers",
    "peers_merged",
    "waiting_share",
    "bytes_sent",
    "bytes_received",
)


class Totals(NamedTuple):
    """A run's counters at one moment."""

    seconds: float
    steps: int
    samples: int
    own_samples: int
    waited: float

    def since(self, earlier: "Totals") -> "Totals":
        """Return how much each counter has grown."""
        return Totals._make(now - then for now, then in zip(self, earlier, strict=True))


class StatsCollector:
    """Keeps the counters of the last merges, and makes `SwarmStats` of them."""

    def __init__(self, clock: Clock, rounds: Rounds, stepper: Stepper, target_batch_size: int) -> None:
        self.downloads = 0
        self._clock = clock
        self._target = target_batch_size
        self._rounds = rounds
        self._stepper = stepper
        self._merges: deque[Totals] = deque(maxlen=_RECENT_MERGES + 1)
        self.restart()

    @property
    def peers(self) -> int:
        """The members, this one included."""
        client = self._rounds.client
        return len(client.members) if client.connected else self._rounds.peers

    @property
    def step_samples(self) -> int:
        """The swarm's samples toward the next step, estimated from how much of its quota this peer has."""
        quota = self._rounds.client.status.quota_for(self._clock.step) if self.peers > 1 else 0
        return min(self._target, self._stepper.gradients.expected_samples * self._target // (quota or self._target))

    def restart(self) -> None:
        """Begin the rates anew, as they must not span a jump of the clock."""
        self._merges.clear()
        self._start = self.at_last_merge = self._totals()

    def note_step(self) -> bool:
        """Return whether a merge has come in."""
        merged = self._clock.samples != self.at_last_merge.samples
        if merged:
            self.at_last_merge = self._totals()
            self._merges.append(self.at_last_merge)
        return merged

    def read(self) -> SwarmStats:
        """Return the present figures."""
        status, merge = self._rounds.client.status, self._rounds.last_merge
        clock, batch_counter = self._clock, self._stepper.gradients.counter
        # The first merge includes the start-up, so it counts only until there is a second.
        recent = self.at_last_merge.since(self._merges[0] if len(self._merges) > 1 else self._start)
        return SwarmStats(
            peers=self.peers,
            peers_merged=sum(map(bool, merge.plan.samples_by_member.values())) if merge else 0,
            step=clock.step,
            step_samples=self.step_samples,
            loss=read_means(merge.plan.report.metrics).get(LOSS) if merge else None,
            samples_per_second=recent.samples / (recent.seconds or 1),
            share=min(1.0, recent.own_samples / (recent.samples or 1)),
            waiting_share=min(1.0, recent.waited / (recent.seconds or 1)),
            samples=batch_counter.merged_samples,
            total_samples=clock.samples,
            merged_step=self._rounds.merged_step,
            dropped_batches=dict(batch_counter.dropped),
            refused_updates=status.refused_updates,
            downloads=self.downloads,
            replays=status.replays,
            repairs=self._stepper.reconciler.repairs,
            bytes_sent=status.bytes_sent,
            bytes_received=status.bytes_received,
            seconds_waited=status.seconds_waited,
        )

    def figures(self) -> dict[str, float]:
        """Return the figures that go to loggers."""
        stats = self.read()
        values = {name: getattr(stats, name) for name in _LOGGED}
        values["dropped_batches"] = sum(stats.dropped_batches.values())
        return {f"swarm/{name}": value for name, value in values.items() if value is not None}

    def _totals(self) -> Totals:
        clock, own = self._clock, self._stepper.gradients.counter.merged_samples
        return Totals(time.monotonic(), clock.step, clock.samples, own, self._rounds.client.status.seconds_waited)
