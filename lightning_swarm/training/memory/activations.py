"""Activation checkpointing for chosen modules, which keep their names, types and running statistics."""

import contextlib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList
from torch.utils.checkpoint import checkpoint

from lightning_swarm.errors import printable
from lightning_swarm.patches import Patches
from lightning_swarm.training.names import plain_name


def apply(model: Module, wanted: Sequence[str | type], patches: Patches) -> None:
    """Make the modules that match `wanted` recompute their activations, until `patches` is closed."""
    modules = _select(model, wanted)
    for module in modules:
        patches.set(module, "forward", checkpointed_forward(module))
    for module in model.modules() if modules else ():
        # A transformers model would otherwise append to its cache of keys again in the second pass.
        if getattr(getattr(module, "config", None), "use_cache", False):
            patches.set(module.config, "use_cache", False)


def _select(model: Module, wanted: Sequence[str | type]) -> list[Module]:
    """The outermost modules that match a class, a class name, or a pattern of module names."""
    named = [(name, module) for name, module in model.named_modules() if name]
    # Containers have no forward, and a pattern like "blocks.*" means their items.
    callable_ones = [(name, module) for name, module in named if not isinstance(module, ModuleList | ModuleDict)]
    matched: dict[str, Module] = {}
    for item in wanted:
        found = {name: module for name, module in callable_ones if _matches(item, name, module)}
        if not found:
            classes = ", ".join(dict.fromkeys(type(module).__name__ for _, module in callable_ones))
            raise ValueError(
                f"activation_checkpointing names {printable(repr(item))}, which matches no module. "
                f"The model has these classes: {printable(classes, 600)}."
            )
        matched |= found
    return [module for name, module in matched.items() if not _ancestors(name) & matched.keys()]


def checkpointed_forward(module: Module) -> Callable[..., Any]:
    """Return a `forward` for the module that recomputes its activations in the backward pass."""
    norms = [each for each in module.modules() if getattr(each, "track_running_stats", False)]
    return partial(_run_checkpointed, module.forward, norms)


def _run_checkpointed(forward: Callable[..., Any], norms: list[Module], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def by_position(*values: Any) -> Any:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    # `checkpoint` restores the random state only of devices that it finds among the positional arguments.
    values = (*args, *kwargs.values())
    if not norms or torch.compiler.is_compiling():  # A compiled graph updates statistics once by itself.
        return checkpoint(by_position, *values, use_reentrant=False)
    contexts = contextlib.nullcontext(), _StatisticsKept(norms)
    return checkpoint(by_position, *values, use_reentrant=False, context_fn=lambda: contexts)


class _StatisticsKept:
    """The second forward pass updates copies of BatchNorm's statistics, so that a batch counts once."""

    def __init__(self, norms: list[Module]) -> None:
        self._norms = norms

    def __enter__(self) -> None:
        self._real = [(norm, *named) for norm in self._norms for named in norm.named_buffers(recurse=False)]
        for norm, name, buffer in self._real:
            setattr(norm, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for norm, name, buffer in self._real:
            setattr(norm, name, buffer)


def _matches(item: str | type, name: str, module: Module) -> bool:
    if isinstance(item, type):
        return isinstance(module, item)
    kinds = type(module).__mro__
    by_name = fnmatchcase(plain_name(name), plain_name(item))
    return by_name or any(item in (k.__name__, f"{k.__module__}.{k.__name__}") for k in kinds)


def _ancestors(name: str) -> set[str]:
    return {name[:position] for position, character in enumerate(name) if character == "."}
