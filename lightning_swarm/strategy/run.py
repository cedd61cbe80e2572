"""Running Lightning's fit loop on the engine: its steps, its validation and its epochs."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmError, log
from lightning_swarm.patches import Patches
from lightning_swarm.strategy._internals.bars import Bars
from lightning_swarm.strategy._internals.loggers import ExtraFigures
from lightning_swarm.strategy._internals.takeover import take_over_epoch_ends, take_over_steps
from lightning_swarm.strategy.fit import Fit
from lightning_swarm.strategy.steps import LightningSteps, Outputs
from lightning_swarm.telemetry.stats import SwarmStats
from lightning_swarm.training.engine import Engine
from lightning_swarm.training.metrics.pooling import Pooling
from lightning_swarm.training.replica.replica import Replica
from lightning_swarm.training.rounds import EPOCH, VALIDATION
from lightning_swarm.transport.auth.identity import Identity


class Run:
    """The connected part of one call of `Trainer.fit`."""

    def __init__(self, fit: Fit, replica: Replica, settings: Settings, identity: Identity) -> None:
        self._trainer = trainer = fit.loops.trainer
        if settings.optimizer.reuse_grad_buffers and not trainer.lightning_module.automatic_optimization:
            raise SwarmError(
                "reuse_grad_buffers cannot work with manual optimization, where zero_grad would clear the sum."
            )
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.engine = engine = Engine(fit.loop, fit.state, fit.data, replica, settings, identity, scaler)
        self._fit = fit
        self._loops = fit.loops
        self._clock = fit.state.clock
        self._stepper = engine.stepper
        self._replica = replica
        self._target = settings.target_batch_size
        self._patches = patches = Patches()
        self._steps = LightningSteps(fit.loops, fit.loop.deferred, fit.state, engine, patches)
        self._pooling = Pooling(self._clock, engine.rounds)
        self._figures = ExtraFigures(trainer, patches, engine.stats.figures)
        self._bars = Bars(trainer, patches, self._bar_items, lambda: self._stepper.stepped)
        self._overtaken = False
        self._jumped_from: int | None = None
        self._collectives_told: set[str] = set()
        self._syncs_batchnorm = fit.loops.syncs_batchnorm()
        patches.callback(fit.loops.resume_logging)

    @property
    def stats(self) -> SwarmStats:
        """This peer's figures."""
        return replace(self.engine.stats.read(), metric_peers=dict(self._pooling.peers))

    def train(self, run_loop: Callable[[], None]) -> None:
        """Join the swarm, and run Lightning's own loop with the swarm's steps in the place of its batches."""
        engine, loops = self.engine, self._loops
        with self._patches, contextlib.closing(engine):
            engine.connect()
            downloaded = engine.rounds.outdated and self._catch_up()
            in_epoch = self._fit.resumed and self._clock.position > 0 and not downloaded
            loops.start_at(self._clock, in_epoch=in_epoch)
            loops.forget_restart(self._patches, in_epoch=in_epoch)
            engine.start()
            take_over_steps(
                self._trainer,
                self._patches,
                run_step=self._run_step,
                optimize=self._optimize,
                stepped=lambda: self._stepper.stepped,
                update_schedulers=self._update_schedulers,
            )
            take_over_epoch_ends(
                self._trainer,
                self._patches,
                validate=self._validate,
                after_validation=lambda: self._pool(VALIDATION, "validation"),
                end_epoch=self._end_epoch,
                after_epoch=lambda: self._pool(EPOCH, "epoch"),
            )
            run_loop()
            stopped_early = any(each.wait_count >= each.patience for each in self._trainer.early_stopping_callbacks)
            engine.finish(run_is_over=self._fit.state.finished or stopped_early)

    def note_all_gather(self) -> None:
        """Warn once if what is gathered may enter the loss, as the negatives of a contrastive loss do."""
        if self._loops.in_training_step:
            self._tell_of_collective("all_gather in training_step", "gathered values, such as a loss's negatives,")

    def _tell_of_collective(self, what: str, values: str) -> None:
        if what not in self._collectives_told and self._replica.rank == 0 and not self.engine.rounds.alone:
            self._collectives_told.add(what)
            log.warning(
                f"Swarm: {what} spans only this peer's devices, and not the other peers. So {values} come from "
                "this peer's batch, and the model learns something else than with all devices under DDP."
            )

    def _agree_on_stopping(self) -> None:
        self._trainer.should_stop = any(self._replica.gather(self._trainer.should_stop))

    def _catch_up(self) -> bool:
        self._fit.loop.deferred.release()
        own_step = self._clock.step
        try:
            downloaded = self.engine.catch_up(self._bars.show_download)
        finally:
            self._bars.hide_download()
        if downloaded:
            self._jumped_from = own_step
        return downloaded

    def _run_step(self, run_batch: Callable[[], None]) -> None:
        clock, stream = self._clock, self._fit.data.stream
        if self._trainer.overfit_batches and not clock.position and stream.position:
            stream.rewind()
        while True:
            if self.engine.rounds.outdated:
                self._jump()
            if not self._stepper.gradients.started:
                self._loops.rewind_to(clock)
            else:
                self._loops.repeat_batch()
            self.engine.start_batch()
            try:
                run_batch()
            except StopIteration:
                raise SwarmError(
                    "on_train_batch_start returned -1, but one peer cannot end the swarm's epoch. "
                    "Use limit_train_batches, or set trainer.should_stop."
                ) from None
            if self._stepper.stepped:
                break
        self.engine.end_step()
        if self._syncs_batchnorm:
            self._tell_of_collective("SyncBatchNorm", "its statistics")
        if self._jumped_from is not None:
            self._loops.save_checkpoints_jumped_over(self._jumped_from, clock.step)
            self._jumped_from = None
        self._agree_on_stopping()

    def _jump(self) -> None:
        clock, epoch = self._clock, self._clock.epoch
        self._catch_up()
        finished = self._fit.state.finished
        self._loops.start_at(clock, in_epoch=clock.epoch == epoch and not finished)
        if finished:
            self._overtaken = True
            raise StopIteration
        if clock.epoch != epoch:
            self._loops.start_epoch()

    def _optimize(self, train: Callable[[], Outputs]) -> Outputs:
        self._loops.resume_logging()
        return self._steps.optimize(train)

    def _update_schedulers(self, update: Callable[[], None], interval: str, plateau: bool) -> None:
        if plateau:
            self._fit.plateaus_due.discard(interval)
        elif interval == "step":
            self._fit.plateaus_due.add(interval)
        self._fit.state.optimizers.refresh()
        update()
        if not plateau:  # These run before on_train_batch_end, whose changes belong to the next step.
            self._fit.state.optimizers.end_step()

    def _validate(self, validate: Callable[[], Any]) -> Any:
        # A peer that is catching up has the swarm's result already. One batch lets the hooks see something.
        behind = self._replica.on_rank_zero(lambda: self._pooling.is_decided(VALIDATION))
        with self.engine.agreed_weights(), self._loops.validating_one_batch() if behind else contextlib.nullcontext():
            results = validate()
        self._agree_on_stopping()
        return results

    def _end_epoch(self, end_epoch: Callable[[], None]) -> None:
        if not self._overtaken:
            self._stepper.algorithm.leave()
            end_epoch()
            self._agree_on_stopping()

    def _pool(self, phase: int, occasion: str) -> None:
        if self._clock.position == 0:
            self._fit.plateaus_due.add("epoch")
        logged, peers = self._steps.logged, self._pooling.peers
        values, metrics = list(logged.epoch_values()), logged.epoch_metrics()
        peers |= dict.fromkeys(metrics, 1)
        # A peer takes part in one round at a time, so one that validates or stops between two merges pools nothing.
        if self._stepper.algorithm.settled and (pooled := self._pooling.pool(phase, values, metrics)) is not None:
            logged.set_epoch_values(pooled)
        if metrics:
            self._figures.add({f"swarm/{occasion}_peers": min(peers[name] for name in metrics)})

    def _bar_items(self) -> dict[str, str]:
        stats = self.engine.stats
        items = {"step": self._clock.step, "samples": f"{stats.step_samples}/{self._target}", "peers": stats.peers}
        if stats.downloads:
            items["downloads"] = stats.downloads
        # As text, or a bar would round them.
        return {name: str(value) for name, value in items.items()}
