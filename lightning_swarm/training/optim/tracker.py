"""The trainer's optimizers and schedulers: noticing what the user changes, and saving and restoring the result."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from lightning_swarm.config.changes import Plan
from lightning_swarm.config.options import Settings
from lightning_swarm.errors import SwarmError, SwarmMismatchError, log, printable
from lightning_swarm.patches import Patches
from lightning_swarm.strategy._internals import Loops
from lightning_swarm.training.optim import blueprint, eight_bit
from lightning_swarm.training.optim.layout import Layout, carry_state_by_name
from lightning_swarm.training.optim.offload import on_host
from lightning_swarm.training.optim.rates import Rates, impose_rates, read_rates
from lightning_swarm.training.optim.schedulers import SchedulerBindings, attach, nested, optimizer_of

_CONFIG_FIELDS = [field.name for field in fields(LRSchedulerConfig) if field.name != "scheduler"]
# Fine-tuning callbacks switch these along with `requires_grad`.
_MODULE_SWITCHES = ("training", "track_running_stats")


class Optimization:
    def __init__(self, loops: Loops, settings: Settings) -> None:
        self.plan = Plan(settings.changes, loops.trainer)
        self.bindings = SchedulerBindings()
        self.configured = 0
        """How often `configure_optimizers` has been called for this run."""
        self.layout: Layout | None = None
        self._loops = loops
        self._offload = settings.optimizer.offload_optimizer
        self._state_format = settings.memory.optimizer_state
        self._strategy = loops.trainer.strategy
        self._module = loops.trainer.lightning_module
        self._configs: list[LRSchedulerConfig] = []
        self._switches: dict[str, dict[str, bool]] = {}
        self._waiting_schedulers: tuple[Any, Any] | None = None
        self._patches = Patches()
        self._wrappers: list[Any] = []
        self._before_step = self._after_step = self._summary()

    def close(self) -> None:
        self._patches.close()

    def refresh(self, *, convert: bool = True) -> Layout:
        """Take up whatever has changed. Cheap if nothing has. `convert` applies `optimizer_state` to new optimizers."""
        if convert and self._state_format:
            self._convert_new_optimizers(self._state_format)
        wrappers = self._loops.refresh_optimizer_wrappers()
        optimizers, layout = self._strategy.optimizers, self.layout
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
                    self._loops.move_state_to_device(optimizer)
            self.layout = layout
        if wrappers is not self._wrappers:
            self._wrappers = wrappers
            self._patches.close()
            for optimizer in [*wrappers, *optimizers]:
                self._patches.wrap(optimizer, "add_param_group", _add_group_once)
        configs = self._strategy.lr_scheduler_configs
        self.bindings.refresh(optimizers, [config.scheduler for config in configs], regrouped=regrouped)
        self._configs = [replace(config) for config in configs]
        return layout

    def end_step(self) -> None:
        self._after_step = self._summary()

    def begin_step(self) -> Layout:
        layout = self.refresh()
        self._before_step = self._summary()
        return layout

    def absorb_repeats(self) -> Layout:
        """A batch hook that tests `global_step` makes its change again for each local batch of that step.

        Peers run different numbers of them, so the change has to count once.
        """
        assert self.layout is not None
        if self._before_step == self._after_step:
            return self.layout
        if self._state_format:
            self._convert_new_optimizers(self._state_format)
        optimizers = self._strategy.optimizers
        if self.layout.matches(optimizers):
            impose_rates(optimizers, self._before_step[0])
        elif not self.layout.trains_alike(Layout(self._module, optimizers)):
            return self.layout
        return self.refresh()

    def make_planned_changes(self, numbers: list[int]) -> None:
        for number in numbers:
            self.refresh()
            self.plan.make(number)

    @contextlib.contextmanager
    def as_at_last_refresh(self) -> Iterator[None]:
        """Hide changes made in the middle of a step. Peers with one batch in it would see them only afterwards."""
        self._loops.refresh_optimizer_wrappers()
        if self.layout is None or self.layout.matches(self._strategy.optimizers):
            yield
            return
        try:
            with self.layout.imposed(self._module, self._strategy.optimizers), Patches() as patches:
                patches.set(self._strategy, "lr_scheduler_configs", self._configs)
                self._loops.refresh_optimizer_wrappers()
                yield
        finally:
            self._loops.refresh_optimizer_wrappers()

    def describe(self) -> dict[str, Any]:
        """Everything but the optimizers' and schedulers' own states."""
        optimizers = self._strategy.optimizers
        return {
            "configured": self.configured,
            "changes_made": list(self.plan.made),
            "frozen": [name for name, parameter in self._module.named_parameters() if not parameter.requires_grad],
            "switches": self._switches,
            "optimizers": [blueprint.describe_optimizer(optimizer, self._module) for optimizer in optimizers],
            "schedulers": [
                blueprint.describe_scheduler(config.scheduler, optimizers)
                | {"config": {name: getattr(config, name) for name in _CONFIG_FIELDS}}
                for config in self._strategy.lr_scheduler_configs
            ],
        }

    def states(self) -> dict[str, Any]:
        """Under the keys that a checkpoint has for them."""
        return {
            "optimizer_states": [blueprint.optimizer_state(optimizer) for optimizer in self._strategy.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in self._strategy.lr_scheduler_configs],
        }

    def restore(self, description: Mapping[str, Any], states: Mapping[str, Any], *, reconfigure: bool) -> None:
        """`reconfigure` runs `configure_optimizers` again, as what it read from the trainer was not yet the run's."""
        strategy = self._strategy
        if reconfigure or description["configured"] > self.configured:
            strategy.setup_optimizers(self._loops.trainer)
            self.plan.made = []
        self.configured = description["configured"]
        self.make_planned_changes(description["changes_made"])
        self.refresh()
        frozen = set(description["frozen"])
        for name, parameter in self._module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, module in self._module.named_modules():
            for switch, value in description["switches"].get(name, {}).items():
                if switch in _MODULE_SWITCHES:
                    setattr(module, switch, value)
        saved = description["optimizers"]
        own = _padded(strategy.optimizers, len(saved))
        strategy.optimizers = [
            blueprint.arrange_optimizer(*each, self._module) for each in zip(saved, own, strict=True)
        ]
        try:
            self.refresh(convert=False)  # This matches the functions of a LambdaLR to the restored groups.
        except SwarmError:
            strategy.lr_scheduler_configs = []  # The run's own schedulers are rebuilt below.
            self.refresh(convert=False)
        for optimizer, plan, state in zip(strategy.optimizers, saved, states["optimizer_states"], strict=True):
            blueprint.load_optimizer_state(optimizer, plan, state, self._module, self._load_state)
            if self._state_format and not eight_bit.is_bitsandbytes(optimizer):
                log.warning(f"Swarm: the run uses {type(optimizer).__name__}, so optimizer_state has no effect here.")
        self._waiting_schedulers = description["schedulers"], states["lr_schedulers"]
        self.restore_schedulers(last_chance=False)
        self.bindings.reset()
        self.refresh()
        self._switches = description["switches"]

    def load_plain(self, states: Sequence[dict[str, Any]]) -> None:
        if self._state_format:
            raise SwarmError(
                "A checkpoint of plain Lightning holds the state of another optimizer than optimizer_state makes. "
                "Leave that option unset, or load only the weights, with load_from_checkpoint."
            )
        for optimizer, state in zip(self._strategy.optimizers, states, strict=False):
            self._load_state(optimizer, state)

    def restore_schedulers(self, *, last_chance: bool) -> None:
        """A scheduler that holds functions can only come from this peer's own code, perhaps from a hook yet to run."""
        if self._waiting_schedulers is None:
            return
        saved, states = self._waiting_schedulers
        own = _padded([config.scheduler for config in self._strategy.lr_scheduler_configs], len(saved))
        schedulers = [
            blueprint.arrange_scheduler(*pair, self._strategy.optimizers) for pair in zip(saved, own, strict=True)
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
        self._strategy.lr_scheduler_configs = [
            LRSchedulerConfig(scheduler, **each["config"]) for scheduler, each in zip(schedulers, saved, strict=True)
        ]
        self._waiting_schedulers = None
        self.bindings.reset()

    def _load_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        with on_host(optimizer, for_update=False) if self._offload else contextlib.nullcontext():
            blueprint.load_state_dict(optimizer, state)

    def _convert_new_optimizers(self, state_format: str) -> None:
        self._loops.refresh_optimizer_wrappers()
        optimizers, known = self._strategy.optimizers, self.layout.optimizers if self.layout else []
        for index, optimizer in enumerate(optimizers):
            if optimizer not in known and not eight_bit.is_bitsandbytes(optimizer):
                optimizers[index] = eight_bit.convert(optimizer, state_format)
                for config in self._strategy.lr_scheduler_configs:
                    for scheduler in nested(config.scheduler) if optimizer_of(config.scheduler, [optimizer]) else ():
                        attach(scheduler, optimizers[index])

    def _summary(self) -> tuple[Rates, list[object]]:
        parts = [self.layout, *(config.scheduler for config in self._strategy.lr_scheduler_configs)]
        return read_rates(self._strategy.optimizers), parts

    def _read_switches(self) -> dict[str, dict[str, bool]]:
        return {
            name: {switch: getattr(module, switch) for switch in _MODULE_SWITCHES if hasattr(module, switch)}
            for name, module in self._module.named_modules()
            if not self._loops.trainer.validating
        }


def _padded(items: Sequence[Any], length: int) -> list[Any]:
    return [*items, *[None] * length][:length]


def _add_group_once(add: Callable[[dict[str, Any]], None], group: dict[str, Any]) -> None:
    """A batch hook that tests `global_step` fires for each local batch of that step, and again on a joiner."""
    optimizer: Optimizer = add.__self__  # type: ignore[attr-defined]
    group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    wanted = {id(item[1] if isinstance(item, tuple) else item) for item in group["params"]}
    if not any(wanted == set(map(id, existing["params"])) for existing in optimizer.param_groups):
        add(group)
