"""The arguments of `HivemindStrategy` and `hivemind.Optimizer`: each has its effect, or is refused with a way out."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lightning_swarm.config import checks
from lightning_swarm.config.options import OptimizerOptions
from lightning_swarm.transport.engine import compression

_OWN_OPTIMIZER = "return the optimizer and its scheduler from configure_optimizers, as in plain Lightning"
REFUSED = {
    "dht": "the strategy runs its own DHT node. Pass the node's address as initial_peers",
    "optimizer": _OWN_OPTIMIZER,
    "params": _OWN_OPTIMIZER,
    "scheduler": _OWN_OPTIMIZER,
    "scheduler_fn": _OWN_OPTIMIZER,
    "delay_state_averaging": "equal parameters cost no transfer. Raise average_state_every to compare them less often",
    "auxiliary": "every peer trains. For a meeting point without a model, run lightning-swarm seed",
    "grad_averager_factory": 'the exchange is built in. Set grad_compression="4bit" to send less',
    "load_state_compression": "a joiner needs the exact state, or it would drift. Leave it out",
    "average_opt_statistics": "peers apply the same updates, so their optimizer states are equal. Leave it out",
    "extra_tensors": "a module's buffers are shared already. Register these tensors with register_buffer",
    "averager_opts": "there is no averager to configure. The timeouts are in optimizer_kwargs and network",
    "tracker_opts": "progress is counted exactly, with no tracker. Leave it out",
    "performance_ema_alpha": "speeds are the median of recent batches. Leave it out",
}
# hivemind.Optimizer takes these too, so they may arrive among its options.
_STRATEGY_ARGUMENTS = {
    "target_batch_size": "target_batch_size",
    "run_id": "run_id",
    "batch_size_per_step": "batch_size",
    "grad_compression": "grad_compression",
    "state_averaging_compression": "state_averaging_compression",
    "client_mode": "client_mode",
    "verbose": "verbose",
}


def sort_out(
    optimizer_kwargs: Any, flat: Mapping[str, Any], arguments: dict[str, Any], defaults: Mapping[str, Any]
) -> OptimizerOptions:
    """Merge options given flat and nested. Those that are the strategy's own are moved into `arguments`."""
    if isinstance(optimizer_kwargs, OptimizerOptions):
        unset = OptimizerOptions()
        nested = {name: value for name, value in vars(optimizer_kwargs).items() if value != getattr(unset, name)}
    elif optimizer_kwargs is None or isinstance(optimizer_kwargs, Mapping):
        nested = dict(optimizer_kwargs or {})
    else:
        raise checks.bad_value("optimizer_kwargs", "a dictionary or an OptimizerOptions", optimizer_kwargs)
    known = [*(field.name for field in fields(OptimizerOptions)), *_STRATEGY_ARGUMENTS, *REFUSED]
    checks.known_keys("optimizer_kwargs", nested, known)
    checks.known_keys("SwarmStrategy", flat, [*known, *arguments])
    options: dict[str, Any] = {}
    for name, value in [*nested.items(), *flat.items()]:
        if name in REFUSED:
            if not _asks_for_nothing(value):
                raise ValueError(f"SwarmStrategy does not take {name}: {REFUSED[name]}.")
            continue
        own_name = _STRATEGY_ARGUMENTS.get(name, name)
        target = arguments if name in _STRATEGY_ARGUMENTS else options
        unset = defaults.get(own_name, value)
        if target.get(own_name, value) not in (value, unset):
            raise ValueError(f"{own_name} is given twice, as {target[own_name]!r} and as {value!r}. Give it once.")
        target[own_name] = value
    return OptimizerOptions(**options)


def _asks_for_nothing(value: Any) -> bool:
    empty = isinstance(value, dict | list | tuple) and not value
    return value is None or value is False or empty or type(value) is compression.NoCompression
