"""A run explains itself, once for each cause."""

import re
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, LRScheduler, OneCycleLR, SequentialLR
from torch.utils.data import DataLoader, IterableDataset, Subset

import lightning_swarm.training.data.stream
from lightning_swarm import DiLoCo
from lightning_swarm.exchange.all_reduce import AllReduce
from lightning_swarm.runtime.waiting import Waiter
from lightning_swarm.telemetry.status import ClientStatus
from lightning_swarm.training.data.batches import fingerprint
from lightning_swarm.training.diagnostics import advice, diagnoses, outlook
from lightning_swarm.training.diagnostics.advice import Adviser, Cost, advise
from tests.support.flavour import SwarmStrategy, Timer
from tests.support.harness import Net, dataset, loader, report_batches_as_taking, scheduled, sgd, train

SWARM = {"target_batch_size": 16}
# No peer counts as late or lost, however busy the machine is.
PATIENT_SWARM = SWARM | {"optimizer_kwargs": {"matchmaking_time": 60}, "network": {"heartbeat_timeout": 60}}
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
    # A step takes at least 0.08 s, so at most 12 fit into the limit. The timer itself runs out at the second.
    model = Net(pause=0.01)
    monkeypatch.setattr(Timer, "time_elapsed", lambda *_, **__: model.global_step / 2)
    record = train(model, swarm={"target_batch_size": 64}, max_epochs=-1, max_time={"seconds": 1})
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
    def prepare():
        report_batches_as_taking(60)
        lightning_swarm.training.data.stream._MAX_SKIPPED_BATCHES = 20

    records = peers.train(PATIENT_SWARM, {}, {}, data=data, max_steps=30, prepare=prepare, **options)
    # The first step is shared out before the speeds are known.
    assert {len(record.samples[step]) for record in records for step in range(1, 30)} == {8}
    assert {cause for record in records for cause in causes(record)} == ({"same samples"} if is_told else set())


def test_fingerprints_of_any_batch():
    images = torch.zeros(16, 1, 32, 32)
    images[..., 8:24, 8:24] = torch.rand(16, 1, 16, 16)
    batches = [images, images.flip(0), {"text": ["a", "b"]}, {"text": ["a", "c"]}, images.bfloat16(), images[:0]]
    assert len({*map(fingerprint, batches)}) == len(batches)
    assert fingerprint([images.clone()]) == fingerprint(images.numpy())
    assert fingerprint(images.to("meta")) is fingerprint(images.to_sparse()) is fingerprint(object()) is None


def test_slow_peer_is_told_what_would_make_it_useful(peers):
    def prepare(batch_seconds):
        report_batches_as_taking(batch_seconds)
        diagnoses.SHARE_SECONDS = 0.0

    each = [{"prepare": partial(prepare, batch_seconds)} for batch_seconds in (1, 90)]
    fast, slow = peers.train(PATIENT_SWARM, *each, data=loader(size=2048), max_steps=50)
    assert (causes(fast), causes(slow)) == ([], ["contributes almost nothing"])
    remedy = r"Its batch takes 90 s, and a step (\S+) s\..* target_batch_size=(\d+) on every"
    step_seconds, target = re.search(remedy, "\n".join(slow.messages)).groups()
    # The message gives a step's time to two digits, and the target is rounded up to whole steps.
    assert int(target) / 16 * float(step_seconds) == pytest.approx(90, abs=0.05 * 90 + 1.05 * float(step_seconds))


def test_waiting_is_measured_and_told_once(peers):
    """Real peers measure what `test_long_waits_are_told_once` takes as given."""
    held_seconds, waiters, costs = 0.05, [], []

    def slow_link():
        def until(waiter, *arguments, original=Waiter.until):
            waiters[:] = [waiter]
            original(waiter, *arguments)

        def start(all_reduce, original=AllReduce.start):
            # Counted from when training waits, which a busy machine may put off.
            end = waiters[0].seconds_in_transfers + held_seconds
            while waiters[0].seconds_in_transfers < end:
                time.sleep(0.001)
                yield
            yield from original(all_reduce)

        Waiter.until, AllReduce.start = until, start
        advice.advise = lambda cost, settings: costs.append(cost) or advise(cost, settings)
        advice.MIN_SECONDS = advice.WAITING_SHARE = 0.0
        report_batches_as_taking(60)

    wide = Net(lambda model: torch.optim.SGD(model.parameters(), lr=1e-4), width=4096)
    gradient_bytes = sum(parameter.nbytes for parameter in wide.parameters())
    for record in peers.train(
        PATIENT_SWARM, {}, {}, model=wide, max_steps=30, prepare=slow_link, extra=lambda *_: costs
    ):
        (message,) = [message for message in record.messages if "steps waiting" in message]
        (cost,) = record.extra
        assert held_seconds <= cost.exchanging <= cost.waited < cost.seconds
        # Of the ten steps that are measured, one may have its bytes counted on the other side of the boundary.
        assert cost.bytes == pytest.approx(gradient_bytes, rel=0.15)
        assert int(re.search(r"spent (\d+)%", message)[1]) == pytest.approx(100 * cost.waited / cost.seconds, abs=0.51)
        assert message.endswith(advise(cost, SwarmStrategy(16).settings))


@pytest.mark.parametrize(
    ("waits", "percent"),
    [
        ([1.5] * 100, 60),
        ([0.5] * 100, 33),
        ([0.4] * 100, None),
        ([0] * 20 + [100] + [0] * 79, None),
        ([1.5] * 13, None),
    ],
    ids=["most of the time", "a third", "under 30%", "one long wait", "under 30 s"],
)
def test_long_waits_are_told_once(waits, percent, monkeypatch):
    """Each step computes for a second, and then waits for 1 MB to travel."""
    now, messages = 0.0, []
    monkeypatch.setattr(advice, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(advice, "log", SimpleNamespace(info=messages.append))
    status = ClientStatus(members=("a", "b"))
    adviser = Adviser(SwarmStrategy(16).settings, lambda: status)
    for step, wait in enumerate(waits):
        adviser.begin_step(step, at_milestone=False)
        now += 1 + wait
        waited = status.seconds_waited + wait
        status = replace(status, seconds_waited=waited, seconds_in_transfers=waited, bytes_sent=(step + 1) * 10**6)
        adviser.end_step()
    assert len(messages) == bool(percent)
    for message in messages:
        assert f"spent {percent}% of the last" in message
        assert (
            f'for 1 MB a step to travel at {8 / waits[0]:.3g} Mbit/s. On every peer, set grad_compression="4bit"'
            in message
        )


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
