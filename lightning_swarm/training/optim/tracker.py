"""The loop's optimizers and schedulers: noticing what the user changes, and saving and restoring the result."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.config.settings import Settings
from lightning_swarm.errors import SwarmError, SwarmMismatchError, log, printable
from lightning_swarm.patches import Patches
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.loop import SchedulerConfig, TrainingLoop
from lightning_swarm.training.names import named_modules, named_parameters, plain_keys, plain_name
from lightning_swarm.training.optim import blueprint, eight_bit
from lightning_swarm.training.optim.change_plan import ChangePlan
from lightning_swarm.training.optim.layout import Layout, carry_state_by_name
from lightning_swarm.training.optim.offload import on_host
from lightning_swarm.training.optim.rates import Rates, impose_rates, read_rates
from lightning_swarm.training.optim.schedulers import SchedulerBindings, attach, nested, optimizer_of

_CONFIG_FIELDS = [field.name for field in fields(SchedulerConfig) if field.name != "scheduler"]
# Fine-tuning callbacks switch these along with `requires_grad`.
_MODULE_SWITCHES = ("training", "track_running_stats")


class OptimizerTracker:
    """Follows changes to the optimizers and schedulers, so that they count once and can be restored elsewhere."""

    def __init__(self, loop: TrainingLoop, settings: Settings) -> None:
        self.plan = ChangePlan(settings.changes, loop)
        self.bindings = SchedulerBindings()
        self.configured = 0
        """How often `configure_optimizers` has been called for this run."""
        self.layout: Layout | None = None
        self._loop = loop
        self._offload = settings.optimizer.offload_optimizer
        self._state_format = settings.memory.optimizer_state
        self._module = loop.module
        self._configs: list[SchedulerConfig] = []
        self._switches: dict[str, dict[str, bool]] = {}
        self._waiting_schedulers: tuple[Any, Any] | None = None
        self._patches = Patches()
        self._guarded = False
        self._wrappers: Sequence[Any] = ()
        self._before_step = self._after_step = self._summary()

    def close(self) -> None:
        """Leave the optimizers as they were."""
        self._guarded = False
        self._patches.close()

    def refresh(self, *, convert: bool = True) -> Layout:
        """Adopt the user's changes, and return the layout. `convert` applies `optimizer_state` to new optimizers."""
        if convert and self._state_format:
            self._convert_new_optimizers(self._state_format)
        wrappers = self._loop.optimizer_wrappers()
        optimizers, layout = self._loop.optimizers, self.layout
        regrouped = layout is None or not layout.matches(optimizers)
        if layout is None or regrouped:
            previous, layout = layout, Layout(self._module, optimizers)
            layout.check()
            if previous:
                carry_state_by_name(previous, layout)
                self._switches = self._read_switches()
            for optimizer in optimizers:
                if eight_bit.is_bitsandbytes(optimizer):
                    eight_bit.fill_in_defaults(optimizer)
                elif previous and optimizer not in previous.optimizers and not self._offload:
                    self._loop.adopt(optimizer)
            self.layout = layout
        if wrappers is not self._wrappers or regrouped or not self._guarded:
            self._wrappers, self._guarded = wrappers, True
            self._patches.close()
            for optimizer in [*wrappers, *optimizers]:
                self._patches.wrap(optimizer, "add_param_group", _add_group_once)
        configs = self._loop.schedulers
        self.bindings.refresh(optimizers, [config.scheduler for config in configs], regrouped=regrouped)
        self._configs = [replace(config) for config in configs]
        return layout

    def end_step(self) -> None:
        """Note the rates after the schedulers' step, so that later edits are known to be the user's."""
        self._after_step = self._summary()

    def begin_step(self) -> Layout:
        """Return the layout for the step that is about to get its first gradient."""
        layout = self.refresh()
        self._before_step = self._summary()
        return layout

    def absorb_repeats(self) -> Layout:
        """Undo repetitions of a change, and return the layout.

        A batch hook that tests `global_step` fires for each local batch of that step, and peers run different numbers.
        """
        assert self.layout is not None
        if self._before_step == self._after_step:
            return self.layout
        if self._state_format:
            self._convert_new_optimizers(self._state_format)
        optimizers = self._loop.optimizers
        if self.layout.matches(optimizers):
            impose_rates(optimizers, self._before_step[0])
        elif not self.layout.trains_alike(Layout(self._module, optimizers)):
            return self.layout
        return self.refresh()

    def make_due_changes(self, clock: Clock) -> None:
        """Make the planned changes whose step or epoch has come."""
        self._make_changes(self.plan.due(clock.step, clock.epoch))

    def _make_changes(self, numbers: list[int]) -> None:
        for number in numbers:
            self.refresh()
            self.plan.make(number)

    @contextlib.contextmanager
    def as_at_last_refresh(self) -> Iterator[None]:
        """Hide changes made in the middle of a step. Peers with one batch in it would see them only afterwards."""
        self._loop.optimizer_wrappers()
        if self.layout is None or self.layout.matches(self._loop.optimizers):
            yield
            return
        later_configs, self._loop.schedulers = self._loop.schedulers, self._configs
        try:
            with self.layout.imposed(self._module, self._loop.optimizers):
                self._loop.optimizer_wrappers()
                yield
        finally:
            self._loop.schedulers = later_configs
            self._loop.optimizer_wrappers()

    def describe(self) -> dict[str, Any]:
        """Describe everything but the optimizers' and schedulers' own states."""
        optimizers = self._loop.optimizers
        return {
            "configured": self.configured,
            "changes_made": list(self.plan.made),
            "frozen": [name for name, each in named_parameters(self._module).items() if not each.requires_grad],
            "switches": self._switches,
            "optimizers": [blueprint.describe_optimizer(optimizer, self._module) for optimizer in optimizers],
            "schedulers": [
                blueprint.describe_scheduler(config.scheduler, optimizers)
                | {"config": {name: getattr(config, name) for name in _CONFIG_FIELDS}}
                for config in self._loop.schedulers
            ],
        }

    def states(self) -> dict[str, Any]:
        """Return the optimizers' and schedulers' states, under the keys that a checkpoint has for them."""
        return {
            "optimizer_states": [blueprint.optimizer_state(optimizer) for optimizer in self._loop.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in self._loop.schedulers],
        }

    def restore(self, description: Mapping[str, Any], states: Mapping[str, Any], *, reconfigure: bool) -> None:
        """Rebuild what `describe` and `states` returned.

        With `reconfigure`, the loop builds its optimizers anew first, as it has assumed another length of the run.
        """
        loop = self._loop
        if reconfigure or description["configured"] > self.configured:
            loop.reconfigure()
            self.plan.made = []
        self.configured = description["configured"]
        self._make_changes(description["changes_made"])
        self.refresh()
        frozen, switches = set(map(plain_name, description["frozen"])), plain_keys(description["switches"])
        for name, parameter in named_parameters(self._module).items():
            parameter.requires_grad_(name not in frozen)
        for name, module in named_modules(self._module).items():
            for switch, value in switches.get(name, {}).items():
                if switch in _MODULE_SWITCHES:
                    setattr(module, switch, value)
        saved = description["optimizers"]
        own = _padded(loop.optimizers, len(saved))
        loop.optimizers = [blueprint.arrange_optimizer(*each, self._module) for each in zip(saved, own, strict=True)]
        try:
            self.refresh(convert=False)  # This matches the functions of a LambdaLR to the restored groups.
        except SwarmError:
            loop.schedulers = []  # The run's own schedulers are rebuilt below.
            self.refresh(convert=False)
        for optimizer, plan, state in zip(loop.optimizers, saved, states["optimizer_states"], strict=True):
            blueprint.load_optimizer_state(optimizer, plan, state, self._module, self._load_state)
            if self._state_format and not eight_bit.is_bitsandbytes(optimizer):
                log.warning(f"Swarm: the run uses {type(optimizer).__name__}, so optimizer_state has no effect here.")
        self._waiting_schedulers = description["schedulers"], states["lr_schedulers"]
        self.restore_schedulers(last_chance=False)
        self.bindings.reset()
        self.refresh()
        self._switches = switches

    def load_plain(self, states: Sequence[dict[str, Any]]) -> None:
        """Load the optimizer states of a checkpoint of plain Lightning."""
        if self._state_format:
            raise SwarmError(
                "A checkpoint of plain Lightning holds the state of another optimizer than optimizer_state makes. "
                "Leave that option unset, or load only the weights, with load_from_checkpoint."
            )
        for optimizer, state in zip(self._loop.optimizers, states, strict=False):
            self._load_state(optimizer, state)

    def restore_schedulers(self, *, last_chance: bool) -> None:
        """Restore the schedulers that are still waiting for it.

        One that holds functions can only come from this peer's own code, perhaps from a hook that has yet to run.
        """
        if self._waiting_schedulers is None:
            return
        saved, states = self._waiting_schedulers
        own = _padded([config.scheduler for config in self._loop.schedulers], len(saved))
        schedulers = [
            blueprint.arrange_scheduler(*pair, self._loop.optimizers) for pair in zip(saved, own, strict=True)
        ]
        if None in schedulers:
            if last_chance:
                raise SwarmMismatchError(
                    f"The run has changed to a {printable(saved[schedulers.index(None)]['class'])} whose functions "
                    "this peer has not made, and code is never taken from a peer or a file. Make that change with "
                    "SwarmStrategy(changes=...), or in a hook that also fires after the step has passed."
                )
            return
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(dict(state))
        self._loop.schedulers = [
            self._loop.scheduler_config(scheduler, **each["config"])
            for scheduler, each in zip(schedulers, saved, strict=True)
        ]
        self._waiting_schedulers = None
        self.bindings.reset()

    def _load_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        with on_host(optimizer, for_update=False) if self._offload else contextlib.nullcontext():
            blueprint.load_state_dict(optimizer, state)

    def _convert_new_optimizers(self, state_format: str) -> None:
        self._loop.optimizer_wrappers()
        optimizers, known = self._loop.optimizers, self.layout.optimizers if self.layout else []
        for index, optimizer in enumerate(optimizers):
            if optimizer not in known and not eight_bit.is_bitsandbytes(optimizer):
                optimizers[index] = eight_bit.convert(optimizer, state_format)
                for config in self._loop.schedulers:
                    for scheduler in nested(config.scheduler) if optimizer_of(config.scheduler, [optimizer]) else ():
                        attach(scheduler, optimizers[index])

    def _summary(self) -> tuple[Rates, list[object]]:
        parts = [self.layout, *(config.scheduler for config in self._loop.schedulers)]
        return read_rates(self._loop.optimizers), parts

    def _read_switches(self) -> dict[str, dict[str, bool]]:
        return {
            name: {switch: getattr(module, switch) for switch in _MODULE_SWITCHES if hasattr(module, switch)}
            for name, module in named_modules(self._module).items()
            if not self._loop.validating
        }


def _padded(items: Sequence[Any], length: int) -> list[Any]:
    return [*items, *[None] * length][:length]


def _add_group_once(add: Callable[[dict[str, Any]], None], group: dict[str, Any]) -> None:
    """Add a group unless it exists. A hook that tests `global_step` fires for each local batch, and on a joiner."""
    optimizer: Optimizer = add.__self__  # type: ignore[attr-defined]
    group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    wanted = {id(item[1] if isinstance(item, tuple) else item) for item in group["params"]}
    if not any(wanted == set(map(id, existing["params"])) for existing in optimizer.param_groups):
        add(group)
