"""The swarm's rounds, as every rank of a peer sees them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_swarm.optimizer.team import Team
from lightning_swarm.swarm.history import Entry
from lightning_swarm.swarm.member import Offer
from lightning_swarm.swarm.messages import Key, Pace, Plan
from lightning_swarm.swarm.staging import copy_in_pieces
from lightning_swarm.swarm.swarm import Rejection, Swarm, Turn

# The rounds that may follow a step, in order. The next step's round, WORK, comes last.
# Reconciling takes up to three, to compare, to average and to copy.
RECONCILE, RECONCILE_COPIES, VALIDATION, EPOCH = 1, 4, 7, 8


@dataclass(frozen=True)
class Decision:
    plan: Plan
    merged: bool
    """Whether this peer's report is part of the result."""
    peers: int


class Rounds:
    def __init__(self, swarm: Swarm, team: Team) -> None:
        self.swarm = swarm
        """Connected on the leader only."""
        self.team = team
        self.outdated = False
        self.peers = 0
        """As of the last decision."""
        self._result: np.ndarray | None = None

    def take_part(
        self, key: Key, make_offer: Callable[[], Offer], samples: int = 0, pace: Pace | None = None
    ) -> Decision | Rejection | Turn:
        """Never returns `Turn.OFFER`: `make_offer` is called, on every rank, if the swarm asks."""
        offer: Offer | None = None

        def ask() -> Decision | Rejection | Turn:
            outcome = self.swarm.take_part(key, samples, pace, offer)
            if not isinstance(outcome, Entry):
                return outcome
            self._result = outcome.vector
            return Decision(outcome.plan, self.swarm.name in outcome.plan.shares, len(self.swarm.members))

        while (outcome := self.team.lead(ask)) is Turn.OFFER:
            offer = make_offer()
        self.outdated |= outcome is Turn.OUTDATED
        self.peers = outcome.peers if isinstance(outcome, Decision) else self.peers
        return outcome

    def read_result(self, vector: Tensor) -> None:
        """Overwrite `vector`, which this peer offered for the last decision if it offered any, with the result."""
        if self._result is not None:
            copy_in_pieces(vector, torch.from_numpy(self._result))
            self._result = None
        self.team.broadcast([vector])

    def give_up_state(self) -> None:
        self.team.lead(self.swarm.give_up_state)
        self.outdated = True
