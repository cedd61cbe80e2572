"""Keeping schedulers attached to optimizers and parameter groups that change under them.

torch's schedulers know groups by position, and keep lists with an item for each. Here every group of the changed
optimizer is matched with a group that the scheduler knew, its model, and takes over that one's curve, scaled to its
own base rate.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from lightning_swarm.errors import SwarmError
from lightning_swarm.training.optim.rates import set_rate

Group = dict[str, Any]

# In a group whose rate the user has set to zero. It stays there, whatever its scheduler computes.
HELD_AT_ZERO = "lr_held_at_zero"
_SCALED_LISTS = ("base_lrs", "max_lrs")
_COPIED_LISTS = ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums")
_SCALED_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr")
_COPIED_KEYS = ("base_momentum", "max_momentum")
_OTHER_LISTS = ("_last_lr", "_schedulers", "_milestones", "_schedule_phases")


def nested(scheduler: Any) -> Iterator[Any]:
    """Yield a scheduler, and all those inside it."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from nested(inner)


def optimizer_of(scheduler: Any, optimizers: Sequence[Optimizer]) -> Optimizer | None:
    """Return the one of `optimizers` that a scheduler drives, if any."""
    # Through the groups, since a scheduler may hold a wrapper around the optimizer.
    return next((each for each in optimizers if each.param_groups is scheduler.optimizer.param_groups), None)


@dataclass
class _Known:
    """A group as its schedulers last saw it."""

    group: Group
    parameters: set[int]
    rate: float


class _Binding:
    """One optimizer and its schedulers."""

    def __init__(self, optimizer: Optimizer, schedulers: list[Any]) -> None:
        self.optimizer = optimizer
        self.schedulers = schedulers
        # Groups may have been added since the scheduler was made.
        count = min(len(getattr(scheduler, "_last_lr", optimizer.param_groups)) for scheduler in schedulers)
        self._remember(optimizer.param_groups[:count])

    def accept_rates(self) -> None:
        self._computed = [getattr(scheduler, "_last_lr", None) for scheduler in self.schedulers]
        for known in self._known:
            known.rate = float(known.group["lr"])

    def follow(self, optimizer: Optimizer, *, regrouped: bool) -> None:
        stepped = self._notice_steps()
        groups = optimizer.param_groups
        moved = optimizer is not self.optimizer or list(map(id, groups)) != [id(each.group) for each in self._known]
        if moved:
            self._check_rebindable()
        elif not regrouped and all(float(each.group["lr"]) == each.rate for each in self._known):
            if stepped:
                self._hold_zeros()
            return
        models = [self._model_for(group) for group in groups]
        curves = [self._curve(group, self._known[model]) for group, model in zip(groups, models, strict=True)]
        originals = [dict(self._known[model].group) for model in models]
        for group, original, (ratio, rate) in zip(groups, originals, curves, strict=True):
            group |= {key: original[key] * ratio for key in _SCALED_KEYS if key in original}
            group |= {key: original[key] for key in _COPIED_KEYS if key in original}
            set_rate(group, "lr", rate)
        for scheduler in self._all():
            _move(scheduler, optimizer, models, [ratio for ratio, _ in curves], originals)
        self.optimizer = optimizer
        self._remember(groups)
        self._hold_zeros()

    def _remember(self, groups: list[Group]) -> None:
        for group in groups:
            group.setdefault("initial_lr", float(group["lr"]))
        self._known = [_Known(group, set(map(id, group["params"])), 0.0) for group in groups]
        self.accept_rates()

    def _all(self) -> list[Any]:
        return [each for scheduler in self.schedulers for each in nested(scheduler)]

    def _notice_steps(self) -> bool:
        """A scheduler makes a new list of rates at each step, which tells its changes from the user's."""
        fresh: list[Any] = [
            rates
            for scheduler, before in zip(self.schedulers, self._computed, strict=True)
            if (rates := getattr(scheduler, "_last_lr", None)) is not before
        ]
        if fresh or None in self._computed:
            for position, known in enumerate(self._known):
                rates = [float(each[position]) for each in fresh] or [float(known.group["lr"])]
                known.rate = float(known.group["lr"]) if float(known.group["lr"]) in rates else rates[-1]
            self._computed = [getattr(scheduler, "_last_lr", None) for scheduler in self.schedulers]
        return bool(fresh)

    def _hold_zeros(self) -> None:
        for known in self._known:
            if HELD_AT_ZERO in known.group:
                if known.rate:
                    known.group[HELD_AT_ZERO] = known.rate
                set_rate(known.group, "lr", 0.0)
                known.rate = 0.0

    def _model_for(self, group: Group) -> int:
        parameters = set(map(id, group["params"]))

        def likeness(position: int) -> tuple[object, ...]:
            known = self._known[position]
            copied = known.group["initial_lr"] == group.get("initial_lr")
            alive = HELD_AT_ZERO not in known.group and bool(known.group["initial_lr"])
            return known.group is group, len(parameters & known.parameters), copied, alive

        return max(range(len(self._known)), key=likeness)

    def _curve(self, group: Group, model: _Known) -> tuple[float, float]:
        """Return the ratio of a group's curve to its model's, and its rate at the present position."""
        rate, model_base = float(group["lr"]), float(model.group["initial_lr"])
        model_rate = model.rate or model.group.get(HELD_AT_ZERO, 0.0)
        floor = _floor(self.schedulers[-1])
        if group.get("initial_lr") == model_base:  # The model itself, or a copy, whose rate may have been edited.
            if rate == model.rate:
                return 1.0, rate
            if rate == 0:
                group[HELD_AT_ZERO] = model_rate
                return 1.0, rate
            group.pop(HELD_AT_ZERO, None)
            if model_rate in (0, floor) or not model_base:
                return 1.0, rate
            return (floor + (model_base - floor) * (rate - floor) / (model_rate - floor)) / model_base, rate
        if not model_base or model_base == floor:
            return 1.0, model_rate
        base = float(group.get("initial_lr", rate))
        sets_own_rates = any(isinstance(each, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) for each in self._all())
        if rate == model_rate or (sets_own_rates and rate == self.optimizer.defaults.get("lr")):
            base = model_base  # The user carried the present rate over, or left the rate to the scheduler.
        elif "max_lr" in model.group and "initial_lr" not in group:
            base *= model_base / model.group["max_lr"]  # In one cycle, the rate that a user names is the peak.
        if math.isclose(base, model_base, rel_tol=1e-12):
            return 1.0, model_rate  # To the last bit, however often a hook has repeated the change on this peer.
        if base == 0:
            return 0.0, 0.0
        return base / model_base, floor + (base - floor) * (model_rate - floor) / (model_base - floor)

    def _check_rebindable(self) -> None:
        for scheduler in self._all():
            known = (*_SCALED_LISTS, *_COPIED_LISTS, *_OTHER_LISTS)
            puzzles = [
                name
                for name, value in vars(scheduler).items()
                if isinstance(value, lr_scheduler.LRScheduler)
                or (isinstance(value, list | tuple) and len(value) == len(self._known) and name not in known)
            ]
            if puzzles or not isinstance(scheduler, lr_scheduler.LRScheduler):
                cause = f"its `{puzzles[0]}` may describe the old ones" if puzzles else "it is no torch LRScheduler"
                raise SwarmError(
                    f"{type(scheduler).__name__} cannot follow the new optimizer or parameter groups: {cause}. "
                    "Where you make the change, put a new scheduler in trainer.lr_scheduler_configs[i].scheduler."
                )


def _floor(scheduler: Any) -> float:
    """The rate that the running part of a schedule sinks to, whatever a group's base rate is."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        return _floor(scheduler._schedulers[bisect_right(scheduler._milestones, scheduler.last_epoch)])
    inner = getattr(scheduler, "_schedulers", ())
    return max(map(_floor, inner), default=float(getattr(scheduler, "eta_min", 0.0)))


def _move(scheduler: Any, optimizer: Optimizer, models: list[int], ratios: list[float], originals: list[Group]) -> None:
    for name in (*_SCALED_LISTS, *_COPIED_LISTS):
        if (values := getattr(scheduler, name, None)) is not None:
            values = [values[model] for model in models]
            scaled = name in _SCALED_LISTS
            setattr(scheduler, name, [v * r for v, r in zip(values, ratios, strict=True)] if scaled else values)
    if getattr(scheduler, "cycle_momentum", False):
        used_beta1, scheduler.use_beta1 = scheduler.use_beta1, "betas" in optimizer.defaults
        scheduler.cycle_momentum = scheduler.use_beta1 or "momentum" in optimizer.defaults
        for group, original in zip(optimizer.param_groups, originals, strict=True):
            momentum = original["betas"][0] if used_beta1 else original["momentum"]
            if scheduler.use_beta1:
                group["betas"] = (momentum, *group["betas"][1:])
            elif scheduler.cycle_momentum:
                group["momentum"] = momentum
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [float(group["lr"]) for group in optimizer.param_groups]
    attach(scheduler, optimizer)


def attach(scheduler: Any, optimizer: Optimizer) -> None:
    """Point a scheduler at an optimizer."""
    scheduler.optimizer = optimizer
    if not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        # Any scheduler marks the optimizer on construction, and torch warns about one without the mark.
        lr_scheduler.MultiplicativeLR(optimizer, lambda _: 1.0)


class SchedulerBindings:
    """Keeps each scheduler on its curve while its optimizer or that optimizer's groups are replaced."""

    def __init__(self) -> None:
        self._bindings: list[_Binding] = []
        self._optimizers: list[Optimizer] = []

    def reset(self) -> None:
        """Take the schedulers as they are at the next `refresh`."""
        self._bindings = []

    def accept_rates(self) -> None:
        """Treat edits since the last `refresh` as passing ones, which do not rescale a curve."""
        for binding in self._bindings:
            binding.accept_rates()

    def refresh(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any], *, regrouped: bool) -> None:
        """`regrouped` says that parameters may have moved between groups."""
        for binding in self._bindings:
            kept = [each for each in binding.schedulers if each in schedulers]
            # A scheduler that the user has pointed at another optimizer is the user's to look after.
            if kept == binding.schedulers and all(optimizer_of(each, [binding.optimizer]) for each in kept):
                binding.follow(self._successor(binding, optimizers), regrouped=regrouped)
                continue
            binding.schedulers = [each for each in kept if optimizer_of(each, [binding.optimizer])]
            if binding.schedulers:
                binding.accept_rates()
                binding.follow(self._successor(binding, optimizers), regrouped=True)
        self._optimizers = list(optimizers)
        if [each for binding in self._bindings for each in binding.schedulers] != list(schedulers):
            self._bind(optimizers, schedulers)

    def _bind(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self._bindings = []
        for scheduler in schedulers:
            if optimizer_of(scheduler, optimizers) is None:
                raise _orphaned(scheduler)
        for optimizer in optimizers:
            if own := [each for each in schedulers if optimizer_of(each, [optimizer])]:
                self._bindings.append(_Binding(optimizer, own))
                self._bindings[-1].follow(optimizer, regrouped=False)

    def _successor(self, binding: _Binding, optimizers: Sequence[Optimizer]) -> Optimizer:
        if binding.optimizer in optimizers:
            return binding.optimizer
        position = self._optimizers.index(binding.optimizer)
        old = _parameters(binding.optimizer)
        newcomers = [(place, each) for place, each in enumerate(optimizers) if each not in self._optimizers]
        if not newcomers:
            raise _orphaned(binding.schedulers[0])
        return max(newcomers, key=lambda new: (len(old & _parameters(new[1])), new[0] == position))[1]


def _parameters(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _orphaned(scheduler: Any) -> SwarmError:
    return SwarmError(
        f"The optimizer of {type(scheduler).__name__} is not in trainer.optimizers. Remove the scheduler from "
        "trainer.lr_scheduler_configs, or make it for one of the trainer's optimizers."
    )
