"""DiLoCo: each peer steps on its own gradients, and every few steps all merge how far they have moved."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lightning_swarm.config.algorithms import DiLoCo
from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmError, log
from lightning_swarm.protocol.messages import Fingerprint, Report, Total
from lightning_swarm.protocol.reports import add_totals
from lightning_swarm.runtime.client import RoundStatus
from lightning_swarm.training.algorithms.exact import drop_reason
from lightning_swarm.training.algorithms.outer_step import OuterRates, choose_rates
from lightning_swarm.training.algorithms.overlapped import OverlappedAlgorithm
from lightning_swarm.training.algorithms.shared_weights import SharedWeights
from lightning_swarm.training.algorithms.update import StepOptimizer, Update, UpdateSettings
from lightning_swarm.training.gradients.accumulator import find_overflow
from lightning_swarm.training.gradients.batch_counter import LATE, NOT_FINITE, Work
from lightning_swarm.training.gradients.collector import GradientCollector
from lightning_swarm.training.gradients.encoder import VectorEncoder
from lightning_swarm.training.metrics.means import read_means
from lightning_swarm.training.optim.rates import Rates
from lightning_swarm.training.rounds import Decision, Rounds

MAX_DIVERGED_ROUNDS = 3


class DiLoCoAlgorithm(OverlappedAlgorithm):
    """Takes local steps, and merges the peers' pseudo-gradients into the shared weights with an outer step."""

    def __init__(
        self, rounds: Rounds, gradients: GradientCollector, settings: Settings, config: DiLoCo, shared: SharedWeights
    ) -> None:
        super().__init__(rounds, gradients, settings)
        rounds.on_early_merge(self._absorb)
        self._config = config
        self._shared = shared
        self._differences = VectorEncoder(rounds, config.compression or "none")
        self._metrics: dict[str, float] = {}
        self._drifted = False
        self._diverged_rounds = 0

    def leave(self) -> None:
        if self._pending:
            self._collect(wait=True)
        alone = self._rounds.alone
        self._counter.account(self._work, None if alone else LATE, quietly=True)
        self._begin_round()
        self._shared.settle(keep_own=alone)

    def discard(self) -> None:
        self._differences.reset()
        self._shared.settle()
        super().discard()

    def _begin_round(self) -> None:
        super()._begin_round()
        self._steps = 0
        self._fingerprints: list[Fingerprint] = []
        self._totals: dict[str, Total] = {}

    def _poll_overlapped(self, at_milestone: Callable[[], bool]) -> Update | RoundStatus:
        self._shared.track(parameter for each in self.layout.trained for parameter in each)
        self._encoder.reset()  # It served the warm-up.
        self.settled = False
        if self._pending:
            self._collect(wait=False)
        with self._rounds.serving():
            if status := self._check_quota(take_before=self._step):
                return status
        milestone = at_milestone()
        # A peer that brought nothing has time to spare, and would only run ahead.
        if self._pending and (milestone or self._ends_round or not self._pending.work.samples):
            self._collect(wait=True)
        if self._rounds.outdated:
            return RoundStatus.OUTDATED
        update = Update.of(self._own_report(milestone or (self._drifted and self._ends_round)))
        self._metrics |= update.metrics
        return replace(update, metrics=dict(self._metrics))

    def _apply_overlapped(self, update: Update, step: StepOptimizer) -> None:
        if update.report.samples:
            self._rounds.replica.install_result(self._vector)
            self._step_optimizers(update, step)
        self._end_step()
        self._steps += 1
        self._totals = add_totals([self._totals, update.report.metrics])
        self._fingerprints += update.report.fingerprints
        if update.report.reconcile or self._ends_round:
            drifted, self._drifted = self._drifted, False
            self._send_difference(update.report)
            self._collect(wait=update.report.reconcile)
            if update.report.reconcile and not self._rounds.outdated:
                self._shared.settle()
                self.settled, self._drifted = True, False  # Reconciling comes next, and removes any drift.
                if drifted:
                    self._shared.forget_velocity()

    @property
    def _ends_round(self) -> bool:
        return (self._step + 1 - self._first_step) % self._config.sync_every == 0

    @property
    def _unit(self) -> int:
        return self._config.sync_every * self._target

    def _send_difference(self, last: Report) -> None:
        covered, flags = self._shared.moved()
        self._differences.cover(covered)
        digest = self._shared.digest(covered)
        vector = self._shared.take_difference(covered, getattr(torch, last.dtype))
        self._diverged_rounds = self._diverged_rounds + 1 if find_overflow([vector], vector.device) else 0
        if self._diverged_rounds:
            self._recover_from_divergence()
        samples = self._work.samples
        report = Report(
            last.layout_signature,
            len(vector),
            last.dtype,
            samples=samples,
            included=flags,
            update_settings=UpdateSettings(UpdateSettings.of(last).rates, local_steps=self._steps).encode(),
            metrics=self._totals,
            digests=[digest],
            fingerprints=self._fingerprints,
        )
        weighted = vector.mul_(samples / self._unit) if samples else None
        self._submit(self._differences.encode(report, weighted, final=True))

    def _recover_from_divergence(self) -> None:
        if self._diverged_rounds >= MAX_DIVERGED_ROUNDS:
            raise SwarmError(
                f"This peer's weights have become not finite in {self._diverged_rounds} rounds in a row. "
                "Lower the learning rate or DiLoCo's sync_every, or set gradient_clip_val."
            )
        self._counter.account(self._work, NOT_FINITE)
        self._work, self._totals = Work(), {}
        self._shared.rebase(keep=0.0)
        for optimizer in self.layout.optimizers:
            optimizer.state.clear()

    def _collect(self, *, wait: bool) -> None:
        # The local optimizer may be a step ahead of the clock here, which does a joiner no harm.
        with self._rounds.serving():
            outcome = self._follow(wait=wait)
        if isinstance(outcome, Decision):
            self._absorb(outcome)
        elif outcome is RoundStatus.SKIPPED:
            self._close_submission(drop_reason(outcome))
            self._shared.rebase(keep=1.0)

    def _absorb(self, decision: Decision) -> None:
        """Peers that validate at other steps merge at those too, so the round may be one that this peer is not in."""
        report, step = decision.plan.report, decision.plan.head.key[0]
        own = self._pending if self._pending and self._pending.step == step else None
        parameters = (own.layout if own else self.layout).parameters.values()
        covered = [parameter for parameter, flag in zip(parameters, report.included, strict=False) if flag]
        if own and report.layout_signature != own.layout.signature:
            self._handle_layout_mismatch(step, own.layout, decision, saw_changes=own.saw_changes)
            return
        if report.size not in (0, sum(parameter.numel() for parameter in covered)):
            self._rounds.give_up_state()
            return
        agreed = UpdateSettings.of(report)
        outer = self._outer_rates(decision, agreed.local_steps)
        if own and decision.refused:
            self._differences.reset()
            outer = replace(outer, keep=0.0)
        if report.size:
            mean = self._shared.new_vector(covered, getattr(torch, report.dtype))
            self._differences.read_result(mean)
            self._shared.merge(covered, mean.mul_(self._unit / report.samples), outer)
        elif own:
            self._shared.rebase(outer.keep)
        self._drifted = any(report.digests)
        self._metrics |= read_means(report.metrics)
        if own:
            self._compare_rates(step, UpdateSettings.of(own.contribution.report).rates, agreed.rates)
            self._close_submission(drop_reason(decision))

    def _outer_rates(self, decision: Decision, steps: int) -> OuterRates:
        plan, config = decision.plan, self._config
        chosen = choose_rates(steps, plan.samples_by_member.values(), sparse=plan.report.codec == "sparse")
        given = {"lr": config.outer_lr, "momentum": config.outer_momentum}
        return replace(chosen, **{name: value for name, value in given.items() if value is not None})

    def _compare_rates(self, step: int, own: Rates, theirs: Rates) -> None:
        if own != theirs and not self._told_of_rates:
            self._told_of_rates = True
            log.warning(
                f"Swarm: at step {step}, this peer's learning rates differ from the swarm's. Merges keep the model "
                "one, but give every peer the same schedule, limits and samples_per_epoch."
            )
