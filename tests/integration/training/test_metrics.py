"""Logged torchmetrics objects equal the metric on the data of all peers."""

import csv
import socket
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchmetrics import CatMetric, MaxMetric, MeanSquaredError, MetricCollection, PearsonCorrCoef, SpearmanCorrCoef
from torchmetrics.classification import BinaryAUROC, BinaryF1Score, BinaryPrecision
from torchmetrics.retrieval import RetrievalMAP

from lightning_swarm import DiLoCo
from lightning_swarm.training.metrics import pooling
from lightning_swarm.training.metrics.metric_states import NotPoolableError, compute_pooled, read_state
from tests.support.flavour import CSVLogger
from tests.support.harness import Validated, X, Y, dataset, on, train, wait_until

SWARM = {"target_batch_size": 32}
SCORES, LABELS = torch.sigmoid(X[:, 0] + Y[:, 0]), (Y[:, 0] > 0).long()


def collection():
    return MetricCollection({"auroc": BinaryAUROC(), "f1": BinaryF1Score(), "precision": BinaryPrecision()})


def expected(indices):
    return {name: value.item() for name, value in collection()(SCORES[indices], LABELS[indices]).items()}


class Measured(Validated):
    def __init__(self):
        super().__init__()
        self.held_out, self.seen = collection(), BinaryAUROC()

    def training_step(self, batch, batch_idx):
        self.seen.update(SCORES[batch[0]], LABELS[batch[0]])
        self.log("seen", self.seen, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.held_out.update(SCORES[batch[0]], LABELS[batch[0]])
        self.log_dict(self.held_out)


def part(first, last, **options):
    return {"val": DataLoader(Subset(dataset(), range(first, last)), 16), "model": Measured(), **options}


def final_metrics(trainer, model):
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


COMMON = {"max_epochs": 1, "num_sanity_val_steps": 0, "extra": final_metrics}


def held_out(record):
    return {name: record.extra[name] for name in ("auroc", "f1", "precision")}


@pytest.mark.parametrize(
    ("metric", "arguments"),
    [
        (BinaryAUROC, (SCORES, LABELS)),
        (lambda: BinaryAUROC(thresholds=20), (SCORES, LABELS)),
        (PearsonCorrCoef, (SCORES, Y[:, 1])),
        (SpearmanCorrCoef, (SCORES, Y[:, 1])),
        (RetrievalMAP, (SCORES, LABELS, torch.arange(2048) % 7)),
        (MaxMetric, (SCORES,)),
        (lambda: 2 * MeanSquaredError() + MeanSquaredError(squared=False), (SCORES, Y[:, 1])),
    ],
)
@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef` will save")
def test_states_merge_by_their_reductions(metric, arguments):
    whole, *parts = metric(), metric(), metric()
    for each, pieces in (whole, [slice(100)]), (parts[0], [slice(10), slice(10, 30)]), (parts[1], [slice(30, 100)]):
        for piece in pieces:
            each.update(*(argument[piece] for argument in arguments))
    own = parts[0].compute()
    pooled = compute_pooled(parts[0], [read_state(each, 1 << 20) for each in parts])
    torch.testing.assert_close(pooled, whole.compute())
    assert torch.equal(parts[0].compute(), own)


def test_state_that_is_empty_or_too_large_is_refused():
    metric = CatMetric()
    with pytest.raises(NotPoolableError, match="Leave reset"):
        read_state(metric, 100)
    metric.update(SCORES[:26])
    with pytest.raises(NotPoolableError, match="104 bytes is over the 100"):
        read_state(metric, 100)


@pytest.mark.parametrize("algorithm", [None, DiLoCo(sync_every=3)])
def test_metrics_equal_those_of_the_pooled_data(peers, algorithm):
    records = peers.train(SWARM | {"algorithm": algorithm}, part(0, 40, logger=CSVLogger("a")), part(40, 250), **COMMON)
    seen = [index for record in records for indices in record.samples.values() for index in indices]
    assert records[0].extra == records[1].extra
    assert held_out(records[0]) == pytest.approx(expected(range(250)))
    assert records[0].extra["seen"] == pytest.approx(expected(seen)["auroc"])
    assert records[0].stats.metric_peers == {"auroc": 2, "f1": 2, "precision": 2, "seen": 2}
    with open("a/lightning_logs/version_0/metrics.csv") as file:
        (row,) = [row for row in csv.DictReader(file) if row["auroc"]]
    assert (float(row["auroc"]), float(row["swarm/validation_peers"])) == (records[0].extra["auroc"], 2)


def test_slow_peer_is_left_out_and_takes_the_others_value(peers, tmp_path):
    def no_room():
        pooling.MAX_STATE_BYTES = 3000

    done = tmp_path / "validated"
    stall = on("on_validation_start", lambda *_: wait_until(done.exists))
    tell = on("on_validation_end", lambda *_: done.touch())
    swarm = SWARM | {"optimizer_kwargs": {"matchmaking_time": 1}}
    each = part(0, 40, callbacks=[tell]), part(40, 200, prepare=no_room), part(200, 250, callbacks=[stall])
    first = on("on_validation_end", lambda trainer, model: vars(model).setdefault("first", read(trainer, model)))

    def read(trainer, model):
        return final_metrics(trainer, model), trainer.strategy.stats.metric_peers

    for options in each:
        options["callbacks"] = [*options.get("callbacks", ()), first]
    records = peers.train(swarm, *each, **COMMON | {"max_epochs": 2, "extra": lambda _, model: model.first})
    for record in records:
        metrics, covered = record.extra
        assert metrics["f1"] == pytest.approx(expected(range(200))["f1"])
        halves = expected(range(40))["auroc"], expected(range(40, 200))["auroc"]
        assert metrics["auroc"] == pytest.approx(sum(halves) / 2)
        assert covered["f1"] == covered["auroc"] == 2
    assert records[1].said("'auroc' is only the mean of the peers' results, as its state of 1,920 bytes is over")
    assert records[0].said("another peer cannot give its state")


def test_every_device_of_a_peer_is_pooled(peers):
    swarm = SWARM | {"initial_peers": peers.addresses, "min_peers": 2}

    def job(first, last, devices):
        return train(swarm=swarm, devices=devices, **part(first, last), **COMMON)

    with socket.create_server(("127.0.0.1", 0)) as free:
        replica = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "NODE_RANK": "0"}
    processes = [peers.run(partial(job, 0, 100, 2), LOCAL_RANK=rank, **replica) for rank in "01"]
    for process in [*processes, peers.run(partial(job, 100, 130, 1))]:
        record = process.result()
        assert held_out(record) == pytest.approx(expected(range(130)))
        assert record.stats.metric_peers["auroc"] == 2
