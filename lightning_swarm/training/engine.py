"""A peer's life in a swarm: connect, take over the state if need be, train, and say goodbye.

`CollaborativeOptimizer` and `SwarmStrategy` are both adapters on this.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmError, log
from lightning_swarm.patches import Patches
from lightning_swarm.protocol.spec import Spec
from lightning_swarm.runtime.client import SwarmClient
from lightning_swarm.training.algorithms.update import Update
from lightning_swarm.training.data.source import DataSource
from lightning_swarm.training.diagnostics.diagnostics import Diagnostics
from lightning_swarm.training.diagnostics.greeting import greet
from lightning_swarm.training.diagnostics.stats import StatsCollector
from lightning_swarm.training.diagnostics.terminal import ensure_log_output
from lightning_swarm.training.gradients.scaling import LossScaling
from lightning_swarm.training.loop import TrainingLoop
from lightning_swarm.training.memory import estimate
from lightning_swarm.training.replica.replica import Replica
from lightning_swarm.training.rounds import Rounds, ShowProgress
from lightning_swarm.training.state.catch_up import CatchUp
from lightning_swarm.training.state.snapshots import Snapshots
from lightning_swarm.training.state.training_state import TrainingState
from lightning_swarm.training.state.weights import describe_tensors
from lightning_swarm.training.stepper import Stepper, Updater
from lightning_swarm.transport.auth.identity import Identity
from lightning_swarm.transport.endpoint import Endpoint

# By run_id, the members with which this process last trained to the end. They may still be finishing when its next
# model starts, as in cross-validation, and their state would then replace that model.
_finished_with: dict[str, list[str]] = {}


class Engine:
    """Trains a loop's model in a swarm. All ranks of the peer call its methods, in the same order."""

    def __init__(
        self,
        loop: TrainingLoop,
        state: TrainingState,
        data: DataSource,
        replica: Replica,
        settings: Settings,
        identity: Identity,
        scaler: Any,
    ) -> None:
        """`scaler` is the loop's `GradScaler`, if it has one."""
        state.optimizers.refresh()  # So that an optimizer that cannot work is refused before connecting.
        self.addresses: list[str] = []
        self._loop = loop
        self._state = state
        self._data = data
        self._replica = replica
        self._settings = settings
        self._patches = Patches()
        self._snapshots = Snapshots(loop, state)
        self._endpoint = Endpoint(settings.access, identity)
        protocol = replace(settings.protocol, max_bytes=self._snapshots.max_bytes)
        self._client = SwarmClient(self._endpoint, protocol, self._check_interrupt)
        self._scaling, self._scaler = LossScaling(scaler, replica.device), scaler
        self.rounds = Rounds(self._client, replica, state.clock.step, self._snapshots.capture)
        self.stepper = Stepper(loop, state, self.rounds, self._scaling, settings)
        self.stats = StatsCollector(state.clock, self.rounds, self.stepper, settings.target_batch_size)
        own_epoch_length = bool(settings.samples_per_epoch) or loop.epoch_limit != 1.0
        self._catch_up = CatchUp(loop, state.clock, self.rounds, self._snapshots, own_epoch_length=own_epoch_length)
        self._diagnostics: Diagnostics | None = None

    @property
    def invite(self) -> str | None:
        """What other peers can set as SWARM_INVITE. Known on rank 0, once it is connected."""
        return self._endpoint.invite(self._settings.run_id) if self._client.connected else None

    def connect(self) -> None:
        """Become a member. If `rounds.outdated` is then set, `catch_up` has to follow."""
        loop, replica = self._loop, self._replica
        ensure_log_output(self._patches)
        self._patches.callback(self.stepper.close)
        if self._scaling.active:
            self._patches.set(self._scaler, "unscale_", self._scaling.unscale)
        self._patches.callback(self._client.close)
        if replica.rank == 0:
            needs = estimate.estimate(loop.module, loop.optimizers, self._settings, replica.device)
            estimate.report(needs, self._settings, replica.device)
        replica.broadcast_module(loop.module)
        self.stepper.reconciler.remember_buffers()
        self.addresses, self.rounds.outdated = replica.on_rank_zero(self._join)

    def catch_up(self, show_progress: ShowProgress = lambda *_: None) -> bool:
        """Take over the swarm's state. Return False if no member had it any longer."""
        self.stepper.algorithm.discard()
        downloaded = self._catch_up.download(show_progress)
        if downloaded:
            self.stats.downloads += 1
            self.stepper.reconciler.remember_buffers()
            self._data.take_own_order()
        self.stats.restart()
        if self._diagnostics:
            self._diagnostics.jumped()
        return downloaded

    def start(self) -> None:
        """Begin training. The peer has its state and its data, and the loop its limits."""
        loop = self._loop
        if self._state.clock.steps_per_epoch is None and loop.max_steps is None and loop.max_epochs is not None:
            raise SwarmError(
                "The training data has no length, so an epoch would never end. "
                "Set samples_per_epoch, or limit the run with max_steps."
            )
        self.stats.restart()
        if self._replica.rank == 0 and self._diagnostics is None:
            parts = loop, self._state, self._data, self.rounds, self.stepper, self.stats
            self._diagnostics = Diagnostics(*parts, self._settings)

    def start_batch(self) -> None:
        """Call this before loading a batch, and before the hooks that precede it."""
        if self._diagnostics and self.stepper.stepped:
            self._diagnostics.begin_step()
        self.stepper.start_batch()

    def wants_batch(self) -> bool:
        """Whether the step needs this peer to run a batch. If not, go on with `advance`."""
        self._catch_up.after_start_hooks()
        self._state.optimizers.restore_schedulers(last_chance=True)
        return self.stepper.wants_batch()

    def begin_forward(self) -> None:
        """Call this just before the forward pass of the stream's latest batch."""
        if self._diagnostics:
            self._diagnostics.before_batch()
        self.stepper.gradients.begin_batch(self._data.stream.size)

    def advance(self, updater: Updater) -> Update | None:
        """Take the step if the swarm has enough samples, and return its update."""
        update = self.stepper.advance(updater)
        merged = self.stepper.stepped and self.stats.note_step()
        if self._diagnostics:
            self._diagnostics.after_batch(merged=merged)
        return update

    def end_step(self) -> None:
        """Call this once a step has been taken, after the hooks that follow it."""
        if self._diagnostics:
            self._diagnostics.end_step()

    def agreed_weights(self) -> contextlib.AbstractContextManager[None]:
        """Put the weights for validation and checkpoints into the module. A lone peer's own are the newest."""
        return contextlib.nullcontext() if self.rounds.alone else self._state.shared.in_module()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Within this, the module and the optimizers hold what a checkpoint should."""
        optimizers = self._state.optimizers
        if not self.stepper.gradients.started:
            optimizers.refresh()
        with optimizers.as_at_last_refresh(), self._loop.saving(), self.agreed_weights():
            yield

    def finish(self, *, run_is_over: bool) -> None:
        """Say goodbye in good order, so that peers that are behind can still get the last state."""
        self._state.optimizers.refresh()
        if self._client.connected and run_is_over:
            _finished_with[self._settings.run_id] = self._client.members
        self._client.close(self._snapshots.capture, finished=run_is_over)
        if dropped := self.stepper.gradients.counter.dropped:
            log.info(f"Swarm: batches dropped: {', '.join(f'{count} {why}' for why, count in dropped.items())}.")

    def close(self) -> None:
        """Leave the swarm, and undo every change to the user's objects."""
        self._patches.close()

    def _join(self) -> tuple[list[str], bool]:
        settings, clock = self._settings, self._state.clock
        facts = settings.facts | describe_tensors(self._loop.module)
        avoid = () if clock.step else _finished_with.get(settings.run_id, ())
        self._client.connect(settings.run_id, Spec(facts), clock.step, clock.samples, avoid)
        greet(self._endpoint, self._client, settings.run_id)
        return self._endpoint.addresses, self._client.outdated

    def _check_interrupt(self) -> None:
        self._loop.check_interrupt()
        self._replica.check()
