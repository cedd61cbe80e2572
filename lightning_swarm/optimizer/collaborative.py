"""Turns the batches of all peers into one update that every peer applies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.errors import SwarmError, SwarmMismatchError, log
from lightning_swarm.optimizer.accumulator import Accumulator, InPlaceAccumulator, all_finite
from lightning_swarm.optimizer.layout import Layout
from lightning_swarm.optimizer.means import Means, read_means
from lightning_swarm.optimizer.packing import Packer
from lightning_swarm.optimizer.rates import Rates, impose_rates, read_rates
from lightning_swarm.optimizer.rounds import Decision, Rounds
from lightning_swarm.optimizer.scaling import LossScaling
from lightning_swarm.optimizer.tally import LATE, NOT_FINITE, OUTDATED, REFUSED, Tally
from lightning_swarm.swarm.member import Offer
from lightning_swarm.swarm.messages import WORK, CodecName, Report, VectorType
from lightning_swarm.swarm.reports import merge
from lightning_swarm.swarm.spec import pack, unpack
from lightning_swarm.swarm.swarm import Rejection, Turn

Call = tuple[str, int, list[int | float]]
"""Something that a manual `training_step` asked for, which has to happen once, with the step."""


@dataclass(frozen=True)
class Update:
    """A decided step."""

    decision: Decision
    metrics: dict[str, float]
    calls: list[Call]
    reconcile: bool


class CollaborativeOptimizer:
    layout: Layout

    def __init__(
        self, rounds: Rounds, scaling: LossScaling, target_batch_size: int, codec: CodecName, *, in_place: bool
    ) -> None:
        self.tally = Tally()
        self.means = Means()
        self.calls: list[Call] = []
        self.started = False
        """Whether this peer has run a batch for the open step."""
        self._rounds = rounds
        self._scaling = scaling
        self._target = target_batch_size
        self._packer = Packer(rounds, codec)
        self._in_place = in_place
        self._accumulator = Accumulator([])
        self._collected: list[tuple[int, list[Tensor | None], float]] = []
        self._weights: dict[str, float] = {}
        self._told_of_rates = False

    def use(self, layout: Layout) -> None:
        self.layout = layout
        if not self._accumulator.serves(layout.trained):
            assert not self.tally.samples
            self.release()  # The old one goes first, so that there are never two.
            self._packer.forget()
            dtypes = {parameter.dtype for parameter in layout.trained[0]}
            in_place = self._in_place and dtypes in ({torch.float32}, {torch.float64})
            self._accumulator = (InPlaceAccumulator if in_place else Accumulator)(layout.trained)

    def release(self) -> None:
        self._accumulator.release()
        self._accumulator = Accumulator([])

    def begin_batch(self, size: int) -> None:
        if self._in_place:
            self._accumulator.begin_batch(self._scaling.factor * size / self._target)

    def collect(self, optimizer: Optimizer) -> None:
        """Take an optimizer's gradients. They count only once the whole batch has turned out finite."""
        if optimizer not in self.layout.optimizers:
            raise SwarmError(
                "training_step stepped an optimizer that was not in trainer.optimizers when the batch began. "
                "Replace optimizers in a hook such as on_train_batch_start."
            )
        index = self.layout.optimizers.index(optimizer)
        self._collected.append((index, self._accumulator.take_gradients(index), self._scaling.take_factor(optimizer)))

    def finish_batch(self, size: int, seconds: float, *, skipped: bool) -> bool:
        """Return whether the batch is kept."""
        collected, self._collected = self._collected, []
        gradients = [gradient for _, each, _ in collected for gradient in each if gradient is not None]
        finite = all_finite(gradients)
        if gradients:
            self._scaling.update(finite)
        kept = finite and not skipped
        for index, each, factor in collected if kept else ():
            # Dividing by the target now saves a pass over the result whenever the step hits it exactly.
            self._accumulator.add(index, each, factor * size / self._target)
            self._weights[str(index)] = self._weights.get(str(index), 0) + size
        for parameter in self.layout.trained[0] if skipped else ():
            parameter.grad = None
        for parameter in self.layout.untrained:
            parameter.grad = None
        outcomes = self._rounds.team.gather(size * kept if finite else None)
        self.tally.count(outcomes, size, seconds, overflow_expected=self._scaling.active)
        self.started = True
        if None in outcomes and isinstance(self._accumulator, InPlaceAccumulator):
            self._close_step(NOT_FINITE)
            self.started, kept = True, False
        return kept

    def wants_more(self, step: int) -> bool:
        rounds = self._rounds
        return rounds.team.lead(lambda: rounds.swarm.plainly_wants_more((step, WORK), self.tally.samples))

    def poll(self, step: int, reconcile: Callable[[], bool]) -> Update | Turn:
        """Wait until the step is decided, wants another batch (MORE), or this peer needs a download (OUTDATED)."""
        outcome = self._rounds.take_part(
            (step, WORK), lambda: self._offer(reconcile()), self.tally.samples, self.tally.pace
        )
        if outcome is Turn.MORE:
            return outcome
        if isinstance(outcome, Decision) and outcome.plan.report.terms == self.layout.terms:
            return self._read(outcome)
        if not isinstance(outcome, Turn):
            terms = outcome.terms if isinstance(outcome, Rejection) else outcome.plan.report.terms
            problem = f"this peer no longer trains what the swarm trains: {self.layout.difference(terms)}"
            if self.started:
                raise SwarmMismatchError(
                    f"At step {step}, {problem}. Nothing of it was averaged. "
                    "Make changes on every peer, from global_step or current_epoch."
                )
            # A peer that ran no batch may just have missed a change that training_step makes.
            log.warning(f"Swarm: at step {step}, {problem}. It takes over the swarm's state.")
        self._rounds.give_up_state()
        return Turn.OUTDATED

    def apply(self, update: Update, step: Callable[[Optimizer], None]) -> None:
        """Call `step` for each optimizer that any peer stepped, with the swarm's mean gradient in place."""
        report = update.decision.plan.report
        if update.decision.merged:
            self._packer.commit(self._accumulator.vector)
        self._packer.read_result(self._accumulator.vector)
        self._scaling.gradients_are_scaled = False
        for index, optimizer in enumerate(self.layout.optimizers):
            if weight := report.sums.get(str(index)):
                with self._accumulator.as_gradients(index, report.flags, self._target / weight):
                    step(optimizer)
        self._scaling.gradients_are_scaled = True
        self._close_step(None if update.decision.merged else REFUSED if update.decision.refused else LATE)

    def discard(self) -> None:
        self._packer.forget()
        self._close_step(OUTDATED)

    def _close_step(self, dropped_as: str | None) -> None:
        self.tally.close_step(dropped_as)
        self._accumulator.clear()
        self.means, self.calls, self._weights, self.started = Means(), [], {}, False

    def _offer(self, reconcile: bool) -> Offer:
        team, vector = self._rounds.team, self._accumulator.vector
        own = Report(
            terms=self.layout.terms,
            size=vector.numel(),
            dtype=cast(VectorType, str(vector.dtype).removeprefix("torch.")),
            flags=self._accumulator.flags + bytes([reconcile]),
            sums=self.means.sums() | self._weights,
            note=pack((read_rates(self.layout.optimizers), self.calls)),
        )
        reports = team.gather(own)
        for rank, report in enumerate(reports):
            if report.terms != own.terms:
                difference = self.layout.difference(report.terms).replace("in the swarm", f"on rank {rank}")
                raise SwarmMismatchError(f"The ranks of this peer disagree: {difference}. Make changes on every rank.")
        if self.tally.samples:  # Otherwise the vector is not read.
            self._accumulator.seal()
            team.move_to_leader(vector)
        if team.size > 1:
            own = merge({f"{rank:06}": report for rank, report in enumerate(reports)})[0]
        return self._packer.offer(replace(own, samples=self.tally.samples), vector if self.tally.samples else None)

    def _read(self, decision: Decision) -> Update:
        report = decision.plan.report
        rates, calls = unpack(report.note, tuple[Rates, list[Call]])
        if (difference := impose_rates(self.layout.optimizers, rates)) and not self._told_of_rates:
            self._told_of_rates = True
            log.warning(
                f"Swarm: at step {decision.plan.head.key[0]}, {difference}. This peer uses the swarm's values, so the "
                "model stays one. Give every peer the same schedule, limits and samples_per_epoch."
            )
        return Update(decision, read_means(report.sums), calls, bool(report.flags[-1]))
