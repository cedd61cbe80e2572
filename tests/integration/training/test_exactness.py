"""A step applies the sample-weighted mean gradient: against plain Lightning, and against plain PyTorch."""

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR, StepLR
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.flavour import seed_everything
from tests.support.harness import (
    Net,
    assert_matches_replay,
    assert_one_model,
    assert_same_run,
    loader,
    on,
    scheduled,
    train,
)
from tests.support.loops import decaying_adam
from tests.support.models import Branching


def two_schedulers(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return [optimizer], [
        {"scheduler": ExponentialLR(optimizer, 0.95), "interval": "step"},
        {"scheduler": StepLR(optimizer, 1, 0.5), "interval": "epoch"},
    ]


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_peer_equals_plain_lightning(shuffle):
    records = []
    for batch, swarm in (64, None), (8, {"target_batch_size": 64}):
        seed_everything(3)
        data = loader(batch, shuffle=shuffle)
        records.append(train(Net(two_schedulers), data, swarm, max_epochs=4, gradient_clip_val=0.1))
    assert records[1].end == 16
    assert_same_run(records[1], records[0])
    assert records[1].samples == records[0].samples


def test_two_peers_equal_plain_pytorch(peers):
    # The samples differ from run to run. With a tiny eps, Adam would magnify the rounding of a gradient near zero.
    records = peers.train(
        {"target_batch_size": 48},
        {"model": Net(decaying_adam, seed=1), "data": loader(5, 203, shuffle=True)},
        {"model": Net(decaying_adam, seed=2), "data": loader(16, 150, shuffle=True)},
        max_steps=40,
        gradient_clip_val=0.1,
    )
    assert_one_model(*records)
    assert_matches_replay(records, Net(decaying_adam, seed=1), clip=0.1)
    for step in range(40):
        assert 48 <= sum(len(record.samples.get(step, [])) for record in records) < 48 + 5 + 16
    for record in records:
        assert record.stats.dropped_batches == {}
        assert record.stats.samples == sum(map(len, record.samples.values())) > 0


@pytest.mark.parametrize(("target", "size"), [(8, 256), (100, 24)], ids=["one batch", "more than the dataset"])
def test_extreme_targets(peers, target, size):
    own = {"data": loader(8, size)}
    records = peers.train({"target_batch_size": target}, own, own, max_steps=12)
    assert_one_model(*records)
    assert_matches_replay(records, Net())
    assert all(record.stats.samples and not record.stats.dropped_batches for record in records)


def test_fast_peer_takes_the_larger_share(peers):
    fast, slow = peers.train(
        {"target_batch_size": 128}, {"model": Net(pause=0.01)}, {"model": Net(pause=0.05)}, max_steps=12
    )
    assert fast.stats.samples > 2 * slow.stats.samples > 0
    assert_matches_replay([fast, slow], Net())


def test_parameter_without_a_gradient_anywhere_keeps_none(peers):
    records = peers.train(
        {"target_batch_size": 32},
        {"model": Branching(False)},
        {"model": Branching(True)},
        max_steps=2,
        extra=lambda _, model: (model.seen, model.unused.tolist()),
    )
    assert_one_model(*records)
    assert records[0].extra == ([(False, True)] * 2, [1, 1])


def test_hooks_around_the_update_run_once_and_see_the_mean():
    class Watching(Net):
        def on_before_zero_grad(self, optimizer):
            self.events.append(("zero", self.global_step))

        def on_before_optimizer_step(self, optimizer):
            self.events.append(("mean", pytest.approx(self.head.bias.grad.tolist(), abs=1e-6)))

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)
            optimizer.step(closure=closure)
            self.events.append(("stepped", epoch, batch_idx))

    events, records = [], []
    for batch, swarm in (64, None), (8, {"target_batch_size": 64}):
        model = Watching()
        model.events = []
        records.append(train(model, loader(batch), swarm, max_steps=6))
        events.append(model.events)
    assert [event for event in events[1] if event[0] != "mean"] == [e for e in events[0] if e[0] != "mean"]
    means = [[event[1] for event in each if event[0] == "mean"] for each in events]
    assert [mean.expected for mean in means[1]] == means[0]
    assert_same_run(records[1], records[0])


def test_batch_that_is_not_finite_is_dropped_and_spoils_no_buffer():
    data = [list(batch) for batch in loader(8, 64)]
    data[2][1] = torch.full((8, 6), torch.nan)
    record = train(Net(norm=True), torch.utils.data.DataLoader(data, None), {"target_batch_size": 32}, max_steps=1)
    assert record.stats.dropped_batches == {"not finite": 1}
    assert record.said("not finite")
    assert len(record.samples[0]) == 40
    assert record.weights[1].isfinite().all()
    assert all(buffer.isfinite().all() for buffer in record.buffers[1].values())


def test_sparse_gradients_and_other_memory_formats():
    class Mixed(Net):
        def __init__(self):
            super().__init__(lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
            torch.manual_seed(0)
            self.table = torch.nn.Embedding(256, 6, sparse=True)
            self.conv = torch.nn.Conv2d(2, 2, (3, 1), padding=(1, 0)).to(memory_format=torch.channels_last)

        def training_step(self, batch):
            indices, x, y = batch
            return self.loss(self.conv(x.view(-1, 2, 3, 1)).flatten(1) + self.table(indices), y)

    plain = train(Mixed(), loader(32), max_steps=5)
    assert_same_run(train(Mixed(), loader(8), {"target_batch_size": 32}, max_steps=5), plain)


def test_host_synchronizations_do_not_grow_with_the_number_of_parameters():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    counts = []
    for layers in (1, 30):
        model, mode = Net(), Counting()
        model.backbone.extend(torch.nn.Linear(8, 8) for _ in range(layers))
        with mode:
            train(model, loader(8), {"target_batch_size": 32}, max_steps=2)
        counts.append(mode.count)
    assert counts[0] == counts[1] > 0


def test_one_cycle_spans_the_run():
    def one_cycle(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return scheduled(optimizer, OneCycleLR(optimizer, 0.3, total_steps=model.trainer.estimated_stepping_batches))

    plain = train(Net(one_cycle), loader(32), max_epochs=3)
    assert_same_run(train(Net(one_cycle), loader(4), {"target_batch_size": 32}, max_epochs=3), plain)


def test_peer_with_other_rates_follows_the_swarm_and_is_told(peers):
    def double(trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.2

    odd = {"callbacks": [on("on_train_batch_start", double, step=3)]}
    records = peers.train({"target_batch_size": 48}, {}, {}, odd, max_steps=8)
    assert_matches_replay(records, Net())
    assert records[2].said("lr of parameter group 0 is 0.2 here, but 0.1 in the swarm")
