"""Changing what is trained in the middle of a run, on one peer."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, LRScheduler, StepLR

from lightning_swarm import Change, SwarmError
from tests.support import scenarios
from tests.support.flavour import BackboneFinetuning
from tests.support.harness import (
    Net,
    assert_same_run,
    frozen,
    loader,
    mostly_exhaustive,
    on,
    scheduled,
    sgd,
    train,
    under,
)
from tests.support.scenarios import CHANGES, SCHEDULERS, STEPS, TARGET, Changing, precision_options, reference

SWARM = {"target_batch_size": TARGET}
PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]


def check(scheduler, changes, precision="32-true", algorithm=()):
    record = train(
        Changing(scheduler, changes), swarm=SWARM | dict(algorithm), max_steps=STEPS, **precision_options(precision)
    )
    # Half precision turns a last-bit difference in a weight into a visible one.
    assert_same_run(record, reference(scheduler, changes, precision), 1e-5 if precision == "32-true" else 1e-3)


@pytest.mark.parametrize("precision", mostly_exhaustive(PRECISIONS, "32-true"))
@pytest.mark.parametrize("scheduler", mostly_exhaustive(SCHEDULERS, *list(SCHEDULERS)[::2], "one cycle", "sequential"))
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_change_against_plain_pytorch(change, scheduler, precision):
    check(scheduler, {4: change}, precision)


@under("diloco")
@pytest.mark.parametrize("precision", mostly_exhaustive(["32-true", "16-mixed"], "16-mixed"))
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_change_between_two_merges(change, precision, algorithm):
    check("one cycle", {4: change}, precision, algorithm)


@settings(max_examples=20)
@given(
    st.sampled_from(sorted(SCHEDULERS)),
    st.dictionaries(st.integers(1, 8), st.sampled_from([*CHANGES[:-1], scenarios.unfreeze]), min_size=2, max_size=6),
)
def test_random_sequences_of_changes(scheduler, changes):
    check(scheduler, changes)


@pytest.mark.parametrize(
    "scheduler", mostly_exhaustive(["transformers linear", "cosine", "one cycle", "cyclic"], "one cycle")
)
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_rates_do_not_depend_on_the_number_of_local_batches(change, scheduler):
    one, four = (train(Changing(scheduler, {4: change}), loader(batch), SWARM, max_steps=9) for batch in (16, 4))
    assert one.rates == four.rates


def test_kept_group_keeps_its_own_curve_when_its_index_moves():
    def configure(model):
        optimizer = scenarios.first_optimizer(model)
        return scheduled(optimizer, LambdaLR(optimizer, [lambda step: 1.0, lambda step: 0.5**step]))

    drop = on("on_train_batch_start", scenarios.remove_first_group, step=2)
    record = train(Net(configure), swarm=SWARM, callbacks=[drop], max_steps=5)
    assert record.rates[4] == [0.02 * 0.5**4]


def test_rate_held_at_zero_can_be_released():
    changes = {2: scenarios.zero_rate, 5: lambda t, _: t.optimizers[0].param_groups[0].update(lr=0.06)}
    record = train(Changing("lambda", changes), swarm=SWARM, max_steps=7)
    assert [record.rates[step][0] for step in (2, 4, 5, 6)] == pytest.approx([0, 0, 0.06, 0.06 * 6 / 7])


def decaying(model):
    optimizer = sgd(model)
    return scheduled(optimizer, ExponentialLR(optimizer, 0.9))


def same_as_plain_lightning(make_model, make_callbacks=list, swarm=SWARM, **options):
    plain = train(make_model(), loader(TARGET, 64), callbacks=make_callbacks(), **options)
    record = train(make_model(), loader(4, 64), swarm, callbacks=make_callbacks(), **options)
    assert_same_run(record, plain)
    return record


def test_setup_optimizers_starts_afresh():
    def unfreeze(trainer, model):
        model.requires_grad_(True)
        trainer.strategy.setup_optimizers(trainer)

    callbacks = [on("on_train_epoch_start", unfreeze, epoch=1)]
    assert same_as_plain_lightning(lambda: frozen(Net(decaying)), lambda: callbacks, max_epochs=3).rates[4] == [0.1]


def test_backbone_finetuning():
    record = same_as_plain_lightning(Net, lambda: [BackboneFinetuning(1)], max_epochs=4)
    assert record.rates[15] == pytest.approx([0.1, 0.04])


def test_replaced_scheduler_is_left_alone():
    def replace(trainer, model):
        trainer.optimizers = [Adam(model.parameters(), lr=0.01)]
        trainer.lr_scheduler_configs[0].scheduler = StepLR(trainer.optimizers[0], 2, 0.5)

    callbacks = [on("on_train_epoch_start", replace, epoch=1)]
    assert same_as_plain_lightning(lambda: Net(decaying), lambda: callbacks, max_epochs=3).rates[6] == [0.005]


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_before_optimizer_step"])
def test_change_in_the_middle_of_a_step_lands_after_it(hook):
    def unfreeze(trainer, model):
        if not model.backbone[0].weight.requires_grad:
            model.requires_grad_(True)
            trainer.optimizers = [SGD(model.parameters(), lr=0.2)]

    same_as_plain_lightning(lambda: frozen(Net()), lambda: [on(hook, unfreeze, epoch=1)], max_epochs=2)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_change_that_repeats_for_each_local_batch_counts_once(hook):
    def halve(trainer, model):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2

    def warm_up_again(trainer, model):
        trainer.lr_scheduler_configs[0].scheduler = torch.optim.lr_scheduler.LinearLR(trainer.optimizers[0])

    callbacks = [on(hook, halve, step=2), on(hook, warm_up_again, step=5)]
    same_as_plain_lightning(lambda: Net(decaying), lambda: callbacks, max_epochs=2)


def test_change_in_training_step_counts_for_that_step():
    class Thawing(Net):
        def training_step(self, batch, batch_idx):
            self.backbone.requires_grad_(self.global_step >= 2)
            return super().training_step(batch, batch_idx)

    same_as_plain_lightning(Thawing, max_steps=4)


def test_state_waits_for_a_parameter_that_returns_or_is_replaced():
    def leave(trainer, model):
        trainer.optimizers[0].param_groups[0]["params"] = [model.head.weight]

    def come_back(trainer, model):
        if not hasattr(model, "replaced"):
            model.replaced = True
            model.head.bias = torch.nn.Parameter(model.head.bias.detach().clone())
            trainer.optimizers[0].param_groups[0]["params"] = list(model.head.parameters())

    record = train(
        frozen(Net(lambda model: Adam(model.head.parameters()))),
        swarm=SWARM,
        callbacks=[on("on_train_batch_start", leave, step=2), on("on_train_batch_start", come_back, step=5)],
        max_steps=6,
        extra=lambda trainer, model: trainer.optimizers[0].state[model.head.bias]["step"].item(),
    )
    assert record.extra == 3
    assert torch.equal(record.weights[2][-2:], record.weights[5][-2:])


def test_scheduler_that_cannot_be_rebound_says_what_to_do():
    class Custom(LRScheduler):
        def __init__(self, optimizer):
            self.peaks = [0.1 for _ in optimizer.param_groups]
            super().__init__(optimizer)

        def get_lr(self):
            return self.peaks

    def configure(model):
        return scheduled(optimizer := sgd(model), Custom(optimizer))

    callbacks = [on("on_train_batch_start", scenarios.add_group, step=1)]
    with pytest.raises(SwarmError, match=r"Custom cannot follow .* `peaks` .* put a new scheduler"):
        train(frozen(Net(configure)), swarm=SWARM, callbacks=callbacks, max_steps=2)


def test_planned_changes_equal_hooks():
    changes = [
        Change(step=4, unfreeze=["backbone"], lr=0.013),
        {"step": 6, "freeze": "head.w*"},
    ]
    record = train(Changing("cosine", {}), swarm=SWARM | {"changes": changes}, max_steps=STEPS)
    assert_same_run(record, reference("cosine", {4: scenarios.add_group, 6: scenarios.freeze}))


def test_planned_optimizer_and_scheduler():
    change = Change(epoch=1, optimizer=partial(Adam, lr=0.01), scheduler=partial(StepLR, step_size=1), interval="epoch")
    record = train(
        Net(decaying),
        loader(8, 32),
        SWARM | {"changes": [change]},
        max_epochs=3,
        extra=lambda trainer, _: type(trainer.optimizers[0]),
    )
    assert record.extra is Adam
    assert list(itertools.chain(*record.rates.values())) == pytest.approx([0.1, 0.09, 0.01, 0.01, 0.001, 0.001])


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ({"freeze": ["head"]}, "either step or epoch"),
        ({"step": 1}, "at least one of"),
        ({"step": -1, "freeze": ["head"]}, "at least 0"),
        ({"step": 1, "freeze": [3]}, "list of names"),
        ({"step": 1, "optimizer": "adam"}, "function that makes one"),
        ({"step": 1, "freeze": ["head"], "lr": 0.1}, "group that unfreeze adds"),
        ({"step": 1, "frezee": ["head"]}, "Did you mean 'freeze'"),
        ({"step": 900, "freeze": ["haed"]}, "'haed', which matches no parameter.*backbone, head"),
    ],
)
def test_bad_plan_fails_before_training(arguments, rule):
    with pytest.raises(ValueError, match=rule):
        train(swarm=SWARM | {"changes": [arguments]}, max_steps=1)


@pytest.mark.parametrize(
    ("configure", "reason"),
    [
        (lambda model: torch.optim.LBFGS(model.parameters()), "LBFGS cannot train in a swarm: it evaluates the loss"),
        (lambda model: SGD([torch.zeros(3, requires_grad=True)], lr=1), "not a parameter of the LightningModule"),
    ],
)
def test_what_cannot_work_is_refused_before_connecting(configure, reason, monkeypatch):
    monkeypatch.setattr("lightning_swarm.runtime.client.SwarmClient.connect", lambda *_: pytest.fail("connected"))
    with pytest.raises(SwarmError, match=reason):
        train(Net(configure), swarm=SWARM, max_steps=1)
