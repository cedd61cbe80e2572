"""One swarm step: local batches until the swarm has enough samples, and then the shared update."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, Protocol

from torch.optim import Optimizer

from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmError
from lightning_swarm.runtime.client import RoundStatus
from lightning_swarm.training.algorithms.choice import make_algorithm
from lightning_swarm.training.algorithms.update import Update
from lightning_swarm.training.gradients.collector import BatchOutcome, GradientCollector
from lightning_swarm.training.gradients.scaling import LossScaling
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.optim.layout import Layout
from lightning_swarm.training.optim.offload import on_host
from lightning_swarm.training.rounds import Rounds
from lightning_swarm.training.state.reconcile import Reconciler
from lightning_swarm.training.state.training_state import TrainingState


class Updater(Protocol):
    """How a training loop applies the swarm's mean gradient."""

    def updating(self, update: Update) -> contextlib.AbstractContextManager[None]:
        """Return a context around the steps of all optimizers."""

    def step_optimizer(self, optimizer: Optimizer, update: Update) -> None:
        """Clip the gradient that the parameters hold, if need be, and call `Stepper.step_optimizer`."""


class Stepper:
    """Leads a loop through a step. For each batch, the loop calls the public methods in the order of this class."""

    def __init__(
        self, loop: TrainingLoop, state: TrainingState, rounds: Rounds, scaling: LossScaling, settings: Settings
    ) -> None:
        self.reconciler = Reconciler(loop.module, rounds, settings.state_codec)
        self.gradients = GradientCollector(
            rounds.replica,
            scaling,
            settings.target_batch_size,
            in_place=settings.optimizer.reuse_grad_buffers,
            on_overflow=self.reconciler.rescue_buffers,
        )
        self.algorithm = make_algorithm(rounds, self.gradients, settings, state.shared)
        self.stepped = True
        """False from the first batch of a step until its update."""
        self.applying = False
        """Whether the parameters hold the swarm's mean gradient, and optimizers may step."""
        self._loop = loop
        self._clock = state.clock
        self._optimizers = state.optimizers
        self._rounds = rounds
        self._offload = settings.optimizer.offload_optimizer
        self._layout: Layout | None = None
        self._status: Update | RoundStatus = RoundStatus.MORE
        self._batch_began = 0.0
        self._guards = contextlib.ExitStack()

    def start_batch(self) -> None:
        """Make the planned changes that are due, and start timing a batch. Call this before loading it."""
        if not self.gradients.started:
            self._optimizers.make_due_changes(self._clock)
        self.stepped = False
        self._batch_began = time.perf_counter()

    def wants_batch(self) -> bool:
        """Whether the step needs this peer to run a batch. If not, go on with `advance`."""
        self._status = RoundStatus.MORE
        if not self.gradients.started:
            self.take_up_changes()
            asked = time.perf_counter()
            self._status = self._poll()
            self._batch_began += time.perf_counter() - asked
        return self._status is RoundStatus.MORE

    def take_up_changes(self) -> None:
        """Adopt what the user has changed in the optimizers, unless the step has gradients already."""
        if not self.gradients.started:
            self._use(self._optimizers.begin_step())

    def finish_batch(self, outcome: BatchOutcome) -> None:
        """Add the gradients that were given to `gradients.collect` to the step."""
        self.gradients.finish_batch(outcome, lambda: time.perf_counter() - self._batch_began)

    def advance(self, updater: Updater) -> Update | None:
        """Take the step if the swarm has enough samples, and return its update. `stepped` says if it succeeded."""
        if self._status is RoundStatus.MORE:
            self._use(self._optimizers.absorb_repeats())
            if self.algorithm.wants_more(self._clock.step):
                return None
            with self._optimizers.as_at_last_refresh():
                self._status = self._poll()
        update, self._status = self._status, RoundStatus.MORE
        if not isinstance(update, Update):
            return None
        with self._optimizers.as_at_last_refresh():
            self._apply(update, updater)
        if self.stepped:
            self._close(update)
        return update

    def step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Call `optimizer.step` during an update, on the host if its state is there."""
        if not self._offload:
            return optimizer.step(closure=closure, **kwargs) if closure else optimizer.step(**kwargs)
        loss: Any = closure() if closure else None
        with on_host(optimizer, for_update=True):
            return optimizer.step(closure=lambda: loss, **kwargs)

    def at_milestone(self) -> bool:
        """Whether peers must hold one state after the open step, as for validation or at the end."""
        clock, loop = self._clock, self._loop
        return clock.step + 1 == loop.max_steps or clock.in_last_step_of_epoch or loop.validates_after(clock)

    def refuse_local_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Raise unless an update is being applied."""
        if not self.applying:
            raise SwarmError(
                f"{type(optimizer).__name__}.step() was called directly, which would move this peer's weights alone. "
                + self._loop.how_to_step
            )

    def close(self) -> None:
        """Leave the optimizers and the parameters as they were."""
        self.gradients.release()
        self._guards.close()

    def _use(self, layout: Layout) -> None:
        if layout is not self._layout:
            self._layout = layout
            self.gradients.use(layout)
            self._guards.close()
            for optimizer in layout.optimizers:
                self._guards.enter_context(optimizer.register_step_pre_hook(self.refuse_local_step))

    def _poll(self) -> Update | RoundStatus:
        return self.algorithm.poll(self._clock.step, self.at_milestone)

    def _apply(self, update: Update, updater: Updater) -> None:
        self.stepped = self.applying = True
        with updater.updating(update):
            try:
                self.stepped = self.algorithm.apply(update, updater.step_optimizer)
            finally:
                self.applying = False
            self._optimizers.bindings.accept_rates()

    def _close(self, update: Update) -> None:
        merge = self._rounds.last_merge
        self._clock.tick(merge.plan.head.samples if merge else self._clock.samples)
        if update.report.reconcile:
            merged_samples = self.gradients.counter.merged_samples
            self.reconciler.reconcile(self._clock.step, merged_samples, self._loop.derived_models())
