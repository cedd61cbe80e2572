"""The swarm's rounds, as every rank of a peer sees them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_swarm.exchange.compressors import codec_of
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import WORK, Key, Pace, Plan, Report, StandingQuota, tag
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.runtime.client import Capture, Rejection, RoundStatus, SwarmClient
from lightning_swarm.training.replica.replica import Replica

# The rounds that may follow a step, in order. The next step's round, WORK, comes last.
# Reconciling takes up to four: to compare, to average small and large tensors, and to copy.
RECONCILE, RECONCILE_COPIES, VALIDATION, EPOCH = 1, 5, 10, 20

ShowProgress = Callable[[int, int], None]
"""Is given the bytes of a download that have arrived, and their total."""


@dataclass(frozen=True)
class Decision:
    """A decided round, as it concerns this peer."""

    plan: Plan
    merged: bool
    """Whether this peer's report is part of the result."""
    refused: bool


class Rounds:
    """Makes each call of rank 0's client a collective of the replica."""

    def __init__(self, client: SwarmClient, replica: Replica, step: int, capture: Capture) -> None:
        self.client = client
        """Connected on rank 0 only."""
        self.replica = replica
        self.outdated = False
        self.peers = 0
        """As of the last question to the swarm."""
        self.last_merge: Decision | None = None
        """The latest round that merged work."""
        self.merged_step = step
        """The step that this peer's shared weights have reached."""
        self._capture = capture
        self._absorb: Callable[[Decision], object] = lambda _: self.give_up_state()
        self._entry: Entry | None = None

    @property
    def alone(self) -> bool:
        """Whether this peer is the only member, and had the last merge to itself."""
        return self.peers <= 1 and (self.last_merge is None or len(self.last_merge.plan.samples_by_member) == 1)

    def on_early_merge(self, absorb: Callable[[Decision], object]) -> None:
        """Have `absorb` take merges that are decided ahead of a round that this peer waits for.

        Without it, such a merge costs this peer a download.
        """
        self._absorb = absorb

    def download(self, frozen_digests: Callable[[], list[bytes]], show: ShowProgress) -> list[np.ndarray] | None:
        """Fetch a snapshot that the next rounds go on from. Return None if no member has the state any longer."""

        def download() -> list[np.ndarray] | None:
            snapshot = self.client.download(frozen_digests(), show)
            return snapshot.blobs if snapshot else None

        blobs, self.outdated = self.replica.load_state(download), False
        if blobs is not None:
            self.merged_step = self.replica.on_rank_zero(lambda: self.client.applied.steps)
        return blobs

    def serving(self) -> contextlib.AbstractContextManager[None]:
        """Let joiners have the state, which has to be the one after the last decision."""
        return self.client.serving(self._capture)

    def run_round(
        self,
        key: Key,
        make_contribution: Callable[[], Contribution],
        samples: int = 0,
        pace: Pace | None = None,
        *,
        wait: bool = True,
    ) -> Decision | Rejection | RoundStatus:
        """Take part in the round `key`. `make_contribution` is called, on every rank, if the swarm asks for one."""
        contribution: Contribution | None = None
        while True:
            outcome = self._ask(partial(self.client.run_round, key, samples, pace, contribution, wait=wait))
            if outcome is RoundStatus.CONTRIBUTE:
                contribution = make_contribution()
            elif isinstance(outcome, Decision) and outcome.plan.head.key != key:
                self._absorb(outcome)
            else:
                return outcome

    def all_gather(self, key: Key, own: bytes) -> tuple[list[bytes], bool]:
        """Return the bytes of all members, the same on each, and whether this peer's were in time.

        The list is empty if fewer than two had any, or if all together are past the protocol's limit.
        """
        contribution = Contribution(
            Report(size=len(own), dtype="uint8", collective="gather"), np.frombuffer(own, np.uint8)
        )
        decision = self.run_round(key, lambda: contribution)
        if not isinstance(decision, Decision):
            return [], False
        report = decision.plan.report
        if report.collective != "gather" or not report.size:
            return [], decision.merged
        self.read_result(result := torch.empty(report.size, dtype=torch.uint8, device="cpu"))
        return [part.numpy().tobytes() for part in result.split(report.parts)], decision.merged

    def standing_quota(self, step: int, pace: Pace | None, take_before: int) -> StandingQuota | RoundStatus:
        """Return this peer's quota in an overlapped step, after absorbing the merges before `take_before`."""
        while isinstance(outcome := self._ask(partial(self.client.standing_quota, step, pace, take_before)), Decision):
            self._absorb(outcome)
        return outcome

    def read_result(self, vector: Tensor) -> tuple[int, np.ndarray] | None:
        """Overwrite `vector` with the result of the last decision, and return the entry's `leftover`.

        If this peer has contributed to that round, `vector` is the one that it contributed.
        """
        entry, self._entry = self._entry, None
        if entry and entry.vector is not None:
            data = torch.from_numpy(entry.vector)
            if codec := codec_of(entry.plan.report):
                codec.for_sums.decode_into(vector, data.view(-1, codec.for_sums.row_bytes))
            else:
                vector.copy_(data.view(vector.dtype))
        self.replica.install_result(vector)
        return entry.leftover if entry else None

    def give_up_state(self) -> None:
        """Declare this peer's state unusable, so that it has to download the swarm's."""
        self.replica.on_rank_zero(self.client.give_up_state)
        self.outdated, self.last_merge = True, None

    def _ask(self, question: Callable[[], Any]) -> Any:
        def ask() -> tuple[Any, int]:
            outcome = question()
            if isinstance(outcome, Entry):
                self._entry, plan, own = outcome, outcome.plan, tag(self.client.name)
                outcome = Decision(plan, own in plan.samples_by_member, own in plan.refused)
            return outcome, len(self.client.members)

        outcome, self.peers = self.replica.on_rank_zero(ask)
        if outcome is RoundStatus.OUTDATED:
            self.outdated, self.last_merge = True, None
        elif isinstance(outcome, Decision) and outcome.plan.head.key[1] == WORK:
            self.last_merge, self.merged_step = outcome, outcome.plan.head.steps
        return outcome
