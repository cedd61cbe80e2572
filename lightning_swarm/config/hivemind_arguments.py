"""The arguments of `HivemindStrategy` and `hivemind.Optimizer`: each has its effect, or is refused with a way out."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lightning_swarm.config import checks
from lightning_swarm.config.algorithms import AlgorithmConfig, Delayed, DiLoCo, Exact
from lightning_swarm.config.options import OptimizerOptions
from lightning_swarm.exchange.compressors import COMPRESSIONS
from lightning_swarm.transport.engine import compression

_OWN_OPTIMIZER = "return the optimizer and its scheduler from configure_optimizers, as in plain Lightning"
REFUSED = {
    "dht": "the strategy runs its own DHT node. Pass the node's address as initial_peers",
    "optimizer": _OWN_OPTIMIZER,
    "params": _OWN_OPTIMIZER,
    "scheduler": _OWN_OPTIMIZER,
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
_PEER_ARGUMENTS = {
    "target_batch_size": "target_batch_size",
    "run_id": "run_id",
    "batch_size_per_step": "batch_size",
    "grad_compression": "grad_compression",
    "state_averaging_compression": "state_averaging_compression",
    "client_mode": "client_mode",
    "verbose": "verbose",
}
_HIVEMIND_CODECS: dict[type, str] = {
    compression.NoCompression: "none",
    compression.Float16Compression: "fp16",
    compression.ScaledFloat16Compression: "fp16",
    compression.Uniform8BitQuantization: "8bit",
    compression.Quantile8BitQuantization: "8bit",
    compression.BlockwiseQuantization: "8bit",
}


def translate(owner: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments under the names in `defaults`, with all that belong to `optimizer_kwargs` merged there."""
    arguments = {name: value for name, value in given.items() if name in defaults}
    flat = {name: value for name, value in given.items() if name not in defaults}
    optimizer_kwargs = given.get("optimizer_kwargs")
    if isinstance(optimizer_kwargs, OptimizerOptions):
        unset = OptimizerOptions()
        nested = {name: value for name, value in vars(optimizer_kwargs).items() if value != getattr(unset, name)}
    elif optimizer_kwargs is None or isinstance(optimizer_kwargs, Mapping):
        nested = dict(optimizer_kwargs or {})
    else:
        raise checks.bad_value("optimizer_kwargs", "a dictionary or an OptimizerOptions", optimizer_kwargs)
    known = [*(field.name for field in fields(OptimizerOptions)), *_PEER_ARGUMENTS, *REFUSED]
    checks.known_keys("optimizer_kwargs", nested, known)
    checks.known_keys(owner, flat, [*known, *defaults])
    options: dict[str, Any] = {}
    for name, value in [*nested.items(), *flat.items()]:
        if name in REFUSED:
            if not _asks_for_nothing(value):
                raise ValueError(f"{owner} does not take {name}: {REFUSED[name]}.")
            continue
        own_name = _PEER_ARGUMENTS.get(name, name)
        target = arguments if name in _PEER_ARGUMENTS else options
        unset = defaults.get(own_name, value)
        if target.get(own_name, value) not in (value, unset):
            raise ValueError(f"{own_name} is given twice, as {target[own_name]!r} and as {value!r}. Give it once.")
        target[own_name] = value
    return arguments | {"optimizer_kwargs": OptimizerOptions(**options)}


def codec_name(option: str, value: Any) -> str:
    """Return our name for a compression that is given by name or as one of hivemind's objects."""
    choices = [name for name, each in COMPRESSIONS.items() if each.suits_gradients]
    chosen = value
    while isinstance(chosen, compression.SizeAdaptiveCompression | compression.RoleAdaptiveCompression):
        by_size = isinstance(chosen, compression.SizeAdaptiveCompression)
        role = compression.TensorRole.GRADIENT if option.startswith("grad") else compression.TensorRole.PARAMETER
        chosen = chosen.greater_equal if by_size else chosen.role_compressions[role]
    if chosen is None or type(chosen) in _HIVEMIND_CODECS:
        return _HIVEMIND_CODECS.get(type(chosen), "none")
    if isinstance(chosen, str) and (name := chosen.strip().lower()) in choices:
        return name
    raise checks.bad_value(option, f"None, {', '.join(map(repr, choices))} or one of hivemind's compressions", value)


def choose_algorithm(given: Any, switches: OptimizerOptions, grad_codec: str) -> AlgorithmConfig:
    """Return the algorithm that the argument `algorithm` or hivemind's switches ask for."""
    delayed = switches.delay_grad_averaging or switches.delay_optimizer_step
    if given is None:
        if switches.use_local_updates:
            return DiLoCo(1, 0, None if grad_codec == "none" else grad_codec, outer_lr=1.0, outer_momentum=0.0)
        return Delayed() if delayed else Exact()
    if not isinstance(given, DiLoCo | Mapping):
        raise checks.bad_value("algorithm", "None, for exact gradient averaging, or DiLoCo(...)", given)
    algorithm = checks.options("algorithm", given, DiLoCo)
    if switches.use_local_updates:
        raise ValueError("use_local_updates is one setting of DiLoCo. Give either that or algorithm.")
    if grad_codec != "none" and not algorithm.warmup_steps:
        raise ValueError(
            "Under DiLoCo, grad_compression serves only the warm-up, and warmup_steps is 0. "
            "Leave it out. DiLoCo's own compression is 4-bit by default."
        )
    if delayed:
        raise ValueError(
            "DiLoCo overlaps its exchange already. Leave out delay_grad_averaging and delay_optimizer_step."
        )
    return algorithm


def _asks_for_nothing(value: Any) -> bool:
    empty = isinstance(value, dict | list | tuple) and not value
    return value is None or value is False or empty or type(value) is compression.NoCompression
