"""A peer's life in a swarm: connect, take over the state if need be, train, and say goodbye."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_swarm.errors import SwarmError, log
from lightning_swarm.patches import Patches
from lightning_swarm.protocol.spec import Spec
from lightning_swarm.runtime.client import SwarmClient
from lightning_swarm.strategy._internals.takeover import take_over_epoch_ends, take_over_steps
from lightning_swarm.strategy.fit import Fit
from lightning_swarm.strategy.steps import Outputs, Steps
from lightning_swarm.telemetry.stats import SwarmStats
from lightning_swarm.training.diagnostics.diagnostics import Watch
from lightning_swarm.training.diagnostics.greeting import greet
from lightning_swarm.training.metrics.pooling import Pooling
from lightning_swarm.training.rounds import EPOCH, VALIDATION, Rounds
from lightning_swarm.training.state.catch_up import CatchingUp
from lightning_swarm.training.state.snapshots import Snapshots, max_state_bytes
from lightning_swarm.training.state.weights import describe_tensors
from lightning_swarm.transport.auth.identity import Identity
from lightning_swarm.transport.endpoint import Endpoint

# By run_id, the members with which this process last trained to the end. They may still be finishing when its next
# model starts, as in cross-validation, and their state would then replace that model.
_finished_with: dict[str, list[str]] = {}


class Run:
    def __init__(self, fit: Fit, identity: Identity) -> None:
        settings = fit.settings
        self.addresses: list[str] = []
        self._fit = fit
        self._trainer = fit.loops.trainer
        self._endpoint = Endpoint(settings.access, identity)
        rules = replace(settings.rules, max_bytes=max_state_bytes(self._trainer))
        self._swarm = SwarmClient(self._endpoint, rules, self._check_interrupt)
        self._rounds = Rounds(self._swarm, fit.replica, fit.clock.step)
        self._snapshots = Snapshots(fit, self._rounds)
        self._patches = Patches()
        self._steps = Steps(fit, self._rounds, self._snapshots.capture, self._patches)
        self._catching_up = CatchingUp(fit, self._rounds, self._snapshots, self._steps)
        self._pooling = Pooling(fit, self._rounds, self._steps)
        self._watch = Watch(fit, self._rounds, self._steps, self._patches)
        self._overtaken = False
        self._log_every_n_steps = self._trainer.log_every_n_steps
        self._patches.set(self._trainer, "log_every_n_steps", self._log_every_n_steps)

    @property
    def invite(self) -> str | None:
        return self._endpoint.invite(self._fit.settings.run_id) if self._swarm.connected else None

    @property
    def stats(self) -> SwarmStats:
        return replace(self._watch.meter.read(), metric_peers=dict(self._pooling.peers))

    def train(self, run_loop: Callable[[], None]) -> None:
        fit, loops = self._fit, self._fit.loops
        with self._patches, contextlib.closing(self._swarm):
            module = self._trainer.lightning_module
            fit.replica.broadcast([*module.parameters(), *module.buffers()])
            self._steps.reconciler.remember_buffers()
            self.addresses, self._rounds.outdated = fit.replica.on_rank_zero(self._connect)
            downloaded = self._rounds.outdated and self._catch_up()
            self._check_epochs_end()
            in_epoch = fit.resumed and fit.clock.position > 0 and not downloaded
            loops.start_at(fit.clock, in_epoch=in_epoch)
            loops.forget_restart(self._patches, in_epoch=in_epoch)
            self._watch.start()
            take_over_steps(
                self._trainer,
                self._patches,
                run_step=self._run_step,
                optimize=self._optimize,
                stepped=lambda: self._steps.stepped,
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
            fit.optimization.refresh()
            self._swarm.capture = self._snapshots.capture
            if self._swarm.connected and (fit.finished or self._stopped_early):
                self._swarm.finished = True
                _finished_with[fit.settings.run_id] = self._swarm.members
        if dropped := self.stats.dropped_batches:
            log.info(f"Swarm: batches dropped: {', '.join(f'{count} {why}' for why, count in dropped.items())}.")

    def _connect(self) -> tuple[list[str], bool]:
        settings, clock = self._fit.settings, self._fit.clock
        facts = settings.facts | describe_tensors(self._trainer.lightning_module)
        avoid = () if clock.step else _finished_with.get(settings.run_id, ())
        self._swarm.connect(settings.run_id, Spec(facts), clock.step, clock.samples, avoid)
        greet(self._endpoint, self._swarm, settings.run_id)
        return self._endpoint.addresses, self._swarm.outdated

    @property
    def _stopped_early(self) -> bool:
        return any(callback.wait_count >= callback.patience for callback in self._trainer.early_stopping_callbacks)

    def _check_epochs_end(self) -> None:
        trainer = self._trainer
        if self._fit.clock.steps_per_epoch is None and trainer.max_steps == -1 and trainer.max_epochs != -1:
            raise SwarmError(
                "The training data has no length, so an epoch would never end. "
                "Set SwarmStrategy(samples_per_epoch=...), or limit the run with max_steps."
            )

    def _check_interrupt(self) -> None:
        if self._trainer.received_sigterm:
            raise SIGTERMException
        self._fit.replica.check()

    def _agree_on_stopping(self) -> None:
        self._trainer.should_stop = any(self._fit.replica.gather(self._trainer.should_stop))

    def _catch_up(self) -> bool:
        with self._watch.downloading():
            downloaded = self._catching_up.download()
        self._watch.meter.downloads += downloaded
        return downloaded

    def _run_step(self, run_batch: Callable[[], None]) -> None:
        fit, steps = self._fit, self._steps
        self._watch.begin_step()
        if self._trainer.overfit_batches and not fit.clock.position and fit.stream.position:
            fit.stream.rewind()
        while True:
            if self._rounds.outdated:
                self._jump()
            if not steps.gradients.started:
                fit.loops.rewind_to(fit.clock)
                self._log_every_n_steps = self._trainer.log_every_n_steps
                fit.optimization.make_planned_changes(fit.optimization.plan.due(fit.clock.step, fit.clock.epoch))
            else:
                fit.loops.repeat_batch()
                # Callbacks that log at the start of a batch have done so for this step.
                self._trainer.log_every_n_steps = 0
            steps.begin_batch()
            try:
                run_batch()
            except StopIteration:
                raise SwarmError(
                    "on_train_batch_start returned -1, but one peer cannot end the swarm's epoch. "
                    "Use limit_train_batches, or set trainer.should_stop."
                ) from None
            if steps.stepped:
                break
        self._watch.end_step()
        self._catching_up.end_step()
        self._agree_on_stopping()

    def _jump(self) -> None:
        fit, epoch = self._fit, self._fit.clock.epoch
        self._catch_up()
        fit.loops.start_at(fit.clock, in_epoch=fit.clock.epoch == epoch and not fit.finished)
        if fit.finished:
            self._overtaken = True
            raise StopIteration
        if fit.clock.epoch != epoch:
            fit.loops.start_epoch()

    def _optimize(self, train: Callable[[], Outputs]) -> Outputs:
        self._trainer.log_every_n_steps = self._log_every_n_steps
        self._catching_up.after_start_hooks()
        self._fit.optimization.restore_schedulers(last_chance=True)
        self._watch.before_batch()
        outputs = self._steps.optimize(train)
        self._watch.after_batch()
        return outputs

    def _update_schedulers(self, update: Callable[[], None], interval: str, plateau: bool) -> None:
        if plateau:
            self._fit.plateaus_due.discard(interval)
        elif interval == "step":
            self._fit.plateaus_due.add(interval)
        self._fit.optimization.refresh()
        update()
        if not plateau:  # These run before on_train_batch_end, whose changes belong to the next step.
            self._fit.optimization.end_step()

    def _validate(self, validate: Callable[[], Any]) -> Any:
        # A peer that is catching up has the swarm's result already. One batch lets the hooks see something.
        behind = self._fit.replica.on_rank_zero(lambda: self._pooling.is_decided(VALIDATION))
        with (
            self._steps.agreed_weights(),
            self._fit.loops.validating_one_batch() if behind else contextlib.nullcontext(),
        ):
            results = validate()
        self._agree_on_stopping()
        return results

    def _end_epoch(self, end_epoch: Callable[[], None]) -> None:
        if not self._overtaken:
            self._steps.optimizer.leave()
            end_epoch()
            self._agree_on_stopping()

    def _pool(self, phase: int, occasion: str) -> None:
        if self._fit.clock.position == 0:
            self._fit.plateaus_due.add("epoch")
        if peers := self._pooling.pool(phase):
            self._watch.figures.add({f"swarm/{occasion}_peers": peers})
