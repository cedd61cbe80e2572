"""Finding the user's own objects inside the wrappers of Fabric, DDP and `torch.compile`, without importing Fabric."""

from collections.abc import Sequence
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_swarm.patches import Patches

_SHARDED = ("FullyShardedDataParallel", "FSDPModule", "DTensor", "DeepSpeedEngine", "ZeroRedundancyOptimizer")


def unwrap_model(model: Module) -> Module:
    """Return the module whose parameters have the names that the user gave them."""
    if _is_a(model, "_FabricModule") or isinstance(model, DistributedDataParallel):
        return unwrap_model(model.module)  # type: ignore[arg-type]
    return unwrap_model(vars(model)["_modules"]["_orig_mod"]) if "_orig_mod" in model._modules else model


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    """Return the optimizer that does the update."""
    return optimizer.optimizer if _is_a(optimizer, "_FabricOptimizer") else optimizer


def unwrap_loader(loader: Any) -> Any:
    """Return the loader that draws the samples."""
    return loader._dataloader if _is_a(loader, "_FabricDataLoader") else loader


def fabric_scaler(optimizer: Any) -> Any:
    """Return the `GradScaler` of the Fabric that has set up an optimizer, if there is one."""
    return getattr(optimizer._strategy.precision, "scaler", None) if _is_a(optimizer, "_FabricOptimizer") else None


def refuse_sharding(model: Module, optimizers: Sequence[Optimizer]) -> None:
    """Raise if ranks hold different parts of the model or its optimizer, as summing those would mix them up."""
    for part in [*model.modules(), *model.parameters(), *optimizers]:
        if _is_a(part, *_SHARDED):
            raise ValueError(
                f"The model or its optimizer is sharded ({type(part).__name__}), but every rank of a peer has to hold "
                'all of both. Use Fabric(strategy="ddp"), or no wrapper.'
            )


def switch_off_ddp(model: Module, patches: Patches) -> None:
    """Keep DDP from reducing in every batch, as the swarm sums the ranks' gradients once in a step."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            patches.enter_context(module.no_sync())


def _is_a(value: object, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)
