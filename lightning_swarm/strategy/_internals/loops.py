"""Lightning's loops: their counters, their data and their optimizer hooks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from packaging.version import Version
from torch import Tensor
from torch.nn import SyncBatchNorm
from torch.optim import Optimizer

from lightning_swarm.errors import SwarmError
from lightning_swarm.patches import Patches, overwrite
from lightning_swarm.strategy._internals.packages import instantiate, package_of
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.data.stream import BatchStream

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.utilities import CombinedLoader
else:
    _DataFetcher = object


class _StreamFetcher(_DataFetcher):
    """A mixin for Lightning's fetcher that never runs out, and prefetches nothing that an epoch's end would lose."""

    def __init__(self, stream: BatchStream, loader: CombinedLoader) -> None:
        super().__init__()
        self._stream = stream
        self._loader = loader

    def __iter__(self) -> _StreamFetcher:
        return self

    def __next__(self) -> tuple[Any, int, int]:
        self._start_profiler()
        try:
            return self._stream.next(), 0, 0
        finally:
            self._stop_profiler()

    def teardown(self) -> None:
        self._loader.reset()


class Loops:
    """Reads and sets the private state of a Trainer's fit loop."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer  # The Trainer gains many attributes that its class does not declare.
        self._pl = package_of(trainer)
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self._silence = Patches()

    @property
    def finding_learning_rate(self) -> bool:
        """Whether the LR finder is running its trial steps."""
        return any(isinstance(callback, self._pl.tuner.lr_finder._LRCallback) for callback in self.trainer.callbacks)

    @property
    def in_training_step(self) -> bool:
        """Whether the module's `training_step` is running."""
        return self.trainer.lightning_module._current_fx_name == "training_step"

    def syncs_batchnorm(self) -> bool:
        """Return whether the user has asked for SyncBatchNorm, by the Trainer's flag or in the model."""
        in_model = any(isinstance(each, SyncBatchNorm) for each in self.trainer.lightning_module.modules())
        return in_model or self.trainer.strategy._layer_sync is not None

    def keep_samplers(self, patches: Patches) -> None:
        """Keep Lightning from adding a `DistributedSampler`, which one rank has no use for."""
        patches.set(self.trainer._accelerator_connector, "use_distributed_sampler", False)

    def keep_ranks_in_step(self, patches: Patches) -> None:
        """Remove the collectives that Lightning makes on one rank alone, and its ban on returning None."""
        signals, automatic = self.trainer._signal_connector, self._epoch.automatic_optimization

        def training_step(kwargs: dict[str, Any]) -> Any:
            output = self._pl.trainer.call._call_strategy_hook(self.trainer, "training_step", *kwargs.values())
            return self._pl.loops.optimization.automatic.ClosureResult.from_training_step_output(output)

        patches.set(automatic, "_training_step", training_step)
        patches.set(signals, "_sigterm_notifier_fn", lambda *_: overwrite(signals, received_sigterm=True))
        if Version(self._pl.__version__) >= Version("2.5.2"):
            patches.set(self._epoch, "_broadcast_sigterm_tensor", lambda: None)

    @property
    def may_replace_samplers(self) -> bool:
        """The Trainer's `use_distributed_sampler`."""
        return self.trainer._accelerator_connector.use_distributed_sampler

    def load_data(self, setup_data: Callable[[], None], make_stream: Callable[..., BatchStream]) -> BatchStream | None:
        """Run Lightning's `setup_data`. If it has made new loaders, draw from a stream over them, and return that."""
        if self.finding_learning_rate:
            if isinstance(self._fit._data_fetcher, _StreamFetcher):
                self._fit._combined_loader = None
            setup_data()
            return None
        with Patches() as patches:  # These count steps, so they must not be held against the number of batches.
            if self.trainer.limit_train_batches:
                patches.set(self.trainer, "limit_train_batches", 1.0)
            if not self._validates_by_time:
                patches.set(self.trainer, "val_check_interval", 1.0)
            patches.set(self.trainer, "log_every_n_steps", 0)
            try:
                setup_data()
            except BaseException:
                self._fit._data_fetcher = None  # Tearing down a half-made one would raise, and hide the cause.
                raise
        source, loader = self._fit._data_fetcher, self._fit._combined_loader
        if source is None or loader is None or isinstance(source, _StreamFetcher):
            return None
        if isinstance(source, self._pl.loops.fetchers._DataLoaderIterDataFetcher):
            raise SwarmError("A swarm has to count the samples of each batch. Let training_step take `batch`.")
        if self._fit.max_batches == 0:
            raise SwarmError("The training loader has no batches. Check the dataset, its batch size and drop_last.")

        def restart(new_workers: bool) -> Iterator[Any]:
            if new_workers:
                loader.reset()
            return (batch for batch, *_ in source)

        first = (batch for batch, *_ in iter(source.__next__, None))
        stream = make_stream(loader.flattened, first, source.length, restart)
        self._fit._data_fetcher = instantiate(_StreamFetcher, self._pl.loops.fetchers._DataFetcher, stream, loader)
        return stream

    def load_loader_states(self) -> bool:
        """Load a checkpoint's loader states, and return whether it has any.

        Lightning skips this at an epoch's end, which in a swarm is not the end of a pass over the data.
        """
        loader, states = self._fit._combined_loader, self._fit._combined_loader_states_to_load
        if loader is not None and states:
            loader._load_state_dicts(states)
            self._fit._combined_loader_states_to_load = []
        return bool(states)

    def set_epoch_length(self, steps: int | None) -> None:
        """Set the steps in an epoch, and from them the steps between validations. None means no end."""
        trainer = self.trainer
        self._fit.max_batches = steps or math.inf
        if self._validates_by_time:
            return
        if isinstance(interval := trainer.val_check_interval, int):
            if steps and interval > steps and trainer.check_val_every_n_epoch and trainer.enable_validation:
                raise ValueError(
                    f"val_check_interval={interval} counts swarm steps, and an epoch has only {steps}. "
                    "Lower it, or set check_val_every_n_epoch=None to count across epochs."
                )
            trainer.val_check_batch = interval
        elif steps is None and interval != 1.0:
            raise ValueError("val_check_interval is a fraction of an epoch of unknown length. Set samples_per_epoch.")
        else:
            trainer.val_check_batch = max(1, int(steps * interval)) if steps else math.inf

    def validates_after(self, clock: Clock) -> bool:
        """Return whether validation follows the clock's open step."""
        trainer = self.trainer
        steps = 1 + (clock.step if trainer.check_val_every_n_epoch is None else clock.position)
        return steps % (trainer.val_check_batch or math.inf) == 0 and trainer.enable_validation

    def clock_of_plain_checkpoint(self, target_batch_size: int) -> Clock:
        """Derive a clock from a checkpoint of plain Lightning. An unfinished epoch starts again."""
        epoch: Any = self._fit.epoch_progress.current
        step = self.trainer.global_step
        finished = epoch.processed < epoch.started and self._epoch.batch_progress.is_last_batch
        return Clock(step=step, epoch=epoch.processed + finished, samples=step * target_batch_size)

    def start_at(self, clock: Clock, *, in_epoch: bool) -> None:
        """Set all counters from the clock. With `in_epoch`, Lightning takes the epoch's start hooks as called."""
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            vars(tracker).update(dict.fromkeys(vars(tracker), clock.epoch))
            vars(tracker).update(ready=clock.epoch + in_epoch, started=clock.epoch + in_epoch)
        self.rewind_to(clock)
        for callback in self._model_checkpoints():
            overwrite(callback, _last_global_step_saved=clock.step)

    def forget_restart(self, patches: Patches, *, in_epoch: bool) -> None:
        """Switch off Lightning's own logic for resuming, as the clock says where to go on."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            overwrite(loop, _restarting=False, _loaded_from_state_dict=False)
        self._epoch.val_loop.batch_progress.reset()
        stages = self._pl.loops.fit_loop.RestartStage
        stage = stages.RESTARTED_MID_EPOCH if in_epoch else stages.NONE
        patches.set(self._fit, "update_restart_stage", lambda: overwrite(self._fit, _restart_stage=stage))

    def rewind_to(self, clock: Clock) -> None:
        """Set the batch and step counters to the start of the clock's open step."""
        progress = self._epoch.batch_progress
        for tracker, value in (progress.total, clock.step), (progress.current, clock.position):
            vars(tracker).update(dict.fromkeys(vars(tracker), value))
        progress.is_last_batch = False
        if self._fit._data_fetcher:
            self._fit._data_fetcher.done = clock.in_last_step_of_epoch
        overwrite(self._epoch, _batches_that_stepped=clock.step)
        self.set_global_step(clock.step)

    def repeat_batch(self) -> None:
        """Give the next batch the last one's `batch_idx`, and keep its start hooks from logging the step again."""
        self._epoch.batch_progress.increment_by(-1)
        self._silence.set(self.trainer, "log_every_n_steps", 0)

    def resume_logging(self) -> None:
        """Undo what `repeat_batch` did to the loggers."""
        self._silence.close()

    def set_global_step(self, step: int) -> None:
        """Set the counters behind `trainer.global_step`."""
        automatic = self._epoch.automatic_optimization.optim_progress.optimizer.step
        for progress in (automatic, self._epoch.manual_optimization.optim_step_progress):
            progress.total.ready = progress.total.completed = step

    def start_epoch(self) -> None:
        """Run the start of an epoch, for a peer that has jumped into one."""
        self.trainer._logger_connector.reset_results()
        self._fit.reset_restart_stage()
        self._fit.on_advance_start()

    def save_checkpoints_jumped_over(self, old_step: int, new_step: int) -> None:
        """Save a checkpoint now if `every_n_train_steps` fell due in the steps that a download skipped."""
        for callback in self._model_checkpoints():
            every = callback._every_n_train_steps
            jumped = every and old_step // every < new_step // every
            if jumped and not callback._should_skip_saving_checkpoint(self.trainer):
                candidates = callback._monitor_candidates(self.trainer)
                if callback.monitor in (None, *candidates):
                    callback._save_topk_checkpoint(self.trainer, candidates)
                    callback._save_last_checkpoint(self.trainer, candidates)

    def zero_grad(self, optimizer: Optimizer) -> None:
        """Call the hooks `on_before_zero_grad` and `optimizer_zero_grad`."""
        self._epoch.automatic_optimization._on_before_zero_grad(optimizer)
        self._epoch.automatic_optimization._optimizer_zero_grad(self._epoch.batch_idx, optimizer)

    def call_optimizer_step_hook(self, closure: Callable[[], Tensor | None]) -> None:
        """Call the module's `optimizer_step`."""
        self._epoch.automatic_optimization._optimizer_step(self._epoch.batch_idx, closure)

    def followed_by_hooks_and_clipping(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        """Return a closure that also calls `on_before_optimizer_step` and clips the gradients."""
        return partial(self.trainer.precision_plugin._wrap_closure, self.trainer.lightning_module, optimizer, closure)

    def refresh_optimizer_wrappers(self) -> list[Any]:
        """Make edits to `trainer.optimizers` and to the wrappers that `self.optimizers()` returns reach each other."""
        strategy = self.trainer.strategy
        for wrapper in strategy._lightning_optimizers:
            if "param_groups" in vars(wrapper):
                wrapper.optimizer.param_groups = vars(wrapper).pop("param_groups")
        if [id(wrapper.optimizer) for wrapper in strategy._lightning_optimizers] != list(map(id, strategy.optimizers)):
            strategy.optimizers[:] = [getattr(each, "_optimizer", each) for each in strategy.optimizers]
            strategy.optimizers = strategy.optimizers  # The setter makes new wrappers.
        return strategy._lightning_optimizers

    def move_state_to_device(self, optimizer: Optimizer) -> None:
        """Move an optimizer's state to this rank's device."""
        self._pl.strategies.strategy._optimizers_to_device([optimizer], self.trainer.strategy.root_device)

    @contextlib.contextmanager
    def validating_one_batch(self) -> Iterator[None]:
        """Limit validation to one batch of each loader, within the context."""
        loop = self._epoch.val_loop
        loop.setup_data()
        with Patches() as patches:
            patches.set(loop, "_max_batches", [min(1, batches) for batches in loop._max_batches])
            yield

    @property
    def _validates_by_time(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None  # New in Lightning 2.6.

    def _model_checkpoints(self) -> list[Any]:
        return [each for each in self.trainer.callbacks if isinstance(each, self._pl.callbacks.ModelCheckpoint)]
