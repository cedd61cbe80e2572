"""A script that is right under `strategy="ddp"` runs."""

import os
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from tests.support.harness import (
    Net,
    Validated,
    assert_matches_replay,
    assert_same_run,
    dataset,
    loader,
    make_trainer,
    on,
    train,
)

SWARM = {"target_batch_size": 32}
WARNING = "all_gather in training_step spans only this peer's devices"


class Gathering(Validated):
    def training_step(self, batch, batch_idx):
        _, x, y = batch
        self.samples[self.global_step] += batch[0].tolist()
        outputs, targets = self.all_gather(self(x), sync_grads=True), self.all_gather(y)
        assert outputs.shape == targets.shape == (self.trainer.world_size, *y.shape)
        assert not self.all_gather(self(x)).requires_grad
        return (outputs - targets).square().mean()


class Sampling(Net):
    def __init__(self, **sampler):
        super().__init__()
        self.sampler = sampler

    def train_dataloader(self):
        return loader(8, 2048, sampler=DistributedSampler(dataset(2048), **self.sampler))


def test_every_hook_of_a_lone_peer_has_a_group_on_loopback_that_ends_with_the_call(monkeypatch):
    seen = []

    def look(*_):
        dist.all_reduce(value := torch.ones(1))
        sockets = psutil.Process().net_connections()
        seen.append((dist.get_world_size(), value.item(), {each.laddr.ip for each in sockets} - {"127.0.0.1", "::1"}))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    before = dict(os.environ), sys.excepthook
    hooks = [on(hook, look) for hook in ("setup", "on_train_start", "on_fit_end", "teardown")]
    trainer = make_trainer(SWARM, max_steps=1, callbacks=hooks)
    trainer.fit(Net(), loader())
    trainer.validate(Validated(), loader())
    assert seen == [(1, 1.0, set())] * 6
    assert not dist.is_initialized()
    assert (dict(os.environ), sys.excepthook) == before


def test_group_ends_after_an_error_too():
    with pytest.raises(ZeroDivisionError):
        train(swarm=SWARM, callbacks=[on("on_train_batch_end", lambda *_: 1 / 0)], max_steps=1)
    assert not dist.is_initialized()


def test_users_own_group_is_used_and_left_alone(monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    own, seen = dist.group.WORLD, []
    train(swarm=SWARM, callbacks=[on("on_train_start", lambda *_: seen.append(dist.group.WORLD))], max_steps=1)
    assert seen == [own] == [dist.group.WORLD]


def test_lone_peer_gathers_in_the_shape_of_ddp_and_runs_no_collective():
    def count(*_):
        counts.append(dist.group.WORLD._get_sequence_number_for_group())

    counts = []
    record = train(Gathering(), swarm=SWARM, callbacks=[on("on_train_batch_end", count)], max_steps=3)
    assert_same_run(record, train(data=loader(32), max_steps=3))
    assert len(set(counts)) == 1
    assert not record.said(WARNING)


def test_gathering_beside_other_peers_is_explained_once(peers):
    in_validation = on("on_validation_batch_end", lambda _, model: model.all_gather(torch.ones(1)))
    each = {"model": Gathering()}, {"model": Validated(), "callbacks": [in_validation]}
    records = peers.train(SWARM, *each, val=loader(8, 8), max_epochs=2)
    assert [sum(WARNING in line for line in record.messages) for record in records] == [1, 0]
    assert_matches_replay(records, Net())


def test_sync_batchnorm_beside_other_peers_is_explained_once(peers):
    records = peers.train(SWARM, {"sync_batchnorm": True}, {}, model=Net(norm=True), max_steps=4)
    assert [sum("SyncBatchNorm spans only" in line for line in record.messages) for record in records] == [1, 0]


@pytest.mark.exhaustive
def test_two_ranks_gather_from_each_other(machine):
    records = machine(lambda: train(Gathering(), loader(4), SWARM, devices=2, max_steps=3)).results()
    assert_matches_replay(records, Net())


def own_batches(peers, models, **options):
    swarm = SWARM | {"initial_peers": peers.addresses, "min_peers": 2}

    def job(model):
        make_trainer(swarm, max_steps=8, **options).fit(model)
        return [index for indices in model.samples.values() for index in indices]

    started = [peers.run(lambda model=model: job(model), SWARM_STARTING_PEERS="2") for model in models]
    return [process.result() for process in started]


@pytest.mark.parametrize(("shuffle", "use_distributed_sampler"), [(True, True), (True, False), (False, False)])
def test_peers_with_their_own_distributed_sampler_draw_different_batches(peers, shuffle, use_distributed_sampler):
    drawn = own_batches(peers, [Sampling(shuffle=shuffle)] * 2, use_distributed_sampler=use_distributed_sampler)
    first, second = ({tuple(each[start : start + 8]) for start in range(0, len(each), 8)} for each in drawn)
    assert first
    assert second
    assert not first & second


def test_sampler_that_splits_the_data_by_peer_is_left_alone(peers):
    drawn = own_batches(peers, [Sampling(num_replicas=2, rank=rank) for rank in (0, 1)], use_distributed_sampler=False)
    for rank, indices in enumerate(drawn):
        assert indices == list(DistributedSampler(dataset(2048), 2, rank))[: len(indices)]
