"""A peer's life in a swarm: connect, take over the state if need be, train, and say goodbye."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_swarm.errors import SwarmError, log
from lightning_swarm.optimizer.means import Means, read_means
from lightning_swarm.optimizer.rounds import EPOCH, VALIDATION, Decision, Rounds
from lightning_swarm.optimizer.weights import describe_tensors
from lightning_swarm.strategy.fit import Fit
from lightning_swarm.strategy.greeting import greet
from lightning_swarm.strategy.patches import Patches
from lightning_swarm.strategy.snapshots import Snapshots, State, max_state_bytes
from lightning_swarm.strategy.stats import SwarmStats
from lightning_swarm.strategy.steps import Outputs, Steps
from lightning_swarm.swarm.member import Offer
from lightning_swarm.swarm.messages import Report
from lightning_swarm.swarm.reports import add_sums
from lightning_swarm.swarm.spec import Spec
from lightning_swarm.swarm.swarm import Swarm
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.identity import Identity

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
        self._swarm = Swarm(self._endpoint, rules, self._check_interrupt)
        self._rounds = Rounds(self._swarm, fit.team)
        self._snapshots = Snapshots(fit, self._rounds)
        self._patches = Patches()
        self._steps = Steps(fit, self._rounds, self._snapshots.capture, self._patches)
        self._downloads = 0
        self._load_again: State | None = None
        self._jumped_from: int | None = None
        self._overtaken = False
        self._log_every_n_steps = self._trainer.log_every_n_steps
        self._patches.set(self._trainer, "log_every_n_steps", self._log_every_n_steps)

    @property
    def invite(self) -> str | None:
        return self._endpoint.invite(self._fit.settings.run_id) if self._swarm.connected else None

    @property
    def stats(self) -> SwarmStats:
        tally, connected = self._steps.optimizer.tally, self._swarm.connected
        return SwarmStats(
            peers=len(self._swarm.members) if connected else self._rounds.peers,
            samples=tally.merged_samples,
            total_samples=self._fit.clock.samples,
            merged_step=self._swarm.applied.steps if connected else self._fit.clock.step,
            dropped_batches=dict(tally.dropped),
            refused_updates={peer: dict(each) for peer, each in self._swarm.peer.news.refused.items()}
            if connected
            else {},
            downloads=self._downloads,
            replays=self._swarm.replays,
            repairs=self._steps.reconciler.repairs,
            bytes_sent=self._swarm.peer.links.bytes_sent if connected else 0,
            seconds_waited=self._swarm.waiter.seconds_waited,
        )

    def train(self, run_loop: Callable[[], None]) -> None:
        fit, loops = self._fit, self._fit.loops
        with self._patches, contextlib.closing(self._swarm):
            module = self._trainer.lightning_module
            fit.team.broadcast([*module.parameters(), *module.buffers()])
            self._steps.reconciler.remember_buffers()
            self.addresses, self._rounds.outdated = fit.team.lead(self._connect)
            if self._rounds.outdated:
                self._catch_up()
            self._check_epochs_end()
            in_epoch = fit.resumed and fit.clock.position > 0 and not self._downloads
            loops.start_at(fit.clock, in_epoch=in_epoch)
            loops.forget_restart(self._patches, in_epoch=in_epoch)
            loops.take_over_steps(
                self._patches,
                run_step=self._run_step,
                optimize=self._optimize,
                stepped=lambda: self._steps.stepped,
                update_schedulers=self._update_schedulers,
            )
            loops.take_over_epoch_ends(
                self._patches,
                validate=self._validate,
                after_validation=lambda: self._pool_metrics(VALIDATION),
                end_epoch=self._end_epoch,
                after_epoch=lambda: self._pool_metrics(EPOCH),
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
        self._fit.team.check()

    def _agree_on_stopping(self) -> None:
        self._trainer.should_stop = any(self._fit.team.gather(self._trainer.should_stop))

    def _catch_up(self) -> None:
        fit, clock, swarm = self._fit, self._fit.clock, self._swarm
        self._steps.abandon()
        own_step, own_steps_per_epoch = clock.step, clock.steps_per_epoch
        state = self._snapshots.download()
        self._rounds.outdated = False
        if state is None:
            fit.team.lead(self._go_on_alone)
            return
        reconfigure = fit.follow_clock(state["clock"])
        fit.loops.start_at(clock, in_epoch=False)
        self._snapshots.load(state, reconfigure=reconfigure)
        self._steps.reconciler.remember_buffers()
        fit.take_own_order()
        self._downloads += 1
        self._load_again, self._jumped_from = state, own_step
        if swarm.connected:
            own = f", in place of its own at step {own_step}" if own_step else ""
            log.info(f"Swarm: this peer took over the swarm's state at step {clock.step}{own}.")
            if reconfigure and (fit.settings.samples_per_epoch or self._trainer.limit_train_batches != 1.0):
                log.warning(
                    f"Swarm: an epoch has {clock.steps_per_epoch} steps in this run, and not the {own_steps_per_epoch} "
                    "that this peer's samples_per_epoch and limit_train_batches ask for. The first peer decides."
                )

    def _go_on_alone(self) -> None:
        clock, lost_step = self._fit.clock, self._swarm.applied.steps
        if lost_step and not clock.step:
            raise SwarmError(
                f"The swarm was at step {lost_step}, but its last member left before this peer had the state. "
                "Start a peer from a checkpoint, or this one again to train from the beginning."
            )
        if lost_step:
            log.warning(f"Swarm: every member with the state of step {lost_step} is gone. Going on from {clock.step}.")
        self._swarm.start_over(clock.step, clock.samples)

    def _run_step(self, run_batch: Callable[[], None]) -> None:
        fit, steps = self._fit, self._steps
        if self._trainer.overfit_batches and not fit.clock.position and fit.stream.position:
            fit.stream.rewind()
        while True:
            if self._rounds.outdated:
                self._jump()
            if not steps.optimizer.started:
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
        if self._jumped_from is not None:
            fit.loops.save_checkpoints_jumped_over(self._jumped_from, fit.clock.step)
            self._jumped_from = None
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
        if self._load_again:
            # The donor had run this step's hooks, and now this peer has too. What they changed must not count twice.
            state, self._load_again = self._load_again, None
            self._snapshots.load(state, reconfigure=False)
        self._fit.optimization.restore_schedulers(last_chance=True)
        return self._steps.optimize(train)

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
        behind = self._fit.team.lead(lambda: self._swarm.is_decided((self._fit.clock.step, VALIDATION)))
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

    def _pool_metrics(self, phase: int) -> None:
        team, means = self._fit.team, Means()
        if self._fit.clock.position == 0:
            self._fit.plateaus_due.add("epoch")
        alone = team.size == 1 and len(self._swarm.members) == 1
        # A peer takes part in one round at a time, so one that validates or stops between two merges pools nothing.
        if not self._steps.optimizer.settled or (alone and not self._swarm.is_decided((self._fit.clock.step, phase))):
            return
        for name, value, weight in self._steps.logged.epoch_values():
            means.add(name, value, weight)
        outcome = self._rounds.take_part(
            (self._fit.clock.step, phase), lambda: Offer(Report(sums=add_sums(team.gather(means.sums()))))
        )
        if isinstance(outcome, Decision):
            self._steps.logged.set_epoch_values(read_means(outcome.plan.report.sums))
