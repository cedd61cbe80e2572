"""What one call of `fit` has before, and apart from, its connection to a swarm."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import rank_zero_warn

from lightning_swarm.config.options import Settings
from lightning_swarm.errors import SwarmError, printable
from lightning_swarm.patches import Patches
from lightning_swarm.runtime.watchdog import Watchdog
from lightning_swarm.strategy._internals import Loops
from lightning_swarm.training.algorithms.shared_weights import SharedWeights
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.data.stream import BatchStream, reseed
from lightning_swarm.training.memory import activations
from lightning_swarm.training.optim.tracker import Optimization
from lightning_swarm.training.replica.replica import Replica

CHECKPOINT_KEY = "lightning_swarm"
CHECKPOINT_FORMAT = 1


class Fit:
    stream: BatchStream

    def __init__(
        self, trainer: Trainer, settings: Settings, replica: Replica, clock: Clock, watchdog: Watchdog
    ) -> None:
        self.settings = settings
        self.replica = replica
        self.clock = clock
        self.loops = Loops(trainer)
        self.optimization = Optimization(self.loops, settings)
        self.shared = SharedWeights(trainer.lightning_module, vectors_on_host=settings.optimizer.offload_optimizer)
        self.patches = Patches()
        self.resumed = False
        self.has_data = False
        self.plateaus_due: set[str] = set()
        """The intervals whose ReduceLROnPlateau has its value, and has not stepped. Checkpoints fall in that gap."""
        self._resume_position = 0
        self._trainer = trainer
        self._watchdog = watchdog
        self._may_reorder = self.loops.may_reorder_data
        self._epoch_known = False
        self._order_seed: int | None = None
        self.patches.callback(self.optimization.close)
        self.patches.wrap(trainer.fit_loop, "setup_data", self._load_data)
        if replica.size == 1:
            self.loops.keep_samplers(self.patches)
        else:
            self.loops.keep_ranks_in_step(self.patches)
        if any(isinstance(callback, GradientAccumulationScheduler) for callback in self.loops.trainer.callbacks):
            raise SwarmError("A swarm step is always target_batch_size samples. Remove GradientAccumulationScheduler.")
        if trainer.accumulate_grad_batches != 1:
            rank_zero_warn(
                f"accumulate_grad_batches={trainer.accumulate_grad_batches} has no effect in a swarm, which "
                f"accumulates until it has target_batch_size={settings.target_batch_size} samples."
            )
            self.patches.set(trainer, "accumulate_grad_batches", 1)

    @property
    def finished(self) -> bool:
        limits = (self.clock.step, self._trainer.max_steps), (self.clock.epoch, self._trainer.max_epochs)
        return any(limit not in (None, -1) and value >= limit for value, limit in limits)

    def checkpoint_activations(self) -> None:
        model = self._trainer.lightning_module
        modules = activations.select(model, self.settings.memory.activation_checkpointing)
        for module in modules:
            self.patches.set(module, "forward", activations.checkpointed_forward(module))
        for module in model.modules() if modules else ():
            # A transformers model would otherwise append to its cache of keys again in the second pass.
            if getattr(getattr(module, "config", None), "use_cache", False):
                self.patches.set(module.config, "use_cache", False)

    def prepare(self) -> bool:
        """Return whether there is anything to train in a swarm. The trial steps of the LR finder stay local."""
        self._trainer.fit_loop.setup_data()
        if self.loops.finding_learning_rate or not self.has_data:
            return False
        self.loops.start_at(self.clock, in_epoch=False)
        self.optimization.plan.check()
        if self.loops.load_loader_states():
            self.stream.rewind()
        self.stream.resume_at(self._resume_position)
        return not self.finished and not self._trainer.should_stop

    def take_own_order(self) -> None:
        """For every peer but the one whose state the run began with, which so trains as it would alone."""
        if self._order_seed is None:
            self._order_seed = self.replica.on_rank_zero(lambda: secrets.randbits(62))
            reseed(self._order_seed + self.replica.rank)
            if self._may_reorder:
                self.stream.diverge(self._order_seed, self.patches)

    def follow_clock(self, clock: Mapping[str, Any]) -> bool:
        """Return whether epochs now have another length."""
        before = self.clock.steps_per_epoch
        vars(self.clock).update(asdict(Clock(**clock)))
        self.loops.set_epoch_length(self.clock.steps_per_epoch)
        return before != self.clock.steps_per_epoch

    def save(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = {
            "format": CHECKPOINT_FORMAT,
            "clock": asdict(self.clock),
            "data_position": self.stream.position if self.has_data else 0,
            "optimization": self.optimization.describe(),
            "plateau_steps": self._plateau_steps(),
        }
        if self.settings.algorithm:
            checkpoint[CHECKPOINT_KEY]["outer"] = self.shared.state_dict()

    def load_clock(self, checkpoint: Mapping[str, Any]) -> None:
        """Runs before `configure_optimizers`, which may ask how long the run is."""
        saved = checkpoint.get(CHECKPOINT_KEY)
        if saved is None:
            return
        if saved.get("format") != CHECKPOINT_FORMAT:
            raise SwarmError(
                f"This checkpoint has format {printable(saved.get('format'))}, and this version of lightning-swarm "
                f"reads format {CHECKPOINT_FORMAT}. Upgrade lightning-swarm."
            )
        vars(self.clock).update(saved["clock"])
        self._resume_position = saved["data_position"]
        if samples := self.settings.samples_per_epoch or self.clock.samples_per_epoch:
            self._set_epoch_length(samples)

    def load_optimization(self, checkpoint: dict[str, Any]) -> None:
        self.resumed = True
        if CHECKPOINT_KEY in checkpoint:
            self.loops.start_at(self.clock, in_epoch=False)
            self.optimization.restore(checkpoint[CHECKPOINT_KEY]["optimization"], checkpoint, reconfigure=False)
            if self.settings.algorithm and (outer := checkpoint[CHECKPOINT_KEY].get("outer")):
                self.shared.load_state_dict(outer)
            checkpoint["lr_schedulers"] = []  # Lightning would load them again, by position.
            for index, value in checkpoint[CHECKPOINT_KEY]["plateau_steps"]:
                scheduler = self._trainer.lr_scheduler_configs[index].scheduler
                self._trainer.lightning_module.lr_scheduler_step(scheduler, value)
        else:
            self.optimization.load_plain(checkpoint["optimizer_states"])
            plain = self.loops.clock_of_plain_checkpoint(self.settings.target_batch_size)
            self.clock.step, self.clock.epoch, self.clock.position = plain.step, plain.epoch, 0
            self.clock.samples = plain.samples

    def _plateau_steps(self) -> list[tuple[int, float]]:
        clock, metrics = self.clock, self._trainer.callback_metrics
        counts = {"step": clock.position or clock.steps_per_epoch or 0, "epoch": clock.epoch}
        return [
            (index, float(metrics[config.monitor]))
            for index, config in enumerate(self._trainer.lr_scheduler_configs)
            if config.reduce_on_plateau and config.interval in self.plateaus_due and config.monitor in metrics
            if counts[config.interval] % config.frequency == 0
        ]

    def _load_data(self, setup_data: Callable[[], None]) -> None:
        rank = f" on rank {self.replica.rank}" * (self.replica.size > 1)
        waiting = self._watchdog.waiting(
            f"a batch from the training loader{rank}", "Try the loader on its own, and with num_workers=0."
        )
        make_stream = partial(
            BatchStream, batch_size=self.settings.batch_size, first_pass=self.clock.epoch, waiting=waiting
        )
        with waiting:  # Lightning draws the first batch of an iterable dataset here.
            stream = self.loops.load_data(setup_data, make_stream)
        if stream is None:
            return
        self.stream, self.has_data = stream, True
        if self._order_seed is not None and self._may_reorder:
            stream.diverge(self._order_seed + self.clock.step, self.patches)
        if self._epoch_known:
            self.loops.set_epoch_length(self.clock.steps_per_epoch)
        else:
            self._set_epoch_length(self.settings.samples_per_epoch or stream.count_samples(self.replica.size))

    def _set_epoch_length(self, samples: int | None) -> None:
        if self._trainer.limit_train_batches:
            samples = self.replica.on_rank_zero(lambda: samples)
            self.clock.set_epoch_length(samples, self.settings.target_batch_size, self._trainer.limit_train_batches)
            self.loops.set_epoch_length(self.clock.steps_per_epoch)
            self._epoch_known = True
