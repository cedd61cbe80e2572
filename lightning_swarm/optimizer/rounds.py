"""The swarm's rounds, as every rank of a peer sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_swarm.optimizer.team import Team
from lightning_swarm.swarm.codecs import CODECS
from lightning_swarm.swarm.history import Entry
from lightning_swarm.swarm.member import Offer
from lightning_swarm.swarm.messages import Key, Pace, Plan, Share, tag
from lightning_swarm.swarm.staging import copy_in_pieces
from lightning_swarm.swarm.swarm import Rejection, Swarm, Turn

# The rounds that may follow a step, in order. The next step's round, WORK, comes last.
# Reconciling takes up to four: to compare, to average small and large tensors, and to copy.
RECONCILE, RECONCILE_COPIES, VALIDATION, EPOCH = 1, 5, 10, 20


@dataclass(frozen=True)
class Decision:
    plan: Plan
    merged: bool
    """Whether this peer's report is part of the result."""
    refused: bool
    peers: int


class Rounds:
    def __init__(self, swarm: Swarm, team: Team) -> None:
        self.swarm = swarm
        """Connected on the leader only."""
        self.team = team
        self.outdated = False
        self.peers = 0
        """As of the last decision."""
        self.absorb: Callable[[Decision], object] = lambda _: None
        """Gets the merges that are decided ahead of a round which this peer waits for."""
        self._entry: Entry | None = None

    def take_part(
        self,
        key: Key,
        make_offer: Callable[[], Offer],
        samples: int = 0,
        pace: Pace | None = None,
        *,
        wait: bool = True,
    ) -> Decision | Rejection | Turn:
        """Never returns `Turn.OFFER`: `make_offer` is called, on every rank, if the swarm asks."""
        offer: Offer | None = None
        while True:
            outcome = self._ask(partial(self.swarm.take_part, key, samples, pace, offer, wait=wait))
            if outcome is Turn.OFFER:
                offer = make_offer()
            elif isinstance(outcome, Decision) and outcome.plan.head.key != key:
                self.absorb(outcome)
            else:
                return outcome

    def share(self, step: int, pace: Pace | None, take_before: int) -> Share | Turn:
        while isinstance(outcome := self._ask(partial(self.swarm.share, step, pace, take_before)), Decision):
            self.absorb(outcome)
        return outcome

    def read_result(self, vector: Tensor) -> tuple[int, np.ndarray] | None:
        """Overwrite `vector`, which this peer offered for the last decision if it offered any, with the result.

        Returns the entry's `leftover`.
        """
        entry, self._entry = self._entry, None
        if entry and entry.vector is not None:
            data = torch.from_numpy(entry.vector)
            if codec := CODECS.get(entry.plan.report.codec):
                codec.for_sums.decode_into(vector, data.view(-1, codec.for_sums.row_bytes))
            else:
                copy_in_pieces(vector, data.view(vector.dtype))
        self.team.broadcast([vector])
        return entry.leftover if entry else None

    def give_up_state(self) -> None:
        self.team.lead(self.swarm.give_up_state)
        self.outdated = True

    def _ask(self, question: Callable[[], Any]) -> Any:
        def ask() -> Any:
            outcome = question()
            if not isinstance(outcome, Entry):
                return outcome
            self._entry, plan, own = outcome, outcome.plan, tag(self.swarm.name)
            return Decision(plan, own in plan.shares, own in plan.refused, len(self.swarm.members))

        outcome = self.team.lead(ask)
        self.outdated |= outcome is Turn.OUTDATED
        self.peers = outcome.peers if isinstance(outcome, Decision) else self.peers
        return outcome
