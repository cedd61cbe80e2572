"""Driving the engine from a plain PyTorch loop, for the length of a `with` block."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmError
from lightning_swarm.patches import Patches
from lightning_swarm.runtime.watchdog import Watchdog
from lightning_swarm.training import wrappers
from lightning_swarm.training.algorithms.update import Update
from lightning_swarm.training.data.source import DataSource
from lightning_swarm.training.engine import Engine
from lightning_swarm.training.gradients.collector import BatchOutcome
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.memory import activations, estimate
from lightning_swarm.training.replica.launch import form_replica
from lightning_swarm.training.replica.replica import Replica
from lightning_swarm.training.state.training_state import TrainingState
from lightning_swarm.transport.auth.identity import Identity


class PlainRun:
    """The connected part of a `CollaborativeOptimizer`: draws batches, and steps optimizers and schedulers."""

    engine: Engine

    def __init__(
        self, model: Module, loop: TrainingLoop, state: TrainingState, settings: Settings, max_grad_norm: float | None
    ) -> None:
        """`model` is `loop.module` in its wrappers."""
        self._model = model
        self._loop = loop
        self._state = state
        self._settings = settings
        self._max_grad_norm = max_grad_norm
        self._patches = Patches()
        self._replica = Replica(next(loop.module.parameters()).device)
        self._loader: object = None
        self._batch_is_out = False
        self._scheduler_steps: dict[int, object] = {}

    @property
    def data_position(self) -> int:
        """The batches drawn in the current pass over the loader."""
        return self._data.stream.position if self._data.loaded else self._state.data_position

    def connect(self, identity: Identity, scaler: Any) -> None:
        """Bring the ranks together, join the swarm, and take over its state if that is further on."""
        self._watchdog = Watchdog(self._settings.network.wait_timeout)
        self._patches.callback(self._watchdog.stop)
        try:
            self._prepare()
            parts = self._loop, self._state, self._data, self._replica
            self.engine = Engine(*parts, self._settings, identity, scaler)
            self._patches.callback(self.engine.close)
            if scaler is not None:
                self._patches.set(scaler, "step", self.engine.stepper.refuse_local_step)
            self.engine.connect()
            if self.engine.rounds.outdated:
                self.engine.catch_up()
        except BaseException as error:
            self.close(error)
            raise

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yield the batches that the swarm wants from this peer, and take the steps that need none."""
        engine = self.engine
        self._skip_unused_batch()
        if loader is not self._loader:
            self._open(loader)
        engine.start()
        while not self._state.finished:
            if engine.rounds.outdated:
                engine.catch_up()
                continue
            engine.start_batch()
            if not engine.wants_batch():
                self._advance()
                continue
            batch = self._data.stream.next()
            self._batch_is_out, self._scheduler_steps = True, self._count_scheduler_steps()
            engine.begin_forward()
            yield batch
            self._check_schedulers()
            self._skip_unused_batch()

    def step(self, loss: Tensor | None) -> bool:
        """Add the gradients of the batch that is out to the step. Return whether the step has been taken."""
        if not self._batch_is_out:
            raise SwarmError("step() needs a new batch. Call it once for each batch that swarm.batches(loader) yields.")
        self._check_schedulers()
        stepper = self.engine.stepper
        stepper.take_up_changes()
        for optimizer in stepper.gradients.layout.optimizers:
            stepper.gradients.collect(optimizer)
        return self._finish_batch(BatchOutcome(loss=loss))

    def close(self, error: BaseException | None) -> None:
        """Leave the swarm. After an error, tell the other ranks its cause."""
        with self._patches:
            if error is None:
                self._state.data_position = self.data_position
                self.engine.stepper.algorithm.leave()
                self.engine.finish(run_is_over=self._state.finished)
                return
            self._watchdog.reprieve()
            estimate.explain_out_of_memory(
                error, self._loop.module, self._loop.optimizers, self._settings, self._replica.device
            )
            self._replica.announce_failure(error)

    def updating(self, update: Update) -> contextlib.AbstractContextManager[None]:
        """A plain loop has nothing to do around an update."""
        return contextlib.nullcontext()

    def step_optimizer(self, optimizer: Optimizer, update: Update) -> None:
        """Clip the swarm's mean gradient, and step on it."""
        if self._max_grad_norm is not None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self._max_grad_norm)
        self.engine.stepper.step_optimizer(optimizer)

    def _prepare(self) -> None:
        patches, settings = self._patches, self._settings
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            ranks_here = os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())
            one_machine = ranks_here or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
            self._replica = form_replica(
                lambda: None, self._watchdog, settings.network, self._replica.device, one_machine=one_machine
            )
            patches.callback(self._replica.close)
        self._data = DataSource(self._replica, self._state.clock, settings.batch_size, may_reorder=True)
        patches.callback(self._data.close)
        patches.callback(self._state.optimizers.close)
        self._state.optimizers.plan.check()
        wrappers.switch_off_ddp(self._model, patches)
        activations.apply(self._loop.module, settings.memory.activation_checkpointing, patches)
        if settings.optimizer.reuse_grad_buffers:  # `.grad` then holds the step's sum.
            for owner in {self._model, self._loop.module, *self._loop.optimizers}:
                patches.set(owner, "zero_grad", lambda *_, **__: None)

    def _open(self, loader: Iterable[Any]) -> None:
        length, first = None, self._loader is None
        with contextlib.suppress(TypeError):  # A DataLoader has `__len__` even if its dataset has none.
            length = len(loader) if isinstance(loader, Sized) else None
        if length == 0:
            raise SwarmError("The training loader has no batches. Check the dataset, its batch size and drop_last.")
        self._loader = loader
        stream = self._data.open(self._watchdog, [wrappers.unwrap_loader(loader)], None, length, lambda _: iter(loader))
        if first and not self.engine.stats.downloads:
            stream.resume_at(self._state.data_position)
            if self._state.clock.samples_per_epoch is None:
                samples = stream.count_samples(self._replica.size)
                self._state.set_epoch_length(self._replica.on_rank_zero(lambda: samples))

    def _skip_unused_batch(self) -> None:
        if self._batch_is_out:
            if self.engine.stepper.gradients.accumulator.has_new_gradients():
                raise SwarmError(
                    "A batch's backward pass was not followed by step(). Call it after every batch: the swarm "
                    "accumulates by itself, until it has target_batch_size samples."
                )
            self._finish_batch(BatchOutcome(skipped=True))

    def _finish_batch(self, outcome: BatchOutcome) -> bool:
        self._batch_is_out = False
        self.engine.stepper.finish_batch(outcome)
        return self._advance()

    def _advance(self) -> bool:
        self.engine.advance(self)
        if self.engine.stepper.stepped:
            self._state.optimizers.refresh()
            for config in self._loop.schedulers:
                if not config.reduce_on_plateau and (config.interval == "step" or not self._state.clock.position):
                    # torch would warn of the order of calls, as a wrapper around the optimizer never sees its step.
                    vars(config.scheduler.optimizer)["_opt_called"] = True
                    config.scheduler.step()
            self._state.optimizers.end_step()
            self.engine.end_step()
        self._scheduler_steps = self._count_scheduler_steps()
        return self.engine.stepper.stepped

    def _count_scheduler_steps(self) -> dict[int, object]:
        schedulers = (config.scheduler for config in self._loop.schedulers if not config.reduce_on_plateau)
        return {id(scheduler): getattr(scheduler, "last_epoch", None) for scheduler in schedulers}

    def _check_schedulers(self) -> None:
        if any(self._scheduler_steps.get(key, now) != now for key, now in self._count_scheduler_steps().items()):
            raise SwarmError("The loop has stepped a scheduler that the swarm steps. Remove the call of its step().")
