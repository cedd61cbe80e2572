"""The strategy's options and hooks, for the `DDPStrategy` of either of Lightning's packages."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from lightning_swarm.config.algorithms import DiLoCo
from lightning_swarm.config.changes import Change
from lightning_swarm.config.options import MemoryOptions, NetworkOptions, OptimizerOptions
from lightning_swarm.config.settings import DEFAULT_RUN_ID, check_settings
from lightning_swarm.files import write_atomically
from lightning_swarm.runtime.watchdog import Watchdog
from lightning_swarm.strategy._internals.binding import Rebindable
from lightning_swarm.strategy._internals.environment import choose_environment
from lightning_swarm.strategy._internals.launcher import SingleProcessLauncher
from lightning_swarm.strategy._internals.loggers import claim_log_folders
from lightning_swarm.strategy._internals.packages import package_of
from lightning_swarm.strategy.fit import Fit
from lightning_swarm.strategy.run import Run
from lightning_swarm.telemetry.stats import SwarmStats
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.memory import activations, estimate
from lightning_swarm.training.names import renamed_for
from lightning_swarm.training.optim.blueprint import optimizer_state
from lightning_swarm.training.replica.launch import form_replica
from lightning_swarm.training.replica.replica import Replica
from lightning_swarm.transport.auth.identity import Identity
from lightning_swarm.transport.engine import CompressionBase

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

T = TypeVar("T")

_NOT_OPTIONS = ("self", "flat_optimizer_kwargs", "__class__")


class SwarmStrategyBase(Rebindable):
    """Trains one model together with every other peer of the same run.

    Args:
        target_batch_size: The samples in one step, counted over the whole swarm.
        run_id: Any text. Peers train together only if theirs is the same. An invite brings its own.
        initial_peers: Addresses of any live peer, or of a hivemind DHT node. Unset, they are read from the variable
            PL_INITIAL_PEERS or INITIAL_PEERS. Those in SWARM_INVITE are added. With none, this peer starts a swarm.
        host_maddrs: Addresses to listen on. Unset, a free port on every IPv4 interface, or on loopback alone if all
            initial peers are there.
        client_mode: Whether other peers cannot call this one. Unset, it finds that out.
        min_peers: No step is taken with fewer peers.
        samples_per_epoch: Unset, the length of the first peer's training set.
        batch_size: The samples in one local batch. Unset, it is read from every batch.
        algorithm: Unset, every step applies the exact mean gradient. `DiLoCo()` is for slow links.
        grad_compression: "fp16", "8bit", "4bit" or a hivemind compression. What is rounded away is sent later.
        state_averaging_compression: The same choices, for large buffers that differ between peers.
        optimizer_kwargs: How rounds run.
        network: Who may join, and how long to wait for other machines.
        memory: Ways to fit a larger model.
        changes: Planned changes to what is trained.
        scheduler_fn: Makes a scheduler that moves with each step, in the place of those of configure_optimizers.
        verbose: Log a line for every step.
    """

    strategy_name = "swarm"

    def __init__(
        self,
        target_batch_size: int,
        *,
        run_id: str = DEFAULT_RUN_ID,
        initial_peers: list[str] | str | None = None,
        host_maddrs: list[str] | str | None = None,
        client_mode: bool | None = None,
        min_peers: int = 1,
        samples_per_epoch: int | None = None,
        batch_size: int | None = None,
        algorithm: DiLoCo | dict[str, Any] | None = None,
        grad_compression: CompressionBase | str | None = None,
        state_averaging_compression: CompressionBase | str | None = None,
        optimizer_kwargs: OptimizerOptions | dict[str, Any] = OptimizerOptions(),  # noqa: B008, it is frozen
        network: NetworkOptions | dict[str, Any] = NetworkOptions(),  # noqa: B008
        memory: MemoryOptions | dict[str, Any] = MemoryOptions(),  # noqa: B008
        changes: list[Change] | None = None,
        scheduler_fn: Callable[[Optimizer], LRScheduler] | None = None,
        verbose: bool = False,
        **flat_optimizer_kwargs: Any,
    ) -> None:
        arguments = {name: each for name, each in locals().items() if name not in _NOT_OPTIONS}
        super().__init__()
        self.settings = check_settings("SwarmStrategy", **arguments, **flat_optimizer_kwargs)
        self._clock = Clock()
        self._identity = Identity()
        self._replica = Replica(torch.device("cpu"))
        self._watchdog: Watchdog | None = None
        self._fit: Fit | None = None
        self._run: Run | None = None
        self._last_stats = SwarmStats()

    @override
    def __str__(self) -> str:
        return f"SwarmStrategy({self.settings.target_batch_size})"

    @property
    def addresses(self) -> list[str]:
        """What other peers can pass as `initial_peers`. Known from `on_train_start` until `fit` ends."""
        return self._run.engine.addresses if self._run else []

    @property
    def invite(self) -> str | None:
        """What other peers can set as SWARM_INVITE. It holds the secret. Known when `addresses` is, on rank 0."""
        return self._run.engine.invite if self._run else None

    @property
    def stats(self) -> SwarmStats:
        """This peer's figures, now or from when `fit` ended."""
        return self._run.stats if self._run else self._last_stats

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        """Within this, the module holds the weights that all peers agree on. Under DiLoCo, it otherwise may not."""
        return self._fit.state.shared.in_module() if self._fit else contextlib.nullcontext()

    @override
    def set_world_ranks(self) -> None:
        self.cluster_environment = choose_environment(self)
        super().set_world_ranks()

    @override
    def _configure_launcher(self) -> None:
        if self.world_size > 1:
            super()._configure_launcher()
        else:
            self._launcher = cast(Any, SingleProcessLauncher())

    @override
    def setup_distributed(self) -> None:
        self._watchdog = Watchdog(self.settings.network.wait_timeout)
        self._replica = Replica(self.root_device)
        if self.world_size > 1:
            start, network = super().setup_distributed, self.settings.network
            self._replica = form_replica(
                start, self._watchdog, network, self.root_device, one_machine=self.num_nodes == 1
            )

    @override
    def setup_environment(self) -> None:
        self._running, trainer = True, self._trainer
        super().setup_environment()
        if self.is_global_zero:
            claim_log_folders(trainer)
        if self._fit and self._fit.loops.trainer is not trainer:
            self._fit, self.optimizers, self.lr_scheduler_configs = None, [], []
        if self._fitting:
            assert self._watchdog is not None
            if not trainer.global_step:
                self._clock = Clock()
            self._fit = Fit(trainer, self.settings, self._replica, self._clock, self._watchdog, self._train)

    @override
    def setup(self, trainer: "Trainer") -> None:
        module, fitting = trainer.lightning_module, self._fitting
        if fitting and self.world_size > 1:
            self._apply_layer_sync(module)
        if fitting and self._fit:
            activations.apply(module, self.settings.memory.activation_checkpointing, self._fit.patches)
        package_of(self).strategies.Strategy.setup(self, trainer)
        if not fitting:
            self._replica.broadcast_module(module)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._replica.gather(None)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._replica.gather(obj if self._replica.rank == src else None)[src]  # type: ignore[return-value]

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if self._replica.size == 1:
            return tensor
        with self._replica.collective("a reduction, such as of a value logged with sync_dist=True"):
            return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._run:
            self._run.note_all_gather()
        if self.world_size == 1 and group in (None, torch.distributed.group.WORLD):
            return torch.stack([tensor if sync_grads else tensor.detach()])
        with self._replica.collective("all_gather"):
            return super().all_gather(tensor, group, sync_grads)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._watchdog:
            self._watchdog.reprieve()
        if self._fitting:
            module = self._trainer.lightning_module
            estimate.explain_out_of_memory(exception, module, self.optimizers, self.settings, self.root_device)
        self._replica.announce_failure(exception)

    @override
    def _setup_model(self, model: Module) -> Any:
        # No DDP wrapper: it would reduce in every batch, and miss parameters that are unfrozen later.
        return model

    @override
    def setup_optimizers(self, trainer: "Trainer") -> None:
        super().setup_optimizers(trainer)
        if self.settings.scheduler_fn:
            self._replace_schedulers(self.settings.scheduler_fn)
        if self._fit:
            self._fit.state.optimizers.configured += 1

    @override
    def teardown(self) -> None:
        if self._fit:
            self._fit.patches.close()
        if self._watchdog:
            self._watchdog.stop()
        replica, self._replica, self._watchdog = self._replica, Replica(self.root_device), None
        self._running = False
        replica.close()
        super().teardown()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer_state(optimizer)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self._fit and "optimizer_states" in checkpoint:
            self._fit.save(checkpoint)
        save = partial(super().save_checkpoint, checkpoint, storage_options=storage_options)
        if self.is_global_zero and type(self.checkpoint_io) is package_of(self).plugins.TorchCheckpointIO:
            write_atomically(filepath, save)
        else:
            save(filepath)

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # A peer that shares the folder was quicker.
            super().remove_checkpoint(filepath)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        weights = renamed_for(self.lightning_module, checkpoint["state_dict"])
        super().load_model_state_dict({**checkpoint, "state_dict": weights}, strict)
        if self._fit and self._fitting:
            self._fit.load_clock(checkpoint)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._fit is not None
        self._fit.load_optimizers(cast(dict[str, Any], checkpoint))

    @override
    def __getstate__(self) -> dict[str, Any]:
        connected = {"_fit": None, "_run": None, "_watchdog": None, "_replica": Replica(torch.device("cpu"))}
        return super().__getstate__() | connected | {"_identity": Identity(), "_clock": replace(self._clock)}

    @property
    def _fitting(self) -> bool:
        return self._trainer.state.fn == "fit"

    @property
    def _trainer(self) -> "Trainer":
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def _replace_schedulers(self, make: Callable[[Optimizer], LRScheduler]) -> None:
        if not self._trainer.lightning_module.automatic_optimization:
            raise ValueError("scheduler_fn needs automatic optimization. Return schedulers from configure_optimizers.")
        for group in self.optimizers[0].param_groups:  # A scheduler that is replaced has set its first rate already.
            group["lr"] = group.pop("initial_lr", group["lr"])
        config = package_of(self).utilities.types.LRSchedulerConfig
        self.lr_scheduler_configs = [config(make(self.optimizers[0]), interval="step")]

    def _train(self, run_loop: Callable[[], None]) -> None:
        assert self._fit is not None
        if not self._fit.prepare():
            run_loop()
            return
        self._run = Run(self._fit, self._replica, self.settings, self._identity)
        try:
            self._run.train(run_loop)
        finally:
            self._last_stats, self._run = self._run.stats, None
