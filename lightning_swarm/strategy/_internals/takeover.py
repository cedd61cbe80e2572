"""Puts the swarm's steps in the place of Lightning's batches.

Lightning's loops see one batch for each swarm step. The local batches of a step repeat the same `batch_idx`, and only
the last of them is allowed to count, so schedulers, validation and loggers need no changes.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_swarm.patches import Patches, overwrite
from lightning_swarm.strategy._internals.packages import package_of

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer


def take_over_fit(
    trainer: Trainer,
    patches: Patches,
    *,
    load_data: Callable[[Callable[[], None]], None],
    train: Callable[[Callable[[], None]], None],
) -> None:
    """Wrap the loading of the training data and the whole fit loop, and switch Lightning's accumulation off."""
    patches.wrap(trainer.fit_loop, "setup_data", load_data)
    patches.wrap(trainer.fit_loop, "run", train)
    patches.set(trainer, "accumulate_grad_batches", 1)


def take_over_updates(
    trainer: Trainer,
    patches: Patches,
    *,
    optimizer_step: Callable[..., Any],
    clip_gradients: Callable[..., None],
    save_checkpoint: Callable[..., None],
) -> None:
    """Replace the precision plugin's step and clipping, and wrap `Trainer.save_checkpoint`."""
    patches.set(trainer.precision_plugin, "optimizer_step", optimizer_step)
    patches.set(trainer.precision_plugin, "clip_gradients", clip_gradients)
    patches.wrap(trainer, "save_checkpoint", save_checkpoint)


def take_over_steps(
    trainer: Trainer,
    patches: Patches,
    *,
    run_step: Callable[[Callable[[], None]], None],
    optimize: Callable[[Callable[[], dict[str, Any]]], dict[str, Any]],
    stepped: Callable[[], bool],
    update_schedulers: Callable[[Callable[[], None], str, bool], None],
) -> None:
    """Make the epoch loop advance once for each swarm step. Each function is given Lightning's own to call."""
    epoch = trainer.fit_loop.epoch_loop
    automatic, manual = epoch.automatic_optimization, epoch.manual_optimization

    def run_closure(optimizer: Optimizer, batch_idx: int, kwargs: Any) -> dict[str, Any]:
        closure = automatic._make_closure(kwargs, optimizer, batch_idx)
        closure()
        result = closure.consume_result()
        return {} if result.loss is None else result.asdict()

    def update_lr_schedulers(update: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        if stepped():
            plateau = update_plateau_schedulers
            update_schedulers(lambda: update(interval, plateau), interval, plateau)

    patches.wrap(epoch, "advance", lambda advance, _: run_step(lambda: advance(trainer.fit_loop._data_fetcher)))
    patches.wrap(epoch, "update_lr_schedulers", update_lr_schedulers)
    patches.set(epoch, "_should_accumulate", lambda: not stepped())
    connector = trainer._logger_connector
    patches.wrap(connector, "update_train_step_metrics", lambda log: stepped() and log())
    # Reading the values of a batch that completes no step would only cost a host synchronization.
    patches.wrap(connector, "on_batch_end", lambda end: end() if stepped() else setattr(epoch._results, "batch", None))
    patches.set(automatic, "run", lambda *args: optimize(lambda: run_closure(*args)))
    # Lightning inspects the signature of training_step for every batch. Once is enough.
    names = list(epoch._build_kwargs(OrderedDict(), None, 0))
    patches.set(epoch, "_build_kwargs", lambda _, *values: OrderedDict(zip(names, values, strict=False)))
    patches.set(automatic, "_make_zero_grad_fn", lambda *_: None)
    patches.wrap(manual, "run", lambda run, kwargs: optimize(lambda: run(kwargs)))
    for counting_hook in ("_on_before_step", "_on_after_step"):
        patches.set(manual, counting_hook, lambda: None)


def take_over_epoch_ends(
    trainer: Trainer,
    patches: Patches,
    *,
    validate: Callable[[Callable[[], Any]], Any],
    after_validation: Callable[[], None],
    end_epoch: Callable[[Callable[[], None]], None],
    after_epoch: Callable[[], None],
) -> None:
    """Wrap validation and the end of an epoch.

    The `after` functions run once everything is logged, and before EarlyStopping or a checkpoint reads it.
    """

    def on_evaluation_epoch_end(original: Callable[[], None]) -> None:
        original()
        after_validation()

    def on_advance_end(original: Callable[[], None]) -> None:
        with Patches() as during:
            during.set(
                trainer, "callbacks", [*vars(trainer)["callbacks"], _after_module_epoch_end(trainer, after_epoch)]
            )
            end_epoch(original)

    patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", validate)
    patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "_on_evaluation_epoch_end", on_evaluation_epoch_end)
    patches.wrap(trainer.fit_loop, "on_advance_end", on_advance_end)


def _after_module_epoch_end(trainer: Trainer, action: Callable[[], None]) -> Callback:
    """Lightning has no hook between the module's `on_train_epoch_end` and the callbacks that monitor a metric."""
    patches = Patches()

    def once(hook: Callable[[], None]) -> None:
        patches.close()  # Before the user's code runs, which may copy or save the module.
        hook()
        action()

    callback = package_of(trainer).Callback()
    overwrite(callback, on_train_epoch_end=lambda _, module: patches.wrap(module, "on_train_epoch_end", once))
    return callback
