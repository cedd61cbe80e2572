"""Ways of changing what is trained, schedulers, precisions, and a plain PyTorch reference for any mix of them.

The reference rebinds nothing. It gives each group a scheduler of its own, made for that group's base rate and run
from step 0, which is what "follows the curve from its own base rate" means.
"""

import contextlib
import warnings
from types import SimpleNamespace

import torch
from torch.optim import SGD, Adam
from torch.optim import lr_scheduler as lrs
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from tests.support.flavour import MixedPrecision
from tests.support.harness import Net, X, Y, scheduled, weights_of

BATCH, TARGET, STEPS, BASE, SCALE = 8, 16, 12, 0.05, 256.0


def _bases(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


SCHEDULERS = {
    "lambda": lambda o: lrs.LambdaLR(o, lambda step: 1 / (1 + step)),
    "multiplicative": lambda o: lrs.MultiplicativeLR(o, lambda step: 0.9),
    "step": lambda o: lrs.StepLR(o, 3, 0.5),
    "multistep": lambda o: lrs.MultiStepLR(o, [2, 7], 0.5),
    "constant": lambda o: lrs.ConstantLR(o, 0.3, 6),
    "linear": lambda o: lrs.LinearLR(o, 0.1, total_iters=8),
    "exponential": lambda o: lrs.ExponentialLR(o, 0.9),
    "polynomial": lambda o: lrs.PolynomialLR(o, 15, 2.0),
    "cosine": lambda o: lrs.CosineAnnealingLR(o, 9, eta_min=1e-4),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 3, 2, eta_min=1e-4),
    "cyclic": lambda o: lrs.CyclicLR(o, _bases(o), [3 * base for base in _bases(o)], 3),
    "one cycle": lambda o: lrs.OneCycleLR(o, _bases(o), total_steps=STEPS + 1),
    "plateau": lambda o: lrs.ReduceLROnPlateau(o, factor=0.5, patience=2),
    "sequential": lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o, 0.1, total_iters=6), lrs.CosineAnnealingLR(o, 8)], [6]
    ),
    "chained": lambda o: lrs.ChainedScheduler([lrs.ConstantLR(o, 0.5, 6), lrs.ExponentialLR(o, 0.9)]),
    "transformers linear": lambda o: get_linear_schedule_with_warmup(o, 6, 14),
    "transformers cosine": lambda o: get_cosine_schedule_with_warmup(o, 2, 14),
}


def _held(optimizer):
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def add_group(trainer, model):
    model.backbone.requires_grad_(True)
    if missing := [p for p in model.backbone.parameters() if id(p) not in _held(trainer.optimizers[0])]:
        trainer.optimizers[0].add_param_group({"params": missing, "lr": 0.013})


def remove_first_group(trainer, model):
    groups = trainer.optimizers[0].param_groups
    if len(groups) > 1 and groups[0]["params"][0] is model.head.weight:
        del groups[0]


def freeze(trainer, model):
    model.head.weight.requires_grad_(False)


def unfreeze(trainer, model):
    model.head.weight.requires_grad_(True)


def assign_optimizers(trainer, model):
    trainer.optimizers = [SGD([model.head.bias], lr=0.031, momentum=0.8)]


def assign_element(trainer, model):
    trainer.optimizers[0] = SGD(model.head.parameters(), lr=0.033, momentum=0.8)


def other_class(trainer, model):
    groups = [{"params": [model.head.bias], "lr": 0.007}, {"params": [model.head.weight], "lr": 0.011}]
    trainer.optimizers = [Adam(groups, eps=1e-3)]


def edit_rate(trainer, model):
    trainer.optimizers[0].param_groups[-1]["lr"] = 0.009


def zero_rate(trainer, model):
    trainer.optimizers[0].param_groups[0]["lr"] = 0.0


CHANGES = [add_group, remove_first_group, freeze, assign_optimizers, assign_element, other_class, edit_rate, zero_rate]


def precision_options(precision):
    if precision == "16-mixed":
        return {"plugins": [MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", init_scale=SCALE))]}
    return {"precision": precision}


def first_optimizer(model):
    groups = [{"params": [model.head.weight]}, {"params": [model.head.bias], "lr": 0.02}]
    return SGD(groups, lr=BASE, momentum=0.8, weight_decay=0.1)


class Changing(Net):
    """Makes `changes[step]` in a batch hook, which fires for each of the step's local batches."""

    def __init__(self, scheduler, changes, **options):
        super().__init__(**options)
        self.backbone.requires_grad_(False)
        self.scheduler, self.changes = scheduler, changes

    def configure_optimizers(self):
        optimizer = first_optimizer(self)
        return scheduled(optimizer, SCHEDULERS[self.scheduler](optimizer), monitor="flat")

    def on_train_batch_start(self, batch, batch_idx):
        if change := self.changes.get(self.global_step):
            change(self.trainer, self)

    def training_step(self, batch, batch_idx):
        self.log("flat", 1.0)
        return super().training_step(batch, batch_idx)


def _curve(scheduler, base, step):
    """The rate at a step, and the momentum if the scheduler sets that."""
    optimizer = SGD([torch.zeros(1)], lr=base, momentum=0.123)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = SCHEDULERS[scheduler](optimizer)
        for _ in range(step):
            made.step(*[1.0] * (scheduler == "plateau"))
    group = optimizer.param_groups[0]
    return group["lr"], None if group["momentum"] == 0.123 else group["momentum"]


def _set_rates(optimizer, scheduler, step):
    for group in optimizer.param_groups:
        if "base" not in group:
            group["base"] = group["lr"]
        elif group["lr"] != group["set"]:  # Edited: choose the base whose curve passes through the new rate.
            low, high = _curve(scheduler, 1.0, step)[0], _curve(scheduler, 2.0, step)[0]
            group["base"] = 1 + (group["lr"] - low) / (high - low) if group["lr"] else 0.0
        rate, momentum = _curve(scheduler, group["base"] or BASE, step)
        group["lr"] = group["set"] = rate if group["base"] else 0.0
        if momentum is not None:
            group.update({"betas": (momentum, 0.999)} if "betas" in group else {"momentum": momentum})


def reference(scheduler, changes, precision="32-true", samples=None):
    model = Changing(scheduler, changes)
    trainer = SimpleNamespace(optimizers=[first_optimizer(model)])
    half = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(precision)
    scale = SCALE if precision == "16-mixed" else 1.0
    run = SimpleNamespace(weights={0: weights_of(model)}, rates={}, epochs=dict.fromkeys(range(STEPS), 0), end=STEPS)
    for step in range(STEPS):
        _set_rates(trainer.optimizers[0], scheduler, step)
        if step in changes:
            changes[step](trainer, model)
            _set_rates(trainer.optimizers[0], scheduler, step)
        optimizer = trainer.optimizers[0]
        indices = samples[step] if samples else list(range(step * TARGET, (step + 1) * TARGET))
        model.zero_grad()
        for batch in torch.tensor(indices).split(BATCH):
            with torch.autocast("cpu", half) if half else contextlib.nullcontext():
                loss = model.loss(X[batch], Y[batch])
            (loss * scale).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= scale * len(indices) / BATCH
        run.rates[step] = _bases(optimizer)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = group["set"] = -1.0
        run.weights[step + 1] = weights_of(model)
    return run
