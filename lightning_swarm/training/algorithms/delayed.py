"""Exact means, one step late: a step's gradient travels while the next step's batches run."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from lightning_swarm.protocol.messages import Report
from lightning_swarm.runtime.client import RoundStatus
from lightning_swarm.training.algorithms.exact import drop_reason
from lightning_swarm.training.algorithms.overlapped import OverlappedAlgorithm, Submission
from lightning_swarm.training.algorithms.update import StepOptimizer, Update, UpdateSettings
from lightning_swarm.training.gradients.batch_counter import OUTDATED, Work
from lightning_swarm.training.optim.rates import impose_rates, read_rates
from lightning_swarm.training.rounds import Decision


class DelayedAlgorithm(OverlappedAlgorithm):
    """Applies each mean gradient one step late, with its own step's rates, so members stay bit-identical."""

    _outcome: Decision | RoundStatus = RoundStatus.UNDECIDED
    """Of the pending submission. While it is a decision, the state lags behind the history, and is not served."""

    def discard(self) -> None:
        self._outcome = RoundStatus.UNDECIDED
        super().discard()

    def _poll_overlapped(self, at_milestone: Callable[[], bool]) -> Update | RoundStatus:
        with contextlib.nullcontext() if isinstance(self._outcome, Decision) else self._rounds.serving():
            if status := self._check_quota(take_before=self._step - 1):
                return status
        own = self._own_report(self._reconciles_after(self._step, at_milestone))
        if self._pending is None:  # A joiner may have the state from before the last step's round.
            nothing = self._contribution(
                Report(
                    own.layout_signature,
                    own.size,
                    own.dtype,
                    included=bytes(len(own.included)),
                    update_settings=own.update_settings,
                ),
                final=True,
            )
            self._pending = Submission(self._step - 1, nothing, self.layout, Work(), saw_changes=False)
        if (outcome := self._await_outcome()) is RoundStatus.OUTDATED:
            return outcome
        update = Update.of(own)
        if isinstance(outcome, Decision) and (metrics := Update.of(outcome.plan.report).metrics):
            return replace(update, metrics=metrics)
        return update

    def _apply_overlapped(self, update: Update, step: StepOptimizer) -> None:
        contribution = self._contribution(update.report, final=True)
        self._apply_outcome(step)
        self._end_step()
        self._submit(contribution)
        self._outcome, self.settled = self._follow(wait=False), update.report.reconcile
        if update.report.reconcile and self._await_outcome() is not RoundStatus.OUTDATED:
            self._apply_outcome(step)

    def _await_outcome(self) -> Decision | RoundStatus:
        if self._outcome is RoundStatus.UNDECIDED:
            with self._rounds.serving():
                self._outcome = self._follow(wait=True)
        return self._outcome

    def _apply_outcome(self, step: StepOptimizer) -> None:
        outcome, self._outcome = self._outcome, RoundStatus.UNDECIDED
        if isinstance(outcome, Decision) and outcome.plan.report.layout_signature != self.layout.signature:
            self._close_submission(OUTDATED)  # What is trained has changed since, on every peer.
            return
        if isinstance(outcome, Decision) and self._pending:
            optimizers, report = self.layout.optimizers, outcome.plan.report
            present = read_rates(optimizers)
            if self._pending.work.samples:  # So that only a difference from this peer's own rates is reported.
                impose_rates(optimizers, UpdateSettings.of(self._pending.contribution.report).rates)
                self._impose_rates(outcome)
            impose_rates(optimizers, UpdateSettings.of(report).rates)
            self._encoder.read_result(self._vector)
            self._step_optimizers(Update.of(report), step)
            impose_rates(optimizers, present)
        self._close_submission(drop_reason(outcome))
