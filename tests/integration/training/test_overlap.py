"""The two algorithms that train while a round is under way, against plain PyTorch and on real peers."""

import copy

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lightning_swarm import DiLoCo, SwarmError
from tests.support.flavour import ModelCheckpoint
from tests.support.harness import (
    Net,
    Validated,
    X,
    Y,
    assert_one_model,
    assert_same_run,
    hold_for_peers,
    loader,
    on,
    scheduled,
    train,
    weights_of,
)

DELAYED = {"target_batch_size": 48, "delay_grad_averaging": True}
DILOCO = {"target_batch_size": 48, "algorithm": DiLoCo(4)}
both = pytest.mark.parametrize("swarm", [DELAYED, DILOCO], ids=["delayed", "diloco"])


def decaying(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    return scheduled(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))


def backward(model, indices):
    model.zero_grad()
    model.loss(X[indices], Y[indices]).backward()


def test_delayed_steps_apply_each_exact_mean_one_step_late_at_its_own_rate(peers):
    swarm = DELAYED | {"average_state_every": 4}
    records = peers.train(swarm, {}, {}, model=Net(decaying, pause=0.01), data=loader(8, 2048), max_steps=10)
    assert_one_model(*records)
    assert not any(record.stats.dropped_batches for record in records)
    model, waiting = Net(), []
    optimizer = decaying(model)[0][0]
    for step in range(10):
        backward(model, [index for record in records for index in record.samples.get(step, [])])
        waiting.append((0.05 * 0.9**step, [parameter.grad for parameter in model.parameters()]))
        while len(waiting) > (step + 1 not in (4, 8, 10)):
            optimizer.param_groups[0]["lr"], gradients = waiting.pop(0)
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
        torch.testing.assert_close(records[0].weights[step + 1], weights_of(model), atol=1e-5, rtol=0)


def test_diloco_equals_its_definition(peers):
    """Epochs of four steps make every merge one that is waited for, so nothing depends on when it arrives."""
    algorithm = DiLoCo(4, warmup_steps=4, compression=None, outer_lr=0.8, outer_momentum=0.5)
    swarm = {"target_batch_size": 48, "algorithm": algorithm}
    models = [{"model": Net(decaying, pause=pause)} for pause in (0.01, 0.03)]
    records = peers.train(swarm, *models, data=loader(8, 192), max_epochs=4)
    assert_one_model(*records)
    assert not any(record.stats.dropped_batches for record in records)
    assert records[0].stats.samples > 1.5 * records[1].stats.samples > 0
    assert not records[0].weights[6].equal(records[1].weights[6])
    locals_ = [Net(), Net()]
    optimizers = [decaying(model)[0][0] for model in locals_]
    shared, velocity = None, 0
    for step in range(16):
        own = [record.samples.get(step, []) for record in records]
        for model, optimizer, indices in zip(locals_, optimizers, own, strict=True):
            if indices := own[0] + own[1] if step < 4 else indices:
                backward(model, indices)
                optimizer.param_groups[0]["lr"] = 0.05 * 0.9**step
                optimizer.step()
        if step % 4 < 3:
            continue
        reached = [parameters_to_vector(model.parameters()).detach() for model in locals_]
        if step > 3:
            work = [sum(len(each.samples.get(past, [])) for past in range(step - 3, step + 1)) for each in records]
            mean = sum((shared - weights) * samples for weights, samples in zip(reached, work, strict=True)) / sum(work)
            velocity = 0.5 * velocity + mean
        shared = shared - 0.8 * (mean + 0.5 * velocity) if step > 3 else reached[0]
        for model in locals_:
            vector_to_parameters(shared.clone(), model.parameters())
        torch.testing.assert_close(records[0].weights[step + 1], shared.double(), atol=1e-5, rtol=0)


def test_lone_peer_under_diloco_equals_plain_lightning():
    swarm = {"target_batch_size": 16, "algorithm": DiLoCo(3)}
    expected = train(Net(decaying), loader(16), max_steps=11)
    assert_same_run(train(Net(decaying), loader(8), swarm, max_steps=11), expected)


def test_lone_peer_that_stops_between_merges_keeps_its_progress():
    stop = on("on_train_batch_end", lambda trainer, _: setattr(trainer, "should_stop", True), step=5)
    swarm = {"target_batch_size": 8, "algorithm": DiLoCo(25)}
    record = train(swarm=swarm, callbacks=[stop], extra=lambda _, model: weights_of(model), max_steps=30)
    assert record.extra.equal(record.weights[5])
    assert (record.stats.samples, record.stats.dropped_batches) == (40, {})


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": DiLoCo(5)},
        {"algorithm": DiLoCo(2, 3, "sparse"), "grad_compression": "8bit"},
        {"use_local_updates": True},
        {"delay_optimizer_step": True, "grad_compression": "4bit"},
    ],
    ids=["diloco", "sparse", "local updates", "delayed"],
)
def test_uneven_peers_learn_one_model_and_keep_the_clock(peers, options):
    # The pauses dwarf a batch's own time, even on a busy machine.
    models = [{"model": Validated(decaying, norm=True, pause=pause)} for pause in (0.02, 0.04, 0.15)]
    common = {"data": loader(8, 1024), "val": loader(8, 32), "val_check_interval": 13, "max_epochs": 2}
    records = peers.train({"target_batch_size": 48, **options}, *models, **common)
    assert_one_model(*records)
    first = records[0]
    assert all(record.validations == first.validations for record in records)
    assert first.validations.keys() == {13, 35}
    assert first.validations[35] < 0.5 * Net(norm=True).loss(X, Y).item()
    assert all(
        record.buffers[44]["backbone.1.running_mean"].equal(first.buffers[44]["backbone.1.running_mean"])
        for record in records
    )
    assert (
        first.stats.total_samples == sum(record.stats.samples for record in records) == pytest.approx(44 * 48, rel=0.2)
    )
    assert first.stats.samples > 2 * records[2].stats.samples > 0


@both
def test_joiner_takes_over_in_the_middle_of_a_round(peers, tmp_path, swarm):
    common = {"data": loader(8, 2048), "max_steps": 30}
    first = peers.start(
        swarm, model=Net(decaying), callbacks=[hold_for_peers(2, 6, tmp_path / "go", until_merged=True)], **common
    )
    late = peers.start(swarm, model=Net(decaying, seed=1), after=tmp_path / "go", **common).result()
    assert_one_model(first.result(), late)
    assert (late.start >= 6, late.stats.downloads, late.stats.samples > 0) == (True, 1, True)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_checkpoints_and_timed_validation_use_the_shared_weights(peers, tmp_path):
    def saving(name):
        return {"callbacks": [ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=7, save_top_k=-1)]}

    def look(trainer, module):
        module.seen = [*getattr(module, "seen", []), (trainer.strategy.stats.merged_step, weights_of(module))]

    model = Validated(decaying, pause=0.02)
    timed = saving("b") | {"val_check_interval": {"seconds": 0.3}, "extra": lambda _, module: module.seen}
    timed["callbacks"].append(on("on_validation_batch_start", look))
    common = {"data": loader(8, 2048), "val": loader(8, 8), "enable_checkpointing": True, "num_sanity_val_steps": 0}
    records = peers.train(DILOCO, saving("a"), timed, model=model, max_steps=16, **common)
    assert_one_model(*records)
    assert records[1].extra
    assert all(weights.equal(records[1].shared[step]) for step, weights in records[1].extra)
    saved = copy.deepcopy(model)
    checkpoint = torch.load(tmp_path / "a/step=14.ckpt")
    saved.load_state_dict(checkpoint["state_dict"])
    assert any(weights_of(saved).equal(records[0].shared.get(step, torch.zeros(1))) for step in (8, 12))
    velocity = checkpoint["lightning_swarm"]["outer"]["velocity"]
    kept = []
    peek = on(
        "on_train_start", lambda trainer, _: kept.append(copy.deepcopy(trainer.strategy._fit.state.shared.state_dict()))
    )
    resumed = train(
        Net(decaying), loader(8, 2048), DILOCO, callbacks=[peek], ckpt_path=tmp_path / "a/step=14.ckpt", max_steps=16
    )
    torch.testing.assert_close(kept[0]["velocity"], velocity, atol=0, rtol=0)
    assert velocity["head.weight"].any()
    assert (resumed.start, resumed.end, resumed.rates[15]) == (14, 16, records[0].rates[15])


def test_peers_that_stop_between_merges_end_with_the_shared_weights(peers):
    stop = on("on_train_batch_end", lambda trainer, _: setattr(trainer, "should_stop", True), step=10)
    common = {"callbacks": [stop], "extra": lambda _, model: weights_of(model), "data": loader(8, 2048)}
    first, second = peers.train(DILOCO, {}, {}, max_steps=40, **common)
    assert first.extra.equal(second.extra)
    assert not first.extra.equal(first.weights[0])


def test_drift_of_the_shared_weights_is_noticed_and_removed(peers):
    def nudge(trainer, module):
        trainer.strategy._fit.state.shared._shared[module.head.bias] += 1e-3

    # This hook fires once in each step, even in one that has no batch of this peer.
    own = {"callbacks": [on("on_before_zero_grad", nudge, step=5)]}
    records = peers.train(DILOCO, {}, own, {}, data=loader(8, 2048), max_steps=28)
    assert [record.stats.repairs for record in records] == [1, 1, 1]
    assert records[0].shared[20].equal(records[1].shared[20])


def test_peer_whose_weights_blow_up_returns_to_the_shared_ones(peers):
    blow_up = on("on_train_batch_start", lambda _, module: module.head.bias.data.fill_(torch.nan), step=6)
    healthy, sick = peers.train(DILOCO, {}, {"callbacks": [blow_up]}, data=loader(8, 2048), max_steps=20)
    assert_one_model(healthy, sick)
    assert sick.stats.dropped_batches["not finite"]
    assert sick.weights[19].isfinite().all()
    assert not healthy.stats.refused_updates


def test_diloco_that_diverges_everywhere_ends_with_the_cause(peers):
    model = Net(lambda model: torch.optim.SGD(model.parameters(), lr=1e30), pause=1e-4)
    with pytest.raises(SwarmError, match="ower the learning rate"):
        peers.train(DILOCO, {}, {}, model=model, data=loader(8, 2048), max_steps=100)


def test_fast_peer_is_not_judged_by_a_slow_ones_step_early_in_the_warm_up(peers):
    def warming_up(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        return scheduled(optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.002, total_iters=200))

    swarm = {"target_batch_size": 16, "algorithm": DiLoCo(25)}
    models = [{"model": Net(warming_up, pause=pause)} for pause in (0.005, 0.4)]
    fast, slow = peers.train(swarm, *models, data=loader(8, 2048), max_steps=100)
    assert_one_model(fast, slow)
    assert not fast.stats.refused_updates
