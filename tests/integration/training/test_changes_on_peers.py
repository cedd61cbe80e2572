"""Changes land on the same step on every peer, and joiners land in the right phase."""

import pytest
import torch
from torch.optim import Adam
from torch.optim.lr_scheduler import LambdaLR

from lightning_swarm import Change, SwarmMismatchError
from tests.support import scenarios
from tests.support.harness import (
    Net,
    assert_one_model,
    assert_same_run,
    frozen,
    hold_for_peers,
    loader,
    mostly_exhaustive,
    on,
    under,
    wait_until,
)
from tests.support.models import PHASES, decaying
from tests.support.scenarios import STEPS, Changing, precision_options, reference

SWARM = {"target_batch_size": 32}
ONE_EPOCH = SWARM | {"samples_per_epoch": 1000}


def pooled_samples(records):
    return {step: [i for record in records for i in record.samples.get(step, [])] for step in range(STEPS)}


def test_unfreeze(peers):
    changes = {4: scenarios.add_group}
    each = [{"model": Changing("one cycle", changes, seed=seed)} for seed in (0, 1)]
    records = peers.train(ONE_EPOCH, *each, max_steps=STEPS)
    assert_one_model(*records)
    assert_same_run(records[1], reference("one cycle", changes, samples=pooled_samples(records)))
    assert [record.stats.downloads for record in records] == [0, 1]
    assert not any(record.stats.dropped_batches for record in records)


def test_drop_with_one_peer_in_fp16_and_one_in_fp32(peers):
    changes = {4: scenarios.assign_optimizers}
    records = peers.train(
        ONE_EPOCH,
        precision_options("16-mixed") | {"extra": lambda trainer, _: trainer.precision_plugin.scaler.get_scale()},
        {},
        model=Changing("transformers linear", changes),
        max_steps=STEPS,
    )
    assert_one_model(*records)
    assert_same_run(records[0], reference("transformers linear", changes, samples=pooled_samples(records)), 1e-3)
    assert records[0].extra == scenarios.SCALE
    assert torch.equal(records[0].weights[4][:-2], records[0].weights[STEPS][:-2])


@under()
def test_sgd_to_adam_with_a_third_peer_joining_afterwards(peers, tmp_path, algorithm):
    swarm = ONE_EPOCH | algorithm | {"matchmaking_time": 60}
    changes = {2: scenarios.freeze, 3: scenarios.other_class, 4: scenarios.add_group}
    common = {"max_steps": STEPS, "extra": lambda trainer, _: type(trainer.optimizers[0])}
    joined = tmp_path / "joined"
    hold = [
        hold_for_peers(3, 6, tmp_path / "go", until_merged=True),
        on("on_train_batch_start", lambda *_: wait_until(joined.exists), step=7),
    ]
    late = {"after": tmp_path / "go", "callbacks": [on("on_train_start", lambda *_: joined.touch())]}
    started = [
        peers.start(swarm, together=2, model=Changing("cyclic", changes, pause=0.05), callbacks=hold, **common),
        peers.start(swarm, together=2, model=Changing("cyclic", changes, pause=0.05), **common),
        peers.start(swarm, model=Changing("cyclic", changes, seed=3), **late, **common),
    ]
    records = [process.result() for process in started]
    assert_one_model(*records)
    assert (records[2].extra, records[2].start >= 6, records[2].stats.samples > 0) == (Adam, True, True)
    if not algorithm:
        assert_same_run(records[2], reference("cyclic", changes, samples=pooled_samples(records)))


def new_lambda(trainer, model):
    trainer.lr_scheduler_configs[0].scheduler = LambdaLR(trainer.optimizers[0], lambda step: 1 / (1 + step))


def join_late(peers, tmp_path, swarm, callbacks):
    common = {"max_epochs": 5, "extra": lambda _, model: model.backbone[1].track_running_stats}
    hold = hold_for_peers(2, 19, tmp_path / "go", until_merged=True)
    first = peers.start(
        swarm, model=frozen(Net(decaying, norm=True, pause=0.005)), callbacks=[*callbacks, hold], **common
    )
    late = peers.start(
        swarm, model=frozen(Net(decaying, norm=True, seed=4)), callbacks=callbacks, after=tmp_path / "go", **common
    )
    return first, late


@under("exact", "diloco")
@pytest.mark.parametrize("phase", mostly_exhaustive(PHASES, "setup_optimizers", "plan"))
def test_late_joiner_lands_in_the_right_phase(peers, tmp_path, phase, algorithm):
    swarm, callbacks = PHASES[phase]
    first, late = (process.result() for process in join_late(peers, tmp_path, SWARM | swarm | algorithm, callbacks))
    assert_one_model(first, late)
    assert (late.stats.downloads, late.extra) == (1, first.extra)
    assert late.stats.samples > 0


def test_joiner_is_told_of_a_function_that_it_cannot_have(peers, tmp_path):
    first, late = join_late(peers, tmp_path, SWARM, [on("on_train_epoch_start", new_lambda, epoch=1)])
    with pytest.raises(SwarmMismatchError, match=r"LambdaLR whose functions .* SwarmStrategy\(changes="):
        late.result()
    assert first.result().end == 40


@pytest.mark.parametrize("odd", [0, 1], ids=["coordinator", "follower"])
def test_peer_that_changes_alone_is_told_what_differs(peers, odd):
    started = [
        peers.start(
            SWARM, together=2, model=Changing("step", {4: scenarios.freeze} if i == odd else {}), max_steps=STEPS
        )
        for i in range(2)
    ]
    with pytest.raises(SwarmMismatchError, match=r"At step 4.* head.weight is frozen .* here, but trainable"):
        started[odd].result()
    survivor = started[1 - odd].result()
    assert survivor.end == STEPS
    assert len(survivor.samples[4]) >= 32


@under("delayed", "diloco")
def test_peer_that_changes_alone_while_rounds_overlap_is_told_too(peers, algorithm):
    models = Changing("step", {}, pause=0.02), Changing("step", {4: scenarios.freeze}, pause=0.02)
    survivor, odd = (peers.start(SWARM | algorithm, together=2, model=each, max_steps=STEPS) for each in models)
    with pytest.raises(SwarmMismatchError, match=r"At step [45].* head.weight is frozen .* here, but trainable"):
        odd.result()
    assert survivor.result().end == STEPS


@under("exact", "diloco")
def test_frozen_parameters_cost_no_traffic(peers, algorithm):
    def note(trainer, model):
        model.sent = [*getattr(model, "sent", []), trainer.strategy.stats.bytes_sent]

    changes = [Change(epoch=2, freeze=["backbone"])]
    records = peers.train(
        SWARM | algorithm | {"changes": changes},
        {},
        {},
        model=Net(width=50000),
        data=loader(8, 128),
        callbacks=[on("on_train_epoch_end", note)],
        max_epochs=3,
        gradient_clip_val=0.001,
        extra=lambda _, model: model.sent,
    )
    first, second, third = records[1].extra
    assert (third - second) / (second - first) == pytest.approx(2 / 9, abs=0.05)
