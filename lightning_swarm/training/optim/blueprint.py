"""Describing optimizers and schedulers by name, so that a joiner or a resumed run can rebuild them after changes.

A class is looked for among those that this process has loaded. A peer or a file can never cause an import.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler

from lightning_swarm.errors import SwarmMismatchError, printable
from lightning_swarm.training.names import named_parameters, plain_name
from lightning_swarm.training.optim import eight_bit
from lightning_swarm.training.optim.schedulers import attach, nested, optimizer_of

Blueprint = dict[str, Any]
_PLAIN = (bool, int, float, str, tuple, list, type(None))


def describe_optimizer(optimizer: Optimizer, module: Module) -> Blueprint:
    """Return an optimizer's class, its defaults and the names of the parameters in each group."""
    names = {id(parameter): name for name, parameter in named_parameters(module).items()}
    return {
        "class": _class_name(type(optimizer)),
        "defaults": {key: value for key, value in optimizer.defaults.items() if type(value) in _PLAIN},
        "groups": [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups],
        "dormant": [names[id(parameter)] for parameter in _dormant(optimizer)],
    }


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return an optimizer's `state_dict`, with the state of parameters that have left its groups."""
    with _with_dormant_group(optimizer, _dormant(optimizer)):
        return optimizer.state_dict()


def arrange_optimizer(blueprint: Blueprint, own: Optimizer | None, module: Module) -> Optimizer:
    """Return an optimizer of the described class and groups: `own` if it is of that class."""
    groups = [{"params": _look_up(names, module)} for names in blueprint["groups"]]
    if own is None or _class_name(type(own)) != blueprint["class"]:
        kind = _find_class(Optimizer, blueprint["class"])
        accepted = inspect.signature(kind).parameters
        own = kind(groups, **{key: value for key, value in blueprint["defaults"].items() if key in accepted})
    elif [list(map(id, each["params"])) for each in own.param_groups] != [list(map(id, g["params"])) for g in groups]:
        own.param_groups = [own.defaults | group for group in groups]
    own.defaults |= blueprint["defaults"]
    return own


def load_optimizer_state(
    optimizer: Optimizer,
    blueprint: Blueprint,
    state: Mapping[str, Any],
    module: Module,
    load: Callable[[Optimizer, dict[str, Any]], None],
) -> None:
    """Load what `optimizer_state` returned into an arranged optimizer, by calling `load`."""
    with _with_dormant_group(optimizer, _look_up(blueprint["dormant"], module)):
        # Settings that are not data, such as functions, do not travel, and stay this peer's own.
        groups = [
            {key: value for key, value in own.items() if type(value) not in _PLAIN} | saved
            for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=True)
        ]
        load(optimizer, {**state, "param_groups": groups})


def load_state_dict(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Replace an optimizer's state, without holding the old and the new one at once."""
    if eight_bit.is_bitsandbytes(optimizer):
        eight_bit.load_state(optimizer, state)
        return
    optimizer.state.clear()
    optimizer.load_state_dict(state)
    # Fused kernels need the parameter's memory format, which the state's source may not have had.
    for parameter, entries in optimizer.state.items():
        for key, value in entries.items() if isinstance(parameter, Parameter) else ():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                entries[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def describe_scheduler(scheduler: Any, optimizers: Sequence[Optimizer]) -> Blueprint:
    """Return a scheduler's class, its nested schedulers and the index of its optimizer."""
    optimizer = optimizer_of(scheduler, optimizers)
    assert optimizer is not None
    return {"optimizer": optimizers.index(optimizer), **_structure(scheduler)}


def arrange_scheduler(blueprint: Blueprint, own: Any, optimizers: Sequence[Optimizer]) -> Any:
    """Return a scheduler that can load the described one's state, or None if that needs functions that `own` lacks."""
    if own is None or not _fits(blueprint, _structure(own)):
        own = _blank_scheduler(blueprint)
    for each in nested(own) if own is not None else ():
        attach(each, optimizers[blueprint["optimizer"]])
    return own


def _dormant(optimizer: Optimizer) -> list[Parameter]:
    """Return the parameters that have left the groups, and whose state is kept in case they return."""
    grouped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [key for key in optimizer.state if isinstance(key, Parameter) and id(key) not in grouped]


@contextlib.contextmanager
def _with_dormant_group(optimizer: Optimizer, dormant: list[Parameter]) -> Iterator[None]:
    """Put the parameters into a temporary group, as optimizers save and load only the state of grouped ones."""
    if dormant:
        optimizer.param_groups.append(optimizer.defaults | {"params": dormant})
    try:
        yield
    finally:
        if dormant:
            optimizer.param_groups.pop()


def _look_up(names: list[str], module: Module) -> list[Parameter]:
    parameters, names = named_parameters(module), list(map(plain_name, names))
    if missing := [name for name in names if name not in parameters]:
        raise SwarmMismatchError(
            f"The optimizer to be restored trains {printable(missing[0])}, which this model lacks."
        )
    return [parameters[name] for name in names]


def _structure(scheduler: Any) -> Blueprint:
    functions = [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, "_scale_fn_custom", None)]
    return {
        "class": _class_name(type(scheduler)),
        "functions": sorted({_function_name(function) for function in functions if function is not None}),
        "inner": [_structure(inner) for inner in getattr(scheduler, "_schedulers", ())],
    }


def _fits(wanted: Blueprint, own: Blueprint) -> bool:
    return (
        (wanted["class"], len(wanted["inner"])) == (own["class"], len(own["inner"]))
        and set(wanted["functions"]) <= set(own["functions"])
        and all(map(_fits, wanted["inner"], own["inner"]))
    )


def _blank_scheduler(blueprint: Blueprint) -> Any:
    inner = [_blank_scheduler(each) for each in blueprint["inner"]]
    if blueprint["functions"] or None in inner:
        return None
    scheduler = object.__new__(_find_class(LRScheduler, blueprint["class"]))
    if inner:
        scheduler._schedulers = inner
    if isinstance(scheduler, CyclicLR):
        scheduler._scale_fn_custom = None
    return scheduler


def _function_name(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__qualname__", type(function).__qualname__)


def _class_name(kind: type) -> str:
    # The package and not the module, as a class may move between a package's modules from version to version.
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _find_class(base: type, name: str) -> Any:
    candidates: list[type] = base.__subclasses__()
    for kind in candidates:
        if _class_name(kind) == name:
            return kind
        candidates += kind.__subclasses__()
    raise SwarmMismatchError(f"The run has changed to {printable(name)}, which is not loaded here. Import it first.")
