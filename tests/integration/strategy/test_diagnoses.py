"""A run explains itself, once for each cause."""

import re
import time
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, LRScheduler, OneCycleLR, SequentialLR
from torch.utils.data import DataLoader, IterableDataset, Subset

import lightning_swarm.training.data.stream
from lightning_swarm import DiLoCo, SwarmStrategy
from lightning_swarm.exchange.all_reduce import AllReduce
from lightning_swarm.training.data.batches import fingerprint
from lightning_swarm.training.diagnostics import advice, diagnoses, outlook
from lightning_swarm.training.diagnostics.advice import Cost, advise
from tests.support.harness import Net, dataset, loader, scheduled, sgd, train

SWARM = {"target_batch_size": 16}
CAUSES = [
    "too few steps",
    "warm-up takes most",
    "learning rate is zero",
    "weights did not move",
    "most batches overflow",
    "same samples",
    "contributes almost nothing",
]


def causes(record):
    return [cause for message in record.messages for cause in CAUSES if cause in message]


def with_schedule(make, **config):
    def configure(model):
        optimizer = sgd(model)
        return scheduled(optimizer, make(optimizer), **config)

    return Net(configure)


def warm_then_cosine(optimizer, steps):
    return SequentialLR(optimizer, [LinearLR(optimizer, 0.1, 1, steps), CosineAnnealingLR(optimizer, 40)], [steps])


class OwnWarmup(LRScheduler):
    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 100 for rate in self.base_lrs]


class Overflowing(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(*batch[1:]) * (torch.inf if batch[0][0] % 32 else 1)


RUNS = {
    "healthy": (partial(with_schedule, partial(warm_then_cosine, steps=4)), [], "warms up until step 4."),
    "decay to zero": (
        partial(with_schedule, lambda optimizer: LambdaLR(optimizer, lambda step: min(step / 3, 1 - step / 32))),
        [],
        "a step is 16 samples, or 2 batches of 8. The run has 32 steps, with about",
    ),
    "warm-up past the end": (
        partial(with_schedule, lambda optimizer: LambdaLR(optimizer, lambda step: min(1, step / 3125))),
        ["warm-up takes most"],
        "rises for 3,125 steps, and the run has 32",
    ),
    "one cycle": (
        partial(with_schedule, lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=32, pct_start=0.75)),
        ["warm-up takes most"],
        "rises for 23 steps",
    ),
    "warm-up by epochs": (
        partial(with_schedule, partial(warm_then_cosine, steps=3), interval="epoch"),
        ["warm-up takes most"],
        "rises for 48 steps",
    ),
    "own scheduler": (partial(with_schedule, OwnWarmup), ["warm-up takes most"], "rises for more than 17 steps"),
    "zero rate": (
        partial(Net, lambda model: torch.optim.SGD(model.parameters(), lr=0)),
        ["learning rate is zero"],
        "for 5 steps, up to step 5",
    ),
    "tiny rate": (
        partial(Net, lambda model: torch.optim.SGD(model.parameters(), lr=1e-20)),
        ["weights did not move"],
        "from step 1 to 5, no trained parameter changed. Raise the learning rate of 1e-20",
    ),
    "overflow": (Overflowing, ["most batches overflow"], "37 of the last 50"),
}


@pytest.mark.parametrize("name", RUNS)
def test_lone_peer_is_told_each_cause_once(name):
    make_model, expected, figures = RUNS[name]
    record = train(make_model(), swarm=SWARM, max_epochs=2)
    assert causes(record) == expected
    assert record.said(figures)
    assert sum("a step is" in message for message in record.messages) == 1


def test_start_line_comes_within_a_long_first_step(monkeypatch):
    monkeypatch.setattr(outlook, "_TIMED_SECONDS", 0.0)
    record = train(swarm={"target_batch_size": 256}, max_epochs=2)
    assert causes(record) == ["too few steps"]
    assert record.said("32 batches of 8. The run has 2 steps, with about")
    assert record.said("to go for this peer alone")
    assert record.said("to learn much: 2. The weights change once in 256 samples, and not in every batch. Raise max_ep")


def test_time_limit_that_leaves_few_steps(monkeypatch):
    monkeypatch.setattr(outlook, "_TIMED_SECONDS", 0.0)
    record = train(Net(pause=0.01), swarm={"target_batch_size": 64}, max_epochs=-1, max_time={"milliseconds": 100})
    assert causes(record) == ["too few steps"]
    assert record.said("Raise max_time")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset(2048))


@pytest.mark.parametrize(
    ("data", "options", "is_told"),
    [
        (loader(size=2048), {"use_distributed_sampler": False}, True),
        (DataLoader(Stream(), 2), {}, True),
        (loader(size=2048), {}, False),
        (DataLoader(Subset(dataset(), [0] * 2048), 8), {"use_distributed_sampler": False}, False),
        (loader(size=64), {"use_distributed_sampler": False}, False),
    ],
    ids=["same order", "same stream", "own order", "constant", "small"],
)
def test_peers_that_see_the_same_samples(peers, data, options, is_told):
    def skip_little():
        lightning_swarm.training.data.stream._MAX_SKIPPED_BATCHES = 20

    records = peers.train(SWARM, {}, {}, data=data, max_steps=30, prepare=skip_little, **options)
    assert {cause for record in records for cause in causes(record)} == ({"same samples"} if is_told else set())


def test_fingerprints_of_any_batch():
    images = torch.zeros(16, 1, 32, 32)
    images[..., 8:24, 8:24] = torch.rand(16, 1, 16, 16)
    batches = [images, images.flip(0), {"text": ["a", "b"]}, {"text": ["a", "c"]}, images.bfloat16(), images[:0]]
    assert len({*map(fingerprint, batches)}) == len(batches)
    assert fingerprint([images.clone()]) == fingerprint(images.numpy())
    assert fingerprint(images.to("meta")) is fingerprint(images.to_sparse()) is fingerprint(object()) is None


def test_slow_peer_is_told_what_would_make_it_useful(peers):
    def sooner():
        diagnoses.SHARE_SECONDS = 0.0

    swarm, common = SWARM | {"optimizer_kwargs": {"average_state_every": 100}}, {"max_steps": 50, "prepare": sooner}
    fast, slow = peers.train(swarm, {}, {"model": Net(pause=0.5)}, data=loader(size=2048), **common)
    assert (causes(fast), causes(slow)) == ([], ["contributes almost nothing"])
    assert any(re.search(r"Its batch takes 0.\d+ s.* target_batch_size=\d+ on every", text) for text in slow.messages)


def test_waiting_is_measured_and_told_once(peers):
    def slow_link():
        def start(all_reduce, original=AllReduce.start):
            end = time.monotonic() + 0.05
            while time.monotonic() < end:
                time.sleep(0.001)
                yield
            yield from original(all_reduce)

        AllReduce.start = start
        advice.MIN_SECONDS = 0.5

    wide = Net(lambda model: torch.optim.SGD(model.parameters(), lr=1e-4), width=4096)
    for record in peers.train(SWARM, {}, {}, model=wide, max_steps=30, prepare=slow_link):
        (message,) = [message for message in record.messages if "steps waiting" in message]
        assert int(re.search(r"spent (\d+)%", message)[1]) > 30
        assert re.search(r'0\.14\d MB a step .* set grad_compression="4bit" \(up to', message)


@pytest.mark.parametrize(
    ("cost", "options", "expected", "absent"),
    [
        (
            Cost(2.0, 1.55, 1.55, 4e6),
            {},
            ["4 MB a step to travel at 20.6 Mbit/s", '"4bit" (up to 3.1x', "=10) (up to 4.4x"],
            "batches",
        ),
        (Cost(2.0, 1.0, 1.0, 4e6), {"grad_compression": "4bit"}, ["=10) (up to 2.0x", "in place of"], '"4bit"'),
        (Cost(4.0, 3.0, 3.0, 8e6), {"delay_grad_averaging": True}, ['"4bit" (up to 4.0x'], "=True"),
        (Cost(0.21, 0.2, 0.1, 900), {}, ["compression would not shorten", "sync_every=25) (up to 21.0x"], '"4bit"'),
        (Cost(1.0, 0.8, 0.01, 4e6), {}, ["slower peers", "target_batch_size=64 (up to 2.5x"], '"4bit"'),
        (Cost(0.4, 0.3, 0.3, 1e5), {"algorithm": DiLoCo()}, ["for merges", "sync_every=50) (up to 4.0x"], '"4bit"'),
    ],
)
def test_advice_fits_the_cause(cost, options, expected, absent):
    text = advise(cost, SwarmStrategy(16, **options).settings)
    assert [part for part in expected if part not in text] == []
    assert absent not in text
