"""Measuring a run. Training only notes a few numbers at each merge, and the figures are worked out when asked for."""

import time
from collections import deque
from typing import NamedTuple

from lightning_swarm.protocol.messages import WORK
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
    seconds: float
    steps: int
    samples: int
    own_samples: int
    waited: float

    def since(self, earlier: "Totals") -> "Totals":
        return Totals._make(now - then for now, then in zip(self, earlier, strict=True))


class StatsCollector:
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
        swarm = self._rounds.client
        return len(swarm.members) if swarm.connected else self._rounds.peers

    @property
    def step_samples(self) -> int:
        swarm, own = self._rounds.client, self._stepper.gradients.expected_samples
        target = part = self._target
        if swarm.connected and self.peers > 1:
            member = swarm.peer.node.member
            share = member.share
            part = round(share.samples) if share else member.wanted((self._clock.step, WORK))
        return min(target, own * target // (part or target))

    def restart(self) -> None:
        """Rates must not span a jump of the clock."""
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
        swarm, clock, batch_counter = self._rounds.client, self._clock, self._stepper.gradients.counter
        peer, merge = swarm.peer if swarm.connected else None, self._rounds.last_merge
        # The first merge includes the start-up, so it counts only until there is a second.
        recent = self.at_last_merge.since(self._merges[0] if len(self._merges) > 1 else self._start)
        return SwarmStats(
            peers=self.peers,
            peers_merged=sum(map(bool, merge.plan.samples_by_member.values())) if merge else 0,
            step=clock.step,
            step_samples=self.step_samples,
            loss=read_means(merge.plan.report.sums).get(LOSS) if merge else None,
            samples_per_second=recent.samples / (recent.seconds or 1),
            share=min(1.0, recent.own_samples / (recent.samples or 1)),
            waiting_share=min(1.0, recent.waited / (recent.seconds or 1)),
            samples=batch_counter.merged_samples,
            total_samples=clock.samples,
            merged_step=self._rounds.merged_step,
            dropped_batches=dict(batch_counter.dropped),
            refused_updates={name: dict(each) for name, each in peer.events.refused.items()} if peer else {},
            downloads=self.downloads,
            replays=swarm.replays,
            repairs=self._stepper.reconciler.repairs,
            bytes_sent=peer.links.bytes_sent if peer else 0,
            bytes_received=peer.links.bytes_received if peer else 0,
            seconds_waited=swarm.waiter.seconds_waited,
        )

    def figures(self) -> dict[str, float]:
        """For loggers."""
        stats = self.read()
        values = {name: getattr(stats, name) for name in _LOGGED}
        values["dropped_batches"] = sum(stats.dropped_batches.values())
        return {f"swarm/{name}": value for name, value in values.items() if value is not None}

    def _totals(self) -> Totals:
        clock, own = self._clock, self._stepper.gradients.counter.merged_samples
        return Totals(time.monotonic(), clock.step, clock.samples, own, self._rounds.client.waiter.seconds_waited)
