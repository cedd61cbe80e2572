"""The public interface for plain PyTorch loops and for Fabric."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import Self

from lightning_swarm.config import checks
from lightning_swarm.config.settings import check_settings
from lightning_swarm.errors import SwarmError
from lightning_swarm.telemetry.stats import SwarmStats
from lightning_swarm.training import wrappers
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.loop import TrainingLoop, scheduler_configs
from lightning_swarm.training.names import renamed_for
from lightning_swarm.training.plain_run import PlainRun
from lightning_swarm.training.state.training_state import CHECKPOINT_KEY, TrainingState
from lightning_swarm.transport.auth.identity import Identity

T = TypeVar("T")


class CollaborativeOptimizer:
    """Trains a model together with every other peer of the same run, from a loop of your own.

    ```python
    with CollaborativeOptimizer(model, optimizer, scheduler=scheduler, target_batch_size=4096) as swarm:
        for batch in swarm.batches(loader, max_steps=1000):
            model(batch).backward()
            swarm.step()
    ```

    If a process group has been started, its ranks are one peer.

    Args:
        model: The model, on its device. It may be wrapped by Fabric, DDP or `torch.compile`.
        optimizer: Its optimizer, or a list of them.
        target_batch_size: The samples in one step, counted over the whole swarm.
        scheduler: A scheduler, a list of them, or a function that makes one from the optimizer. The swarm steps it.
        scheduler_interval: Whether schedulers move with each step or each epoch.
        scaler: The `GradScaler` that scales the loss. The swarm unscales the gradients, and updates it.
        max_grad_norm: Clip the swarm's mean gradient to this norm.
        **options: Any other argument of `SwarmStrategy`.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        target_batch_size: int,
        scheduler: LRScheduler | Sequence[LRScheduler] | Callable[[Optimizer], LRScheduler] | None = None,
        scheduler_interval: Literal["step", "epoch"] = "step",
        scaler: torch.amp.GradScaler | None = None,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        self.settings = check_settings("CollaborativeOptimizer", target_batch_size=target_batch_size, **options)
        given = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not isinstance(model, Module):
            raise checks.bad_value("model", "a torch.nn.Module", type(model))
        if not given or not all(isinstance(each, Optimizer) for each in given):
            raise checks.bad_value("optimizer", "a torch.optim.Optimizer, or a list of them", type(optimizer))
        wrappers.refuse_sharding(model, given)
        self._max_grad_norm = None if max_grad_norm is None else checks.positive("max_grad_norm", max_grad_norm)
        self._model = model
        self._scaler = scaler or wrappers.fabric_scaler(given[0])
        optimizers = [wrappers.unwrap_optimizer(each) for each in given]
        schedulers = scheduler_configs(scheduler or self.settings.scheduler_fn, scheduler_interval, given)
        self._loop = TrainingLoop(wrappers.unwrap_model(model), optimizers, schedulers)
        self._state = TrainingState(self._loop, self.settings, Clock())
        self._state.set_epoch_length(self.settings.samples_per_epoch)
        self._identity = Identity()
        self._last_stats = SwarmStats()
        self._run: PlainRun | None = None

    def __enter__(self) -> Self:
        """Join the swarm, or start one. A joiner's model and optimizer then hold the swarm's state."""
        if self._run:
            raise SwarmError("This CollaborativeOptimizer is connected already. Use one `with` block at a time.")
        run = PlainRun(self._model, self._loop, self._state, self.settings, self._max_grad_norm)
        run.connect(self._identity, self._scaler)
        self._run = run
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Leave the swarm."""
        run = self._connected
        try:
            run.close(error)
        finally:
            self._last_stats, self._run = run.engine.stats.read(), None

    def batches(
        self, loader: Iterable[T], *, max_steps: int | None = None, max_epochs: int | None = None
    ) -> Iterator[T]:
        """Yield this peer's batches until the swarm reaches a limit, going through `loader` as often as needed.

        The limits count from the start of the run. At a limit, all peers hold the same model, so validate and save
        there, and call this again with a higher one.
        """
        self._loop.max_steps = None if max_steps is None else checks.count("max_steps", max_steps, minimum=0)
        self._loop.max_epochs = None if max_epochs is None else checks.count("max_epochs", max_epochs, minimum=0)
        return self._connected.batches(loader)

    def step(self, loss: Tensor | None = None) -> bool:
        """Add the batch's gradients to the swarm's step, and clear them. Return whether that step has been taken.

        The loss has to be a mean over the batch. Pass it to have its mean over the swarm in `stats` and the monitor.
        """
        return self._connected.step(loss)

    @property
    def global_step(self) -> int:
        """The steps that the swarm has taken. It passes over steps that needed no batch from this peer."""
        return self._state.clock.step

    @property
    def current_epoch(self) -> int:
        """The epochs that the swarm has completed."""
        return self._state.clock.epoch

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers in use. Assign to an item to replace one."""
        return self._loop.optimizers

    @property
    def schedulers(self) -> list[LRScheduler]:
        """The schedulers in use."""
        return [config.scheduler for config in self._loop.schedulers]

    @property
    def stats(self) -> SwarmStats:
        """This peer's figures, now or from when it left."""
        return self._run.engine.stats.read() if self._run else self._last_stats

    @property
    def addresses(self) -> list[str]:
        """What other peers can pass as `initial_peers`, while this one is connected."""
        return self._run.engine.addresses if self._run else []

    @property
    def invite(self) -> str | None:
        """What other peers can set as SWARM_INVITE. It holds the secret. Known when `addresses` is, on rank 0."""
        return self._run.engine.invite if self._run else None

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        """Within this, the model holds the weights that all peers agree on. Under DiLoCo, it otherwise may not."""
        return self._state.shared.in_module()

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint for `torch.save`, with the model's weights. Like torch's own, it shares their memory."""
        with self._run.engine.saving() if self._run else contextlib.nullcontext():
            weights = self._loop.module.state_dict()
            position = self._run.data_position if self._run else self._state.data_position
            return {
                "global_step": self.global_step,
                "epoch": self.current_epoch,
                # Under DiLoCo, the module holds the shared weights only for the moment.
                "state_dict": copy.deepcopy(weights) if self._state.shared.diverged else weights,
                **self._state.optimizers.states(),
                "scaler": self._scaler.state_dict() if self._scaler else {},
                CHECKPOINT_KEY: self._state.checkpoint_entry(position),
            }

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Resume from what `state_dict` returned. Call this before the `with` block."""
        if self._run:
            raise SwarmError("A checkpoint cannot be loaded while the peer is in a swarm. Load it before `with`.")
        if CHECKPOINT_KEY not in checkpoint:
            raise SwarmError(
                "This is not a checkpoint of a swarm. To start from its weights, load them into the model instead."
            )
        self._state.load_clock(checkpoint[CHECKPOINT_KEY])
        self._state.set_epoch_length(self.settings.samples_per_epoch or self._state.clock.samples_per_epoch)
        self._loop.module.load_state_dict(renamed_for(self._loop.module, checkpoint["state_dict"]))
        self._state.load_optimizers(checkpoint)
        if self._scaler and checkpoint.get("scaler"):
            self._scaler.load_state_dict(checkpoint["scaler"])

    @property
    def _connected(self) -> PlainRun:
        if self._run is None:
            raise SwarmError("This peer is not connected. Train inside `with CollaborativeOptimizer(...) as swarm:`.")
        return self._run
