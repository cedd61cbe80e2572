"""Feeding a run's batches and steps to the checks that explain it."""

from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import log
from lightning_swarm.protocol.messages import tag
from lightning_swarm.training.data.source import DataSource
from lightning_swarm.training.diagnostics.advice import Adviser
from lightning_swarm.training.diagnostics.diagnoses import Diagnoses
from lightning_swarm.training.diagnostics.duplicates import Duplicates
from lightning_swarm.training.diagnostics.outlook import Outlook
from lightning_swarm.training.diagnostics.stats import StatsCollector
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.rounds import Decision, Rounds
from lightning_swarm.training.state.training_state import TrainingState
from lightning_swarm.training.stepper import Stepper


class Diagnostics:
    """Tells the user what the run has ahead of it, and what holds it back. It exists on rank 0 only."""

    def __init__(
        self,
        loop: TrainingLoop,
        state: TrainingState,
        data: DataSource,
        rounds: Rounds,
        stepper: Stepper,
        stats: StatsCollector,
        settings: Settings,
    ) -> None:
        target, ranks = settings.target_batch_size, rounds.replica.size
        self._clock = state.clock
        self._rounds = rounds
        self._stepper = stepper
        self._gradients = stepper.gradients
        self._stats = stats
        self._verbose = settings.verbose
        self._outlook = Outlook(loop, state, target, ranks)
        self._diagnoses = Diagnoses(state.clock, stepper.gradients, target, ranks)
        self._duplicates = Duplicates(state.clock, data, target, ranks)
        self._adviser = Adviser(settings, lambda: rounds.client.status)

    def jumped(self) -> None:
        """Note that the peer has taken over another state, so that no measurement spans that."""
        for part in (self._outlook, self._diagnoses, self._adviser):
            part.jumped()

    def begin_step(self) -> None:
        """Start measuring a step."""
        if self._stats.peers > 1:
            self._adviser.begin_step(self._clock.step, at_milestone=self._stepper.at_milestone())

    def end_step(self) -> None:
        """Stop measuring a step."""
        self._adviser.end_step()

    def before_batch(self) -> None:
        """Look at the batch that is about to run."""
        self._duplicates.before_batch(self._gradients.fingerprints, self._rounds.peers)

    def after_batch(self, *, merged: bool) -> None:
        """Run the checks that are due. `merged` says that the batch ended a step with which a merge came in."""
        stepped = self._stepper.stepped
        self._diagnoses.after_batch()
        if not self._outlook.told:
            self._outlook.after_batch(self._gradients.counter.pace, stepped=stepped)
        if not stepped:
            return
        groups = (group for optimizer in self._gradients.layout.optimizers for group in optimizer.param_groups)
        # An optimizer that chooses its own rate has none in its groups.
        rate = max((1.0 if group.get("lr") is None else float(group["lr"]) for group in groups), default=1.0)
        self._outlook.after_step(rate)
        self._diagnoses.after_step(rate)
        if merged and self._rounds.last_merge:
            self._after_merge(self._rounds.last_merge, rate)

    def _after_merge(self, merge: Decision, rate: float) -> None:
        client, plan = self._rounds.client, merge.plan
        company = self._rounds.peers > 1 and not client.status.resting
        self._diagnoses.after_merge(self._stats.at_last_merge, self._rounds.peers if company else 1, rate)
        if company:
            self._duplicates.after_merge(plan.report.fingerprints)
        if self._verbose:
            log.info(
                f"Swarm: step {plan.head.steps}, {plan.report.samples} samples from {len(plan.sources)} peers, "
                f"{plan.samples_by_member.get(tag(client.name), 0)} of them from this one."
            )
