"""Lightning's loops: their counters, their data and their optimizer hooks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning.fabric.utilities.optimizer import _optimizer_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer.call import _call_strategy_hook
from lightning.pytorch.tuner.lr_finder import _LRCallback
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.errors import SwarmError
from lightning_swarm.patches import Patches
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.data.stream import BatchStream


class _StreamFetcher(_DataFetcher):
    """Never runs out, and prefetches nothing that an epoch's end could discard."""

    def __init__(self, stream: BatchStream, loader: CombinedLoader) -> None:
        super().__init__()
        self._stream = stream
        self._loader = loader

    def __iter__(self) -> "_StreamFetcher":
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
    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer  # The Trainer gains many attributes that its class does not declare.
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop

    @property
    def finding_learning_rate(self) -> bool:
        return any(isinstance(callback, _LRCallback) for callback in self.trainer.callbacks)

    def keep_samplers(self, patches: Patches) -> None:
        patches.set(self.trainer._accelerator_connector, "use_distributed_sampler", False)

    def keep_ranks_in_step(self, patches: Patches) -> None:
        """Remove the collectives that Lightning makes on one rank alone, and its ban on returning None."""
        signals, automatic = self.trainer._signal_connector, self._epoch.automatic_optimization

        def training_step(kwargs: dict[str, Any]) -> ClosureResult:
            output = _call_strategy_hook(self.trainer, "training_step", *kwargs.values())
            return ClosureResult.from_training_step_output(output)

        patches.set(automatic, "_training_step", training_step)
        patches.set(signals, "_sigterm_notifier_fn", lambda *_: setattr(signals, "received_sigterm", True))
        patches.set(self._epoch, "_broadcast_sigterm_tensor", lambda: None)

    @property
    def may_reorder_data(self) -> bool:
        return self.trainer._accelerator_connector.use_distributed_sampler and not self.trainer.overfit_batches

    def load_data(self, setup_data: Callable[[], None], make_stream: Callable[..., BatchStream]) -> BatchStream | None:
        """Return a stream if `setup_data` has made new loaders."""
        if self.finding_learning_rate:
            if isinstance(self._fit._data_fetcher, _StreamFetcher):
                self._fit._combined_loader = None
            setup_data()
            return None
        with Patches() as patches:  # These count steps, so they must not be held against the number of batches.
            if self.trainer.limit_train_batches:
                patches.set(self.trainer, "limit_train_batches", 1.0)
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
        if isinstance(source, _DataLoaderIterDataFetcher):
            raise SwarmError("A swarm has to count the samples of each batch. Let training_step take `batch`.")
        if self._fit.max_batches == 0:
            raise SwarmError("The training loader has no batches. Check the dataset, its batch size and drop_last.")

        def restart(new_workers: bool) -> Iterator[Any]:
            if new_workers:
                loader.reset()
            return (batch for batch, *_ in source)

        first = (batch for batch, *_ in iter(source.__next__, None))
        stream = make_stream(loader.flattened, first, source.length, restart)
        self._fit._data_fetcher = _StreamFetcher(stream, loader)
        return stream

    def load_loader_states(self) -> bool:
        """Lightning skips this at an epoch's end, which in a swarm is not the end of a pass over the data."""
        loader, states = self._fit._combined_loader, self._fit._combined_loader_states_to_load
        if loader is not None and states:
            loader._load_state_dicts(states)
            self._fit._combined_loader_states_to_load = []
        return bool(states)

    def set_epoch_length(self, steps: int | None) -> None:
        trainer = self.trainer
        self._fit.max_batches = steps or math.inf
        if getattr(trainer, "_val_check_time_interval", None) is not None:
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
        trainer = self.trainer
        steps = 1 + (clock.step if trainer.check_val_every_n_epoch is None else clock.position)
        return steps % (trainer.val_check_batch or math.inf) == 0 and trainer.enable_validation

    def clock_of_plain_checkpoint(self, target_batch_size: int) -> Clock:
        """Its position within the epoch counts other batches, so an unfinished epoch starts again."""
        epoch: Any = self._fit.epoch_progress.current
        step = self.trainer.global_step
        finished = epoch.processed < epoch.started and self._epoch.batch_progress.is_last_batch
        return Clock(step=step, epoch=epoch.processed + finished, samples=step * target_batch_size)

    def start_at(self, clock: Clock, *, in_epoch: bool) -> None:
        """Set all counters. With `in_epoch`, Lightning takes the epoch's start hooks as called."""
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            vars(tracker).update(dict.fromkeys(vars(tracker), clock.epoch))
            vars(tracker).update(ready=clock.epoch + in_epoch, started=clock.epoch + in_epoch)
        self.rewind_to(clock)
        for callback in self.trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback._last_global_step_saved = clock.step

    def forget_restart(self, patches: Patches, *, in_epoch: bool) -> None:
        """The clock says where to go on, so Lightning need not work that out from a checkpoint's counters."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = loop._loaded_from_state_dict = False
        self._epoch.val_loop.batch_progress.reset()
        stage = RestartStage.RESTARTED_MID_EPOCH if in_epoch else RestartStage.NONE
        patches.set(self._fit, "update_restart_stage", lambda: setattr(self._fit, "_restart_stage", stage))

    def rewind_to(self, clock: Clock) -> None:
        progress = self._epoch.batch_progress
        for tracker, value in (progress.total, clock.step), (progress.current, clock.position):
            vars(tracker).update(dict.fromkeys(vars(tracker), value))
        progress.is_last_batch = False
        if self._fit._data_fetcher:
            self._fit._data_fetcher.done = clock.in_last_step_of_epoch
        self._epoch._batches_that_stepped = clock.step
        self.set_global_step(clock.step)

    def repeat_batch(self) -> None:
        self._epoch.batch_progress.increment_by(-1)

    def set_global_step(self, step: int) -> None:
        automatic = self._epoch.automatic_optimization.optim_progress.optimizer.step
        for progress in (automatic, self._epoch.manual_optimization.optim_step_progress):
            progress.total.ready = progress.total.completed = step

    def start_epoch(self) -> None:
        self.trainer._logger_connector.reset_results()
        self._fit.reset_restart_stage()
        self._fit.on_advance_start()

    def save_checkpoints_jumped_over(self, old_step: int, new_step: int) -> None:
        for callback in self.trainer.checkpoint_callbacks:
            if not isinstance(callback, ModelCheckpoint):
                continue
            every = callback._every_n_train_steps
            jumped = every and old_step // every < new_step // every
            if jumped and not callback._should_skip_saving_checkpoint(self.trainer):
                candidates = callback._monitor_candidates(self.trainer)
                if callback.monitor in (None, *candidates):
                    callback._save_topk_checkpoint(self.trainer, candidates)
                    callback._save_last_checkpoint(self.trainer, candidates)

    def zero_grad(self, optimizer: Optimizer) -> None:
        self._epoch.automatic_optimization._on_before_zero_grad(optimizer)
        self._epoch.automatic_optimization._optimizer_zero_grad(self._epoch.batch_idx, optimizer)

    def call_optimizer_step_hook(self, closure: Callable[[], Tensor | None]) -> None:
        self._epoch.automatic_optimization._optimizer_step(self._epoch.batch_idx, closure)

    def followed_by_hooks_and_clipping(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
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
        _optimizer_to_device(optimizer, self.trainer.strategy.root_device)

    @contextlib.contextmanager
    def validating_one_batch(self) -> Iterator[None]:
        loop = self._epoch.val_loop
        loop.setup_data()
        with Patches() as patches:
            patches.set(loop, "_max_batches", [min(1, batches) for batches in loop._max_batches])
            yield
