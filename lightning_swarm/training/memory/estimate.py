"""What training needs in device memory besides activations, and which settings would save how much."""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from torch.nn import Module
from torch.optim import SGD, Optimizer

from lightning_swarm.config.algorithms import DiLoCo
from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import log
from lightning_swarm.exchange.compressors import COMPRESSIONS
from lightning_swarm.training.optim.eight_bit import is_bitsandbytes

_EIGHT_BIT_BYTES = 2 * (1 + 4 / 256)  # Two moments, with a scale for each block.


@dataclass(frozen=True)
class Estimate:
    """The bytes that training needs on the device, by purpose."""

    weights: int
    gradients: int
    accumulator: int
    optimizer_state: int
    compression: int
    """The error feedback's residual."""
    outer_state: int
    """DiLoCo's shared weights, sent weights and momentum, which are on the host."""
    trained_values: int

    @property
    def to_come(self) -> int:
        """All but the weights, which are in place when training starts."""
        return self.gradients + self.accumulator + self.optimizer_state + self.compression + self.outer_state

    def __str__(self) -> str:
        return (
            f"weights {size(self.weights)}, gradients {size(self.gradients)}, accumulator {size(self.accumulator)}, "
            f"optimizer state {size(self.optimizer_state)}"
            + f", compression {size(self.compression)}" * bool(self.compression)
            + f", DiLoCo {size(self.outer_state)}" * bool(self.outer_state)
        )


def size(count: float) -> str:
    """Format a number of bytes."""
    unit, name = next(((unit, name) for unit, name in [(1e9, "GB"), (1e6, "MB")] if count >= unit), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"


def estimate(module: Module, optimizers: Sequence[Optimizer], settings: Settings, device: torch.device) -> Estimate:
    """Estimate the device's memory. Without optimizers, as when the weights alone do not fit, Adam is assumed."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    values, gradients = sum(p.numel() for p in trained), sum(p.nbytes for p in trained)
    state = sum(
        parameter.numel() * _state_bytes(optimizer, group, parameter.itemsize)
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad
    )
    offloaded = settings.optimizer.offload_optimizer and device.type != "cpu"
    reused = settings.optimizer.reuse_grad_buffers and gradients >= 4 * values
    vector, diloco = max(4 * values, gradients), settings.algorithm if isinstance(settings.algorithm, DiLoCo) else None
    codecs = [settings.grad_codec, diloco.compression if diloco and not offloaded else None]
    copies = [COMPRESSIONS[name].compressor.state_copies for name in codecs if name in COMPRESSIONS]
    return Estimate(
        weights=sum(tensor.nbytes for tensor in [*module.parameters(), *module.buffers()]),
        gradients=gradients,
        accumulator=0 if reused else vector,
        optimizer_state=0 if offloaded else int(state) if optimizers else 2 * gradients,
        compression=vector * max(copies, default=0),
        outer_state=2 * gradients + vector if diloco and device.type == "cpu" else 0,
        trained_values=values,
    )


def report(needs: Estimate, settings: Settings, device: torch.device) -> None:
    """Log the estimate, as a warning if it exceeds the free memory."""
    free = psutil.virtual_memory().available
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    line = f"Swarm: memory on {device}, without activations: {needs}. With the weights in place, {size(free)} is free."
    if needs.to_come > free:
        log.warning(f"{line} That is too little. {savings(needs, settings, device)}")
    else:
        log.info(line)


def explain_out_of_memory(
    error: BaseException, module: Module, optimizers: Sequence[Optimizer], settings: Settings, device: torch.device
) -> None:
    """If `error` is a lack of memory, add to its message the settings that would save some."""
    on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    if on_host or isinstance(error, torch.cuda.OutOfMemoryError) or type(error) is MemoryError:
        needs = estimate(module, optimizers, settings, device)
        advice = f"Besides activations, training needs: {needs}. {savings(needs, settings, device)}"
        error.args = (f"{error}\n\n{advice}", *error.args[1:])


def savings(needs: Estimate, settings: Settings, device: torch.device) -> str:
    """List the settings that would save memory, and how much."""
    saved = {
        'memory={"optimizer_state": "8bit"}': needs.optimizer_state - 1.01 * _EIGHT_BIT_BYTES * needs.trained_values,
        "offload_optimizer=True": needs.optimizer_state * (device.type != "cpu"),
        "reuse_grad_buffers=True": needs.accumulator * (needs.gradients >= needs.accumulator),
    }
    lines = [f"{setting} would save {size(count)}" for setting, count in saved.items() if count > 0]
    if not settings.memory.activation_checkpointing:
        in_use = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        activations = in_use - needs.weights - needs.to_come
        amount = f", which had reached {size(activations)}" * (activations > 0)
        lines.append(f'memory={{"activation_checkpointing": ["YourBlock"]}} would save most activations{amount}')
    lines.append("a smaller batch saves activations in proportion, and leaves the step as it is")
    return "Of the swarm's options:\n" + "\n".join(f"  - {line}" for line in lines)


def _state_bytes(optimizer: Optimizer, group: dict[str, object], itemsize: int) -> float:
    if is_bitsandbytes(optimizer):
        return _EIGHT_BIT_BYTES if "8bit" in type(optimizer).__name__ else 8
    return itemsize * (bool(group["momentum"]) if isinstance(optimizer, SGD) else 2)
