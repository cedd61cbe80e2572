"""Taking over the swarm's state, at the start or in the middle of a run."""

from lightning_swarm.errors import SwarmError, log
from lightning_swarm.strategy.fit import Fit
from lightning_swarm.strategy.steps import Steps
from lightning_swarm.training.rounds import Rounds
from lightning_swarm.training.state.snapshots import Snapshots, State


class CatchingUp:
    def __init__(self, fit: Fit, rounds: Rounds, snapshots: Snapshots, steps: Steps) -> None:
        self._fit = fit
        self._rounds = rounds
        self._snapshots = snapshots
        self._steps = steps
        self._load_again: State | None = None
        self._jumped_from: int | None = None

    def download(self) -> bool:
        """False if no member had the state any longer, so that this peer goes on from its own."""
        fit, clock = self._fit, self._fit.clock
        self._steps.abandon()
        own_step, own_steps_per_epoch = clock.step, clock.steps_per_epoch
        state = self._snapshots.download()
        self._rounds.outdated = False
        if state is None:
            fit.replica.on_rank_zero(self._go_on_alone)
            return False
        self._rounds.merged_step = fit.replica.on_rank_zero(lambda: self._rounds.swarm.applied.steps)
        reconfigure = fit.follow_clock(state["clock"])
        fit.loops.start_at(clock, in_epoch=False)
        self._snapshots.load(state, reconfigure=reconfigure)
        self._steps.reconciler.remember_buffers()
        fit.take_own_order()
        self._load_again, self._jumped_from = state, own_step
        if self._rounds.swarm.connected:
            own = f", in place of its own at step {own_step}" if own_step else ""
            log.info(f"Swarm: this peer took over the swarm's state at step {clock.step}{own}.")
            if reconfigure and (fit.settings.samples_per_epoch or fit.loops.trainer.limit_train_batches != 1.0):
                log.warning(
                    f"Swarm: an epoch has {clock.steps_per_epoch} steps in this run, and not the {own_steps_per_epoch} "
                    "that this peer's samples_per_epoch and limit_train_batches ask for. The first peer decides."
                )
        return True

    def after_start_hooks(self) -> None:
        """The donor had run this step's hooks, and now this peer has too. What they changed must not count twice."""
        if self._load_again:
            state, self._load_again = self._load_again, None
            self._snapshots.load(state, reconfigure=False)

    def end_step(self) -> None:
        if self._jumped_from is not None:
            self._fit.loops.save_checkpoints_jumped_over(self._jumped_from, self._fit.clock.step)
            self._jumped_from = None

    def _go_on_alone(self) -> None:
        swarm, clock = self._rounds.swarm, self._fit.clock
        lost_step = swarm.applied.steps
        if lost_step and not clock.step:
            raise SwarmError(
                f"The swarm was at step {lost_step}, but its last member left before this peer had the state. "
                "Start a peer from a checkpoint, or this one again to train from the beginning."
            )
        if lost_step:
            log.warning(f"Swarm: every member with the state of step {lost_step} is gone. Going on from {clock.step}.")
        swarm.start_over(clock.step, clock.samples)
