"""The names under which peers know a model's parts, which are the same with and without `torch.compile`."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeVar

from torch.nn import Module, Parameter

T = TypeVar("T")

_COMPILED = "_orig_mod"


def plain_name(name: str) -> str:
    """Remove what `torch.compile(submodule)` adds to a name."""
    if _COMPILED not in name:
        return name
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def plain_keys(named: Mapping[str, T]) -> dict[str, T]:
    """Return a copy with plain names as keys. A compiled module's entry replaces that of its wrapper."""
    return {plain_name(name): value for name, value in named.items()}


def named_parameters(module: Module) -> dict[str, Parameter]:
    """Return a module's parameters by their plain names."""
    return plain_keys(dict(module.named_parameters()))


def named_modules(module: Module) -> dict[str, Module]:
    """Return a module's submodules by their plain names, without the wrappers of compiled ones."""
    return plain_keys(dict(module.named_modules()))


def renamed_for(module: Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `state_dict` with this module's keys, whichever parts were compiled where it was saved."""
    paths = {plain_name(name): name for name, _ in module.named_modules(remove_duplicate=False)}

    def own_key(key: str) -> str:
        path = key = plain_name(key)
        while path:
            path = path.rpartition(".")[0]
            if path in paths:
                return f"{paths[path]}.{key.removeprefix(path).lstrip('.')}".lstrip(".")
        return key

    renamed: Any = OrderedDict((own_key(key), value) for key, value in state.items())
    if versions := getattr(state, "_metadata", None):
        renamed._metadata = {paths.get(name, name): each for name, each in plain_keys(versions).items()}
    return renamed
