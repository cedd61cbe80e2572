"""The default algorithm: every step waits for the all-reduce of its gradient."""

from collections.abc import Callable
from typing import cast

from torch import Tensor

from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmMismatchError, log
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import WORK, Report, VectorType
from lightning_swarm.runtime.client import Rejection, RoundStatus
from lightning_swarm.training.algorithms.update import StepOptimizer, Update, UpdateSettings
from lightning_swarm.training.gradients.batch_counter import LATE, OUTDATED, REFUSED
from lightning_swarm.training.gradients.collector import GradientCollector
from lightning_swarm.training.gradients.encoder import VectorEncoder
from lightning_swarm.training.optim.layout import Layout
from lightning_swarm.training.optim.rates import impose_rates, read_rates
from lightning_swarm.training.rounds import Decision, Rounds


class ExactAlgorithm:
    """Applies the sample-weighted mean gradient of all members' batches. Its public methods are collectives."""

    def __init__(self, rounds: Rounds, gradients: GradientCollector, settings: Settings) -> None:
        self.settled = True
        """Whether this peer has the weights of the swarm's current step, and no round under way."""
        self._rounds = rounds
        self._gradients = gradients
        self._counter = gradients.counter
        self._target = settings.target_batch_size
        self._reconcile_every = settings.optimizer.average_state_every
        self._encoder = VectorEncoder(rounds, settings.grad_codec)
        self._told_of_rates = False

    @property
    def layout(self) -> Layout:
        """What is being trained."""
        return self._gradients.layout

    @property
    def _vector(self) -> Tensor:
        return self._gradients.accumulator.vector

    def wants_more(self, step: int) -> bool:
        """Whether the step plainly needs another batch. This waits for nothing. If False, `poll` has the answer."""
        rounds = self._rounds
        return rounds.replica.on_rank_zero(
            lambda: rounds.client.wants_more((step, WORK), self._gradients.expected_samples)
        )

    def poll(self, step: int, at_milestone: Callable[[], bool]) -> Update | RoundStatus:
        """Wait until the step is ready, wants another batch (MORE), or this peer needs a download (OUTDATED).

        `at_milestone` says whether peers must hold one state after this step, as for validation.
        """

        def contribution() -> Contribution:
            return self._contribution(self._report(self._reconciles_after(step, at_milestone)))

        self._gradients.await_batches()
        with self._rounds.serving():
            outcome = self._rounds.run_round((step, WORK), contribution, self._counter.samples, self._counter.pace)
        if outcome is RoundStatus.MORE:
            return outcome
        if not isinstance(outcome, Decision) or outcome.plan.report.layout_signature != self.layout.signature:
            return self._handle_layout_mismatch(step, self.layout, outcome, saw_changes=self._gradients.started)
        update = Update.of(outcome.plan.report)
        self._impose_rates(outcome)
        return update

    def apply(self, update: Update, step: StepOptimizer) -> bool:
        """Take the step. False if this peer has turned out to need a download."""
        decision = self._rounds.last_merge
        assert decision is not None
        if decision.merged:
            self._encoder.commit(self._vector)
        self._encoder.read_result(self._vector)
        self._step_optimizers(update, step)
        self._gradients.close_step(drop_reason(decision))
        return True

    def leave(self) -> None:
        """Finish what is under way, as an epoch or training ends."""

    def discard(self) -> None:
        """Drop all work in progress, as this peer is about to take over another state."""
        self._encoder.reset()
        self._gradients.close_step(OUTDATED)

    def _reconciles_after(self, step: int, at_milestone: Callable[[], bool]) -> bool:
        return (step + 1) % self._reconcile_every == 0 or at_milestone()

    def _step_optimizers(self, update: Update, step: StepOptimizer) -> None:
        """Call `step` for each optimizer that has a gradient, with the mean in place."""
        self._gradients.scaling.gradients_are_scaled = False
        for index, (optimizer, weight) in enumerate(zip(self.layout.optimizers, update.report.weights, strict=False)):
            if weight:
                with self._gradients.accumulator.as_gradients(index, update.report.included, self._target / weight):
                    step(optimizer, update)
        self._gradients.scaling.gradients_are_scaled = True

    def _report(self, reconcile: bool) -> Report:
        """Describe the open step for all ranks, and leave the sum of their gradients on rank 0."""
        replica, gradients, vector = self._rounds.replica, self._gradients, self._vector
        own = Report(
            layout_signature=self.layout.signature,
            size=vector.numel(),
            dtype=cast(VectorType, str(vector.dtype).removeprefix("torch.")),
            samples=self._counter.samples,
            weights=[gradients.optimizer_samples[index] for index in range(len(self.layout.optimizers))],
            included=gradients.accumulator.flags,
            update_settings=UpdateSettings(read_rates(self.layout.optimizers), gradients.calls).encode(),
            metrics=gradients.means.totals(),
            reconcile=reconcile,
            fingerprints=list(gradients.fingerprints),
        )
        return replica.flatten_gradients(gradients.accumulator, self.layout, own)

    def _contribution(self, report: Report, *, final: bool = False) -> Contribution:
        self._encoder.cover([parameter for each in self.layout.trained for parameter in each])
        return self._encoder.encode(report, self._vector if report.samples else None, final=final)

    def _impose_rates(self, decision: Decision) -> None:
        difference = impose_rates(self.layout.optimizers, UpdateSettings.of(decision.plan.report).rates)
        if difference and not self._told_of_rates:
            self._told_of_rates = True
            log.warning(
                f"Swarm: at step {decision.plan.head.key[0]}, {difference}. This peer uses the swarm's values, so the "
                "model stays one. Give every peer the same schedule, limits and samples_per_epoch."
            )

    def _handle_layout_mismatch(
        self, step: int, layout: Layout, outcome: Decision | Rejection | RoundStatus, *, saw_changes: bool
    ) -> RoundStatus:
        """This peer cannot follow a round. One that ran no batch may just have missed a change in training_step."""
        if not isinstance(outcome, RoundStatus):
            layout_signature = (
                outcome.layout_signature if isinstance(outcome, Rejection) else outcome.plan.report.layout_signature
            )
            problem = f"this peer no longer trains what the swarm trains: {layout.difference(layout_signature)}"
            if saw_changes:
                raise SwarmMismatchError(
                    f"At step {step}, {problem}. Nothing of it was averaged. "
                    "Make changes on every peer, from global_step or current_epoch."
                )
            log.warning(f"Swarm: at step {step}, {problem}. It takes over the swarm's state.")
        self._rounds.give_up_state()
        return RoundStatus.OUTDATED


def drop_reason(outcome: Decision | RoundStatus) -> str | None:
    """Return why the work that this peer brought to a round was dropped, if it was."""
    if not isinstance(outcome, Decision):
        return LATE
    return None if outcome.merged else REFUSED if outcome.refused else LATE
