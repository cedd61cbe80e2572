"""Running a batch and applying an update through Lightning's hooks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.errors import SwarmError
from lightning_swarm.patches import Patches
from lightning_swarm.strategy._internals.deferred import DeferredCalls, clip_gradients
from lightning_swarm.strategy._internals.logged import LoggedValues
from lightning_swarm.strategy._internals.loops import Loops
from lightning_swarm.strategy._internals.takeover import take_over_updates
from lightning_swarm.training.algorithms.update import Update
from lightning_swarm.training.engine import Engine
from lightning_swarm.training.gradients.collector import BatchOutcome
from lightning_swarm.training.metrics.means import LOSS
from lightning_swarm.training.state.training_state import TrainingState

Outputs = dict[str, Any]


class LightningSteps:
    """Stands in for Lightning's optimization loops and for its precision plugin's step."""

    def __init__(
        self, loops: Loops, deferred: DeferredCalls, state: TrainingState, engine: Engine, patches: Patches
    ) -> None:
        self._trainer = trainer = loops.trainer
        self._automatic = trainer.lightning_module.automatic_optimization
        self._loops = loops
        self._deferred = deferred
        self._state = state
        self._engine = engine
        self._stepper = engine.stepper
        self._gradients = engine.stepper.gradients
        self.logged = LoggedValues(trainer, patches)
        patches.callback(deferred.release)
        take_over_updates(
            trainer,
            patches,
            optimizer_step=self._optimizer_step,
            clip_gradients=self._clip_gradients,
            save_checkpoint=self._save_checkpoint,
        )

    def optimize(self, train: Callable[[], Outputs]) -> Outputs:
        """Handle a batch. `train` runs `training_step` and its backward pass, and is called if the step needs that."""
        outputs = self._train(train) if self._engine.wants_batch() else None
        update = self._engine.advance(self)
        if self._stepper.stepped:
            self._loops.set_global_step(self._state.clock.step)
        if outputs is None and update and LOSS in update.metrics:
            outputs = {"loss": self._loss(update)}
        return outputs or {}

    @contextlib.contextmanager
    def updating(self, update: Update) -> Iterator[None]:
        """Show hooks the swarm's logged values, and afterwards step the schedulers of manual optimization."""
        self._deferred.release()
        self.logged.set_step_values({name: value for name, value in update.metrics.items() if name != LOSS})
        if self._automatic:
            self._loops.zero_grad(self._gradients.layout.optimizers[0])
        yield
        self._deferred.step_schedulers(update.calls)

    def step_optimizer(self, optimizer: Optimizer, update: Update) -> None:
        """Step on the swarm's mean gradient, with the hooks and the clipping of plain Lightning."""
        if not self._automatic:
            clip = self._deferred.clipping(update.calls, optimizer)
            self._optimizer_step(optimizer, self._trainer.lightning_module, clip)
            return
        losses = [self._loss(update)]

        def closure() -> Tensor:
            if not losses:
                raise SwarmError(
                    f"{type(optimizer).__name__} evaluates the loss twice in one step, which a swarm cannot do: "
                    "the gradient comes from all peers' batches. Use an optimizer that calls its closure once."
                )
            return losses.pop()

        self._loops.call_optimizer_step_hook(closure)

    def _train(self, train: Callable[[], Outputs]) -> Outputs:
        if not self._automatic:
            self._deferred.hold_schedulers()
        with self._state.optimizers.as_at_last_refresh():
            self._engine.begin_forward()
            outputs = train()
            if self._automatic:
                self._stepper.take_up_changes()  # training_step may have made one itself.
                if outputs:
                    self._gradients.collect(self._gradients.layout.optimizers[0])
            outcome = BatchOutcome(
                skipped=self._automatic and not outputs,
                loss=outputs.get("loss"),
                values=list(self.logged.take_step_values()),
                calls=list(self._deferred.calls),
            )
            self._stepper.finish_batch(outcome)
        return outputs

    def _loss(self, update: Update) -> Tensor:
        return torch.tensor(update.metrics.get(LOSS, torch.nan), device=self._trainer.strategy.root_device)

    def _optimizer_step(self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        if self._stepper.applying:  # The mean gradient is unscaled, and needs no GradScaler.
            closure = self._loops.followed_by_hooks_and_clipping(closure, optimizer)
            return self._stepper.step_optimizer(optimizer, closure, **kwargs)
        if self._automatic or self._stepper.stepped:
            self._stepper.refuse_local_step(optimizer)
        result = closure()
        self._gradients.collect(optimizer)
        return result

    def _clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        if self._stepper.applying or self._automatic:
            clip_gradients(self._trainer, optimizer, clip_val, gradient_clip_algorithm)
        else:
            self._deferred.note_clipping(optimizer, clip_val, gradient_clip_algorithm)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._engine.saving():
            save(*args, **kwargs)
