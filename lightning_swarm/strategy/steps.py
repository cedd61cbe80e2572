"""One swarm step inside Lightning's loop: local batches until the swarm has enough, then the shared update."""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.errors import SwarmError, log
from lightning_swarm.patches import Patches
from lightning_swarm.protocol.messages import tag
from lightning_swarm.runtime.client import Capture, RoundStatus
from lightning_swarm.strategy._internals import LoggedValues
from lightning_swarm.strategy.fit import Fit
from lightning_swarm.strategy.manual import DeferredCalls
from lightning_swarm.training.algorithms.delayed import DelayedAlgorithm
from lightning_swarm.training.algorithms.diloco import DiLoCoAlgorithm
from lightning_swarm.training.algorithms.exact import ExactAlgorithm, Recipe, Update
from lightning_swarm.training.gradients.collector import BatchOutcome, GradientCollector
from lightning_swarm.training.gradients.scaling import LossScaling
from lightning_swarm.training.metrics.means import LOSS
from lightning_swarm.training.optim.layout import Layout
from lightning_swarm.training.optim.offload import on_host
from lightning_swarm.training.rounds import Rounds
from lightning_swarm.training.state.reconcile import Reconciler
from lightning_swarm.training.state.snapshots import callback_models

Outputs = dict[str, Any]


class Steps:
    def __init__(self, fit: Fit, rounds: Rounds, capture: Capture, patches: Patches) -> None:
        trainer, settings = fit.loops.trainer, fit.settings
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scaling = LossScaling(scaler, trainer.strategy.root_device)
        self._automatic = trainer.lightning_module.automatic_optimization
        if settings.optimizer.reuse_grad_buffers and not self._automatic:
            raise SwarmError(
                "reuse_grad_buffers cannot work with manual optimization, where zero_grad would clear the sum."
            )
        self.reconciler = Reconciler(trainer.lightning_module, rounds, settings.state_codec)
        self.gradients = GradientCollector(
            fit.replica,
            scaling,
            settings.target_batch_size,
            in_place=settings.optimizer.reuse_grad_buffers,
            on_overflow=self.reconciler.rescue_buffers,
        )
        self.optimizer = _make_optimizer(fit, rounds, self.gradients)
        self.logged = LoggedValues(trainer, patches)
        self.stepped = True
        """False from the first batch of a step until its update."""
        self._fit = fit
        self._trainer = trainer
        self._rounds = rounds
        self._capture = capture
        rounds.capture = self._capture_between_batches
        self._deferred = DeferredCalls(trainer)
        self._applying = False
        self._batch_began = 0.0
        self._guards = patches.enter_context(contextlib.ExitStack())
        patches.callback(self._deferred.release)
        patches.callback(self.gradients.release)
        patches.set(trainer.precision_plugin, "optimizer_step", self._optimizer_step)
        patches.set(trainer.precision_plugin, "clip_gradients", self._clip_gradients)
        patches.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        if scaling.active:
            patches.set(scaler, "unscale_", scaling.unscale)

    def begin_batch(self) -> None:
        self.stepped = False
        self._batch_began = time.perf_counter()

    def abandon(self) -> None:
        self._deferred.release()
        self.optimizer.discard()

    def agreed_weights(self) -> contextlib.AbstractContextManager[None]:
        """For validation and checkpoints. A lone peer has nobody to agree with, and its own weights are newer."""
        return contextlib.nullcontext() if self._rounds.alone else self._fit.shared.in_module()

    def optimize(self, train: Callable[[], Outputs]) -> Outputs:
        """Stands in for Lightning's handling of a batch. `train` runs `training_step` and its backward pass."""
        optimization, outputs = self._fit.optimization, None
        status: Update | RoundStatus = RoundStatus.MORE
        if not self.gradients.started:
            self._use(optimization.begin_step())
            asked = time.perf_counter()
            status = self._poll()
            self._batch_began += time.perf_counter() - asked
        if status is RoundStatus.MORE:
            outputs = self._train(train)
            self._use(optimization.absorb_repeats())
            if self.optimizer.wants_more(self._fit.clock.step):
                return outputs
            with optimization.as_at_last_refresh():
                status = self._poll()
        if isinstance(status, Update):
            with optimization.as_at_last_refresh():
                self._apply(status)
            if self.stepped:
                self._finish(status)
            if outputs is None and LOSS in status.metrics:
                outputs = {"loss": self._loss(status)}
        return outputs or {}

    def _use(self, layout: Layout) -> None:
        if layout is not getattr(self.gradients, "layout", None):
            self.gradients.use(layout)
            self._guards.close()
            for optimizer in layout.optimizers:
                self._guards.enter_context(optimizer.register_step_pre_hook(self._refuse_local_step))

    def _train(self, train: Callable[[], Outputs]) -> Outputs:
        gradients = self.gradients
        if not self._automatic:
            self._deferred.hold_schedulers()
        with self._fit.optimization.as_at_last_refresh():
            gradients.begin_batch(self._fit.stream.size)
            outputs = train()
            if self._automatic and not gradients.started:
                self._use(self._fit.optimization.begin_step())  # training_step may have made a change itself.
            skipped = self._automatic and not outputs
            if self._automatic and not skipped:
                gradients.collect(gradients.layout.optimizers[0])
            values = list(self.logged.take_step_values())
            if isinstance(loss := outputs.get("loss"), Tensor) and loss.numel() == 1:
                values.append((LOSS, loss.detach() if loss.requires_grad else loss, True))
            outcome = BatchOutcome(skipped=skipped, values=values, calls=list(self._deferred.calls))
            gradients.finish_batch(outcome, lambda: time.perf_counter() - self._batch_began)
        return outputs

    def _poll(self) -> Update | RoundStatus:
        return self.optimizer.poll(self._fit.clock.step, self.at_milestone)

    def at_milestone(self) -> bool:
        """Whether peers must hold one state after the open step."""
        clock = self._fit.clock
        ends_run = clock.step + 1 == self._trainer.max_steps
        return ends_run or clock.in_last_step_of_epoch or self._fit.loops.validates_after(clock)

    def _capture_between_batches(self, have: Collection[bytes]) -> list[np.ndarray]:
        with self._deferred.released():
            return self._capture(have)

    def _apply(self, update: Update) -> None:
        fit = self._fit
        self._deferred.release()
        self.logged.set_step_values({name: value for name, value in update.metrics.items() if name != LOSS})
        self.stepped = self._applying = True
        try:
            if self._automatic:
                fit.loops.zero_grad(self.optimizer.layout.optimizers[0])
            self.stepped = self.optimizer.apply(update, self._step)
        finally:
            self._applying = False
        fit.optimization.bindings.accept_rates()
        self._deferred.step_schedulers(update.calls)

    def _step(self, optimizer: Optimizer, update: Update) -> None:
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

        self._fit.loops.call_optimizer_step_hook(closure)

    def _finish(self, update: Update) -> None:
        fit, rounds, before = self._fit, self._rounds, self._fit.clock.samples
        plan = rounds.last_merge.plan if rounds.last_merge else None
        fit.clock.tick(plan.head.samples if plan else before)
        fit.loops.set_global_step(fit.clock.step)
        if update.reconcile:
            self.reconciler.reconcile(
                fit.clock.step, self.gradients.counter.merged_samples, callback_models(self._trainer)
            )
        if fit.settings.verbose and rounds.replica.rank == 0 and plan and plan.head.samples != before:
            log.info(
                f"Swarm: step {plan.head.steps}, {plan.report.samples} samples from {len(plan.sources)} peers, "
                f"{plan.samples_by_member.get(tag(rounds.swarm.name), 0)} of them from this one."
            )

    def _loss(self, update: Update) -> Tensor:
        return torch.tensor(update.metrics.get(LOSS, torch.nan), device=self._trainer.strategy.root_device)

    def _optimizer_step(self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        if self._applying:  # The mean gradient is unscaled, and needs no GradScaler.
            closure = self._fit.loops.followed_by_hooks_and_clipping(closure, optimizer)
            if not self._fit.settings.optimizer.offload_optimizer:
                return optimizer.step(closure=closure, **kwargs)
            loss = closure()
            with on_host(optimizer, for_update=True):
                return optimizer.step(closure=lambda: loss, **kwargs)
        if self._automatic or self.stepped:
            self._refuse_local_step(optimizer)
        result = closure()
        self.gradients.collect(optimizer)
        return result

    def _clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        if self._applying or self._automatic:  # The base class has no objection to fused optimizers.
            Precision.clip_gradients(self._trainer.precision_plugin, optimizer, clip_val, gradient_clip_algorithm)
        else:
            self._deferred.note_clipping(optimizer, clip_val, gradient_clip_algorithm)

    def _refuse_local_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._applying:
            raise SwarmError(
                f"{type(optimizer).__name__}.step() was called directly, which would move this peer's weights alone. "
                "In manual optimization, call it in training_step on what self.optimizers() returns, without "
                "use_pl_optimizer=False."
            )

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self.gradients.started:
            self._fit.optimization.refresh()
        with self._fit.optimization.as_at_last_refresh(), self._deferred.released(), self.agreed_weights():
            save(*args, **kwargs)


def _make_optimizer(fit: Fit, rounds: Rounds, gradients: GradientCollector) -> ExactAlgorithm:
    settings = fit.settings
    recipe = Recipe(
        target_batch_size=settings.target_batch_size,
        codec=settings.grad_codec,
        reconcile_every=settings.optimizer.average_state_every,
    )
    if settings.algorithm:
        return DiLoCoAlgorithm(rounds, gradients, recipe, settings.algorithm.recipe, fit.shared)
    if settings.optimizer.delayed:
        return DelayedAlgorithm(rounds, gradients, recipe, first_step=0)
    return ExactAlgorithm(rounds, gradients, recipe)
