"""Steps and epochs mean what they mean on one machine, and the same on every peer."""

import csv
import itertools
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, Subset

from lightning_swarm import SwarmError
from tests.support.flavour import (
    CSVLogger,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
)
from tests.support.harness import (
    Net,
    Validated,
    X,
    Y,
    assert_one_model,
    assert_same_run,
    dataset,
    loader,
    make_trainer,
    scheduled,
    sgd,
    train,
)
from tests.support.models import Stream

SWARM = {"target_batch_size": 32}


def decaying(model, **config):
    optimizer = sgd(model)
    return scheduled(optimizer, ExponentialLR(optimizer, 0.9), **config)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2},
        {"max_steps": 13},
        {"max_epochs": 3, "check_val_every_n_epoch": 2},
        {"max_epochs": 2, "val_check_interval": 3},
        {"max_epochs": 2, "val_check_interval": 0.5},
        {"max_epochs": 3, "val_check_interval": 11, "check_val_every_n_epoch": None},
        {"max_epochs": 3, "overfit_batches": 2},
        {"fast_dev_run": 3},
    ],
    ids=str,
)
def test_limits_and_validation_count_steps(options):
    plain = train(Validated(decaying), loader(32), val=loader(32, 64), **options)
    swarm = train(Validated(decaying), loader(8), SWARM, val=loader(32, 64), **options)
    assert_same_run(swarm, plain)
    assert swarm.validations == pytest.approx(plain.validations, abs=1e-5)
    assert swarm.final_epoch == plain.final_epoch


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_scheduler_frequency(interval):
    def configure(model):
        return decaying(model, interval=interval, frequency=3)

    plain = train(Net(configure), loader(32), max_epochs=4)
    assert_same_run(train(Net(configure), loader(8), SWARM, max_epochs=4), plain)


@pytest.mark.parametrize(("limit", "steps"), [(3, 3), (0.5, 4), (100, 8)])
def test_limit_train_batches_shortens_the_epoch_in_steps(limit, steps):
    record = train(swarm=SWARM, max_epochs=2, limit_train_batches=limit)
    assert list(record.epochs.values()) == [0] * steps + [1] * steps


def test_accumulate_grad_batches_changes_nothing_and_says_so():
    with pytest.warns(UserWarning, match="accumulate_grad_batches=3 has no effect"):
        record = train(swarm=SWARM, max_epochs=1, accumulate_grad_batches=3)
    assert_same_run(record, train(data=loader(32), max_epochs=1))
    with pytest.raises(SwarmError, match="Remove GradientAccumulationScheduler"):
        train(swarm=SWARM, max_epochs=1, callbacks=[GradientAccumulationScheduler({0: 2})])


def test_loggers_and_checkpoints_match_one_machine():
    rows, files = [], []
    for name, batch, swarm in ("plain", 32, None), ("swarm", 8, SWARM):
        callbacks = [LearningRateMonitor(), ModelCheckpoint(name, every_n_train_steps=5, save_top_k=-1)]
        options = {
            "logger": CSVLogger(f"{name} logs"),
            "enable_checkpointing": True,
            "log_every_n_steps": 2,
            "max_epochs": 2,
        }
        train(Validated(decaying), loader(batch), swarm, loader(32, 64), callbacks, **options)
        with open(f"{name} logs/lightning_logs/version_0/metrics.csv") as file:
            table = list(csv.DictReader(file))
        rows.append([{key: float(row[key]) for key in row if row[key] and "swarm/" not in key} for row in table])
        files.append(sorted(path.name for path in Path(name).glob("*.ckpt")))
    assert rows[1] == [pytest.approx(row, abs=1e-5) for row in rows[0]]
    assert files[1] == files[0] != []


def test_iterable_dataset():
    record = train(data=DataLoader(Stream(100), 8), swarm=SWARM | {"samples_per_epoch": 70}, max_epochs=3)
    assert list(record.epochs.values()) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    seen = [index for step in range(9) for index in record.samples[step]]
    assert seen == list(itertools.islice(itertools.cycle(range(100)), len(seen)))


def test_iterable_dataset_without_a_length_needs_a_limit():
    assert set(train(data=DataLoader(Stream(40), 8), swarm=SWARM, max_steps=5).epochs.values()) == {0}
    with pytest.raises(SwarmError, match="samples_per_epoch"):
        train(data=DataLoader(Stream(), 8), swarm=SWARM, max_epochs=1)


def test_reloaded_loaders_are_used():
    class Reloading(Net):
        def train_dataloader(self):
            return DataLoader(Subset(dataset(), range(64 * self.current_epoch, 64 * self.current_epoch + 64)), 8)

    model = Reloading()
    make_trainer(SWARM, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model)
    assert [index for step in range(6) for index in model.samples[step]] == list(range(192))


def test_unlike_peers_share_the_clock(peers):
    def linear_decay(model):
        optimizer, total = sgd(model), model.trainer.estimated_stepping_batches
        return scheduled(optimizer, LambdaLR(optimizer, lambda step: 1 - step / total))

    records = peers.train(
        SWARM,
        {"model": Validated(linear_decay), "data": loader(4, 200)},
        {"model": Validated(linear_decay, pause=0.004), "data": loader(16, 1000)},
        {"model": Validated(linear_decay), "data": DataLoader(Stream(50), 7)},
        val=loader(32, 64),
        val_check_interval=3,
        max_epochs=3,
    )
    assert_one_model(*records)
    for record in records:
        assert (record.end, record.final_epoch) == (21, 3)
        assert record.rates[20] == [pytest.approx(0.1 / 21)]
        assert list(record.validations) == [3, 6, 10, 13, 17, 20]


def test_logged_loss_is_the_mean_over_the_whole_step(peers):
    records = peers.train(SWARM, {"data": loader(4)}, {"data": loader(12)}, max_steps=6)
    model = Net()
    for step in range(6):
        torch.nn.utils.vector_to_parameters(records[0].weights[step].float(), model.parameters())
        indices = [index for record in records for index in record.samples.get(step, [])]
        for record in records:
            assert record.metrics[step + 1]["loss_step"] == pytest.approx(model.loss(X[indices], Y[indices]).item())


class Scripted(Net):
    """Logs given values, so that two peers disagree about whether things improve."""

    def __init__(self, values, monitor):
        def configure(model):
            optimizer = sgd(model)
            return scheduled(optimizer, ReduceLROnPlateau(optimizer, patience=0), interval="epoch", monitor=monitor)

        super().__init__(configure)
        self.values = values

    def validation_step(self, batch):
        self.log("val_loss", self.values[self.current_epoch], batch_size=len(batch[0]))

    def on_train_epoch_end(self):
        self.log("epoch_score", self.values[self.current_epoch])


@pytest.mark.parametrize(("monitor", "pooled"), [("val_loss", [4, 3.75, 4.25, 5]), ("epoch_score", [4, 3.5, 3.5, 4])])
def test_decisions_see_one_pooled_value(peers, monitor, pooled):
    values = [[4.0, 3.0, 2.0, 2.0, 1.0, 1.0], [4.0, 4.0, 5.0, 6.0, 7.0, 7.0]]
    records = peers.train(
        {"target_batch_size": 64},
        {"model": Scripted(values[0], monitor), "val": loader(8, 8)},
        {"model": Scripted(values[1], monitor), "val": loader(8, 24)},
        callbacks=[EarlyStopping(monitor, patience=2)],
        max_epochs=6,
        extra=lambda trainer, _: trainer.callback_metrics[monitor].item(),
    )
    assert_one_model(*records)
    for record in records:
        assert (record.final_epoch, record.extra) == (4, pooled[3])
        assert [record.rates[step][0] for step in (8, 12)] == pytest.approx([0.1, 0.01])


def test_peer_without_validation_trains_beside_one_with_it(peers):
    records = peers.train(SWARM, {"model": Validated(), "val": loader(32, 64)}, {}, max_epochs=2)
    assert_one_model(*records)
    assert list(records[0].validations) == [8, 16]


def test_ending_an_epoch_alone_is_refused():
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1

    with pytest.raises(SwarmError, match="returned -1"):
        train(Skipping(), swarm=SWARM, max_steps=1)


def test_logged_sum_covers_all_peers(peers):
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            self.log("count", float(len(batch[0])), reduce_fx="sum", on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

    records = peers.train(
        SWARM, {}, {}, model=Counting(), max_epochs=1, extra=lambda t, _: t.logged_metrics["count_epoch"]
    )
    last_step = sum(len(record.samples.get(7, [])) for record in records)
    for record in records:
        assert (record.metrics[8]["count_step"], record.extra) == (last_step, record.stats.total_samples)


@pytest.mark.skipif(not hasattr(make_trainer(), "_val_check_time_interval"), reason="new in Lightning 2.6")
def test_validation_by_time():
    interval = timedelta(milliseconds=50)
    record = train(Validated(pause=0.02), swarm=SWARM, val=loader(32, 64), val_check_interval=interval, max_steps=3)
    assert list(record.validations) == [1, 2, 3]
