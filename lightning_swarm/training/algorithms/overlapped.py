"""The base of the algorithms that overlap communication with training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from lightning_swarm.config.settings import Settings
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import WORK, Report
from lightning_swarm.runtime.client import Rejection, RoundStatus
from lightning_swarm.training.algorithms.exact import ExactAlgorithm
from lightning_swarm.training.algorithms.update import StepOptimizer, Update
from lightning_swarm.training.gradients.batch_counter import OUTDATED, Work
from lightning_swarm.training.gradients.collector import Call, GradientCollector
from lightning_swarm.training.optim.layout import Layout
from lightning_swarm.training.rounds import Decision, Rounds


@dataclass
class Submission:
    """This peer's part in the round under way."""

    step: int
    contribution: Contribution
    layout: Layout
    work: Work
    saw_changes: bool
    """Whether it ran a batch in each step of the round."""


class OverlappedAlgorithm(ExactAlgorithm, ABC):
    """Goes on training while a round is under way. The steps of a warm-up are exact."""

    def __init__(self, rounds: Rounds, gradients: GradientCollector, settings: Settings) -> None:
        super().__init__(rounds, gradients, settings)
        self._first_step = settings.algorithm.first_overlapped_step or 0
        self._step = -1
        self._pending: Submission | None = None
        self._last_calls: list[Call] = []
        self._is_new = True
        """Until this peer has run a batch, which shows its pace, what it logs and what it asks of schedulers."""
        self._arriving = True
        """Until a round has merged its work. It may be behind, and is not to blame for that."""
        self._begin_round()

    def wants_more(self, step: int) -> bool:
        return step < self._first_step and super().wants_more(step)

    def poll(self, step: int, at_milestone: Callable[[], bool]) -> Update | RoundStatus:
        self._step = step
        if step < self._first_step:
            return super().poll(step, at_milestone)
        self._is_new &= not self._gradients.started
        return self._poll_overlapped(at_milestone)

    def apply(self, update: Update, step: StepOptimizer) -> bool:
        if self._step < self._first_step:
            return super().apply(update, step)
        for optimizer in self.layout.optimizers:  # Or torch warns if the first step of a scheduler follows no update.
            vars(optimizer)["_opt_called"] = True
        self._due += self._quota
        self._saw_changes &= self._gradients.started
        self._apply_overlapped(update, step)
        return not self._rounds.outdated

    def discard(self) -> None:
        self._counter.account(self._work + (self._pending.work if self._pending else Work()), OUTDATED)
        self._pending, self.settled, self._arriving = None, True, True
        self._begin_round()
        super().discard()

    @abstractmethod
    def _poll_overlapped(self, at_milestone: Callable[[], bool]) -> Update | RoundStatus: ...

    @abstractmethod
    def _apply_overlapped(self, update: Update, step: StepOptimizer) -> None: ...

    def _begin_round(self) -> None:
        self._work, self._saw_changes = Work(), True
        # A quota is rarely a whole number of batches, so what one step has in excess counts for the next.
        self._due = self._quota = 0.0

    def _check_quota(self, take_before: int) -> RoundStatus | None:
        """None once this peer has done its part of the step."""
        quota = self._rounds.standing_quota(self._step, self._counter.pace, take_before)
        if isinstance(quota, RoundStatus):
            return quota
        hurried = self._step < quota.skip_to
        self._quota = 0.0 if hurried else quota.samples
        if self._is_new or (not hurried and self._lacks_samples()):
            return RoundStatus.MORE
        self._gradients.await_batches()  # A batch in flight may turn out not to count.
        return RoundStatus.MORE if not hurried and self._lacks_samples() else None

    def _lacks_samples(self) -> bool:
        return self._work.samples + self._gradients.expected_samples < self._due + self._quota - 1e-6

    def _own_report(self, reconcile: bool) -> Report:
        if self._gradients.started:
            self._last_calls = self._gradients.calls
        self._gradients.calls = self._last_calls  # A step without batches has to move the schedulers too.
        return self._report(reconcile)

    def _end_step(self) -> None:
        self._work += self._counter.hand_over()
        self._gradients.close_step(None)

    def _submit(self, contribution: Contribution) -> None:
        self._pending = Submission(self._step, contribution, self.layout, self._work, self._saw_changes)
        self._begin_round()

    def _follow(self, *, wait: bool) -> Decision | RoundStatus:
        """Contribute the pending submission if the swarm lacks it, and say what has become of its round."""
        pending = self._pending
        assert pending is not None
        outcome = self._rounds.run_round(
            (pending.step, WORK), lambda: pending.contribution, 0, self._counter.pace, wait=wait
        )
        if isinstance(outcome, Rejection) and outcome.layout_signature == pending.layout.signature:
            return self._handle_layout_mismatch(pending.step, pending.layout, RoundStatus.OUTDATED, saw_changes=False)
        if isinstance(outcome, Rejection) or (
            isinstance(outcome, Decision) and outcome.plan.report.layout_signature != pending.layout.signature
        ):
            return self._handle_layout_mismatch(pending.step, pending.layout, outcome, saw_changes=pending.saw_changes)
        return outcome

    def _close_submission(self, dropped_as: str | None) -> None:
        assert self._pending is not None
        self._counter.account(self._pending.work, dropped_as, quietly=self._arriving)
        self._arriving &= dropped_as is not None or not self._pending.work.samples
        self._pending = None
