"""Mixed and true half precision, with a real GradScaler."""

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

from tests.support.harness import (
    Net,
    assert_matches_replay,
    assert_one_model,
    assert_same_run,
    loader,
    on,
    scheduled,
    train,
    under,
)
from tests.support.models import fp16

SWARM = {"target_batch_size": 32}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def scale(trainer, _):
    return trainer.precision_plugin.scaler.get_scale()


def decaying(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **options)
    return scheduled(optimizer, ExponentialLR(optimizer, 0.5))


@pytest.mark.parametrize("device", DEVICES)
def test_overflow_costs_a_batch_and_no_step(device):
    record = train(Net(decaying), swarm=SWARM, max_steps=3, extra=scale, **fp16(device, init_scale=2.0**24))
    overflows = record.stats.dropped_batches["not finite"]
    assert record.extra == 2.0 ** (24 - overflows) < 2.0**24
    assert sum(map(len, record.samples.values())) == 3 * 32 + 8 * overflows
    assert list(record.rates.values()) == [[0.01], [0.005], [0.0025]]
    assert record.weights[3].isfinite().all()


def test_scale_grows():
    assert train(swarm=SWARM, max_steps=2, extra=scale, **fp16(init_scale=2.0, growth_interval=4)).extra == 8


def test_peers_differ_in_precision_and_scale(peers):
    records = peers.train(
        {"target_batch_size": 64},
        fp16(init_scale=2.0**22) | {"extra": scale},
        fp16(init_scale=8.0) | {"extra": scale},
        {"precision": "bf16-mixed"},
        max_steps=8,
    )
    assert_one_model(*records)
    assert records[0].extra < 2.0**22
    assert (records[1].extra, records[1].stats.dropped_batches) == (8, {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_fused_optimizer_with_clipping(device, precision):
    options = (
        fp16(device, init_scale=64.0) if precision == "16-mixed" else {"precision": precision, "accelerator": device}
    )
    record = train(Net(lambda m: decaying(m, fused=True)), swarm=SWARM, max_steps=4, gradient_clip_val=0.01, **options)
    assert_same_run(record, train(Net(decaying), loader(32), max_steps=4, gradient_clip_val=0.01), 5e-4)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_user_may_unscale_as_often_as_they_like(hook):
    def unscale(trainer, _):
        for _ in range(2):
            trainer.precision_plugin.scaler.unscale_(trainer.optimizers[0])

    record = train(swarm=SWARM, callbacks=[on(hook, unscale)], max_steps=4, **fp16(init_scale=64.0))
    assert_same_run(record, train(swarm=SWARM, max_steps=4, **fp16(init_scale=64.0)), 0)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("16-true", torch.float16)])
def test_true_half_precision_sums_in_fp32(precision, dtype):
    class Constant(Net):
        def training_step(self, batch):
            return self.head.bias.sum()

        def on_before_optimizer_step(self, optimizer):
            self.seen = self.head.bias.grad.clone()

    swarm = {"target_batch_size": 3000, "batch_size": 1}
    record = train(Constant(), swarm=swarm, precision=precision, max_steps=1, extra=lambda _, model: model.seen)
    assert torch.equal(record.extra, torch.ones(2, dtype=dtype))


@under("exact", "diloco")
@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_true_precisions_on_two_peers(peers, precision, algorithm):
    records = peers.train(SWARM | algorithm, {}, {"model": Net(seed=1)}, precision=precision, max_steps=12)
    assert_one_model(*records)
    if precision == "64-true" and not algorithm:
        assert_matches_replay(records, Net())
