"""Taking over the swarm's state, at the start or in the middle of a run."""

from dataclasses import asdict

from lightning_swarm.errors import SwarmError, log
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.rounds import Rounds, ShowProgress
from lightning_swarm.training.state import serialization
from lightning_swarm.training.state.snapshots import Snapshots, State


class CatchUp:
    """Downloads a snapshot and loads it, on every rank."""

    def __init__(
        self, loop: TrainingLoop, clock: Clock, rounds: Rounds, snapshots: Snapshots, *, own_epoch_length: bool
    ) -> None:
        """`own_epoch_length` says that the user has set the length of an epoch, which the swarm may overrule."""
        self._loop = loop
        self._clock = clock
        self._rounds = rounds
        self._snapshots = snapshots
        self._own_epoch_length = own_epoch_length
        self._load_again: State | None = None

    def download(self, show: ShowProgress) -> bool:
        """Return False if no member had the state any longer, so that this peer goes on from its own."""
        clock, rounds = self._clock, self._rounds
        own_step, own_steps_per_epoch = clock.step, clock.steps_per_epoch
        blobs = rounds.download(self._snapshots.frozen_digests, show)
        if blobs is None:
            rounds.replica.on_rank_zero(self._go_on_alone)
            return False
        snapshot = self._load_again = serialization.unflatten(blobs)
        vars(clock).update(asdict(Clock(**snapshot["clock"])))
        self._loop.follow(clock)
        other_epochs = clock.steps_per_epoch != own_steps_per_epoch
        self._snapshots.load(snapshot, reconfigure=other_epochs)
        if rounds.replica.rank == 0:
            own = f", in place of its own at step {own_step}" if own_step else ""
            log.info(f"Swarm: this peer took over the swarm's state at step {clock.step}{own}.")
            if other_epochs and self._own_epoch_length:
                log.warning(
                    f"Swarm: an epoch has {clock.steps_per_epoch} steps in this run, and not the {own_steps_per_epoch} "
                    "that this peer's samples_per_epoch and limit_train_batches ask for. The first peer decides."
                )
        return True

    def after_start_hooks(self) -> None:
        """Load the snapshot again. Its donor had run this step's hooks too, and their changes must count once."""
        if self._load_again:
            snapshot, self._load_again = self._load_again, None
            self._snapshots.load(snapshot, reconfigure=False)

    def _go_on_alone(self) -> None:
        client, clock = self._rounds.client, self._clock
        lost_step = client.applied.steps
        if lost_step and not clock.step:
            raise SwarmError(
                f"The swarm was at step {lost_step}, but its last member left before this peer had the state. "
                "Start a peer from a checkpoint, or this one again to train from the beginning."
            )
        if lost_step:
            log.warning(f"Swarm: every member with the state of step {lost_step} is gone. Going on from {clock.step}.")
        client.start_over(clock.step, clock.samples)
