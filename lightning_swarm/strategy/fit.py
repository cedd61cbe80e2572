"""Per-`fit()` state that needs no network: the data, the optimizers and the checkpoint to resume from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmError
from lightning_swarm.patches import Patches
from lightning_swarm.runtime.watchdog import Watchdog
from lightning_swarm.strategy._internals.loops import Loops
from lightning_swarm.strategy._internals.packages import package_of
from lightning_swarm.strategy._internals.takeover import take_over_fit
from lightning_swarm.strategy.loop import LightningLoop
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.data.source import DataSource
from lightning_swarm.training.replica.replica import Replica
from lightning_swarm.training.state.training_state import CHECKPOINT_KEY, TrainingState

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Fit:
    """Prepares one call of `Trainer.fit`, and saves and loads the swarm's part of its checkpoints."""

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        replica: Replica,
        clock: Clock,
        watchdog: Watchdog,
        train: Callable[[Callable[[], None]], None],
    ) -> None:
        """`train` runs in the place of the fit loop, whose `run` it is given."""
        pl, self.loops = package_of(trainer), Loops(trainer)
        if any(isinstance(each, pl.callbacks.GradientAccumulationScheduler) for each in self.loops.trainer.callbacks):
            raise SwarmError("A swarm step is always target_batch_size samples. Remove GradientAccumulationScheduler.")
        if trainer.accumulate_grad_batches != 1:
            pl.utilities.rank_zero_warn(
                f"accumulate_grad_batches={trainer.accumulate_grad_batches} has no effect in a swarm, which "
                f"accumulates until it has target_batch_size={settings.target_batch_size} samples."
            )
        self.loop = LightningLoop(self.loops)
        self.state = TrainingState(self.loop, settings, clock)
        self.data = DataSource(
            replica,
            clock,
            settings.batch_size,
            may_reorder=not self.loops.trainer.overfit_batches,
            only_distributed=not self.loops.may_replace_samplers,
        )
        self.patches = Patches()
        self.resumed = False
        self.plateaus_due: set[str] = set()
        """The intervals whose ReduceLROnPlateau has its value, and has not stepped. Checkpoints fall in that gap."""
        self._trainer = trainer
        self._settings = settings
        self._replica = replica
        self._clock = clock
        self._watchdog = watchdog
        self._epoch_known = False
        self.patches.callback(self.state.optimizers.close)
        self.patches.callback(self.data.close)
        take_over_fit(trainer, self.patches, load_data=self._load_data, train=train)
        if replica.size == 1:
            self.loops.keep_samplers(self.patches)
        else:
            self.loops.keep_ranks_in_step(self.patches)

    def prepare(self) -> bool:
        """Return whether there is anything to train in a swarm. The trial steps of the LR finder stay local."""
        self._trainer.fit_loop.setup_data()
        if self.loops.finding_learning_rate or not self.data.loaded:
            return False
        self.loops.start_at(self._clock, in_epoch=False)
        self.state.optimizers.plan.check()
        if self.loops.load_loader_states():
            self.data.stream.rewind()
        self.data.stream.resume_at(self.state.data_position)
        return not self.state.finished and not self._trainer.should_stop

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Add the swarm's entry to a checkpoint."""
        entry = self.state.checkpoint_entry(self.data.stream.position if self.data.loaded else 0)
        checkpoint[CHECKPOINT_KEY] = entry | {"plateau_steps": self._plateau_steps()}

    def load_clock(self, checkpoint: Mapping[str, Any]) -> None:
        """Load a checkpoint's clock. This precedes `configure_optimizers`, which may ask how long the run is."""
        if CHECKPOINT_KEY in checkpoint:
            self.state.load_clock(checkpoint[CHECKPOINT_KEY])
            if samples := self._settings.samples_per_epoch or self._clock.samples_per_epoch:
                self._set_epoch_length(samples)

    def load_optimizers(self, checkpoint: dict[str, Any]) -> None:
        """Load the optimizers and schedulers of a checkpoint of a swarm, or of plain Lightning."""
        self.resumed, clock = True, self._clock
        if CHECKPOINT_KEY in checkpoint:
            self.loops.start_at(clock, in_epoch=False)
            self.state.load_optimizers(checkpoint)
            checkpoint["lr_schedulers"] = []  # Lightning would load them again, by position.
            for index, value in checkpoint[CHECKPOINT_KEY]["plateau_steps"]:
                scheduler = self._trainer.lr_scheduler_configs[index].scheduler
                self._trainer.lightning_module.lr_scheduler_step(scheduler, value)
        else:
            self.state.optimizers.load_plain(checkpoint["optimizer_states"])
            plain = self.loops.clock_of_plain_checkpoint(self._settings.target_batch_size)
            clock.step, clock.epoch, clock.position, clock.samples = plain.step, plain.epoch, 0, plain.samples

    def _plateau_steps(self) -> list[tuple[int, float]]:
        clock, metrics = self._clock, self._trainer.callback_metrics
        counts = {"step": clock.position or clock.steps_per_epoch or 0, "epoch": clock.epoch}
        return [
            (index, float(metrics[config.monitor]))
            for index, config in enumerate(self._trainer.lr_scheduler_configs)
            if config.reduce_on_plateau and config.interval in self.plateaus_due and config.monitor in metrics
            if counts[config.interval] % config.frequency == 0
        ]

    def _load_data(self, setup_data: Callable[[], None]) -> None:
        with self.data.waiting(self._watchdog):  # Lightning draws the first batch of an iterable dataset here.
            stream = self.loops.load_data(setup_data, partial(self.data.open, self._watchdog))
        if stream is None:
            return
        if self._epoch_known:
            self.loops.set_epoch_length(self._clock.steps_per_epoch)
        else:
            self._set_epoch_length(self._settings.samples_per_epoch or stream.count_samples(self._replica.size))

    def _set_epoch_length(self, samples: int | None) -> None:
        if self._trainer.limit_train_batches:
            self.state.set_epoch_length(self._replica.on_rank_zero(lambda: samples))
            self.loops.set_epoch_length(self._clock.steps_per_epoch)
            self._epoch_known = True
