"""Peers with several devices. The same tests run on CPU with gloo, and on GPUs where there are some."""

import os
import re
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_swarm import SwarmError, SwarmTimeoutError
from tests.support import scenarios
from tests.support.flavour import ModelCheckpoint
from tests.support.harness import (
    ALGORITHMS,
    Net,
    Validated,
    assert_matches_replay,
    assert_one_model,
    assert_same_run,
    frozen,
    hold_for_peers,
    loader,
    mostly_exhaustive,
    on,
    train,
    wait_until,
)
from tests.support.machines import one_device, own_seed, two_devices
from tests.support.models import GAN, Skipping, assert_matches_pytorch, fp16

SWARM = {"target_batch_size": 64}


def everything(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)


def thaw(step, model, optimizer=None):
    if step == 14:
        model.requires_grad_(True)


@two_devices
@pytest.mark.parametrize("ranks_are_first", mostly_exhaustive([True, False], False), ids=["ranks first", "ranks join"])
def test_two_devices_beside_one(peers, machine, tmp_path, accelerator, ranks_are_first):
    def job(devices, first):
        callbacks = [on("on_train_batch_start", lambda trainer, model: thaw(trainer.global_step, model))]
        if first and own_seed() == 0:
            callbacks.append(hold_for_peers(2, 5, tmp_path / "go"))
        if not first:
            wait_until((tmp_path / "go").exists)
        return train(
            frozen(Validated(everything, seed=own_seed() + 5 * (not first), pause=0.02)),
            loader(8 if devices == 2 else 6, 640),
            SWARM | {"initial_peers": peers_addresses, "matchmaking_time": 60},
            loader(8, 32),
            callbacks,
            accelerator=accelerator,
            devices=devices,
            max_epochs=3,
            gradient_clip_val=0.5,
            extra=lambda trainer, _: trainer.global_rank,
        )

    peers_addresses = peers.addresses
    replica, single = machine(lambda: job(2, ranks_are_first)), peers.run(lambda: job(1, not ranks_are_first))
    records = [*replica.results(), single.result()]
    assert [record.extra for record in records] == [0, 1, 0]
    assert_one_model(*(records if ranks_are_first else records[::-1]))
    assert_matches_replay(records, frozen(Net(everything)), clip=0.5, change=thaw)
    assert all(record.samples.keys() & set(range(15, 30)) for record in records)
    assert records[0].said("(2 peers)")
    assert not any(record.said("(3 peers)") for record in records)
    assert records[0].validations[30] == records[1].validations[30] == records[2].validations[30]
    for step in range(30):
        assert 64 <= sum(len(record.samples.get(step, [])) for record in records) < 64 + 2 * 8 + 6


class Synced(Validated):
    def training_step(self, batch, batch_idx):
        self.log("rank", float(self.global_rank), sync_dist=True)
        return super().training_step(batch, batch_idx)


@two_devices
@pytest.mark.parametrize("launcher", mostly_exhaustive(["lightning", "torchrun", "slurm"], "torchrun"))
def test_launchers_and_one_reduction_in_a_step(machine, accelerator, launcher):
    def job():
        reductions, reduce = [], torch.distributed.reduce
        torch.distributed.reduce = lambda *args, **kwargs: reductions.append(reduce(*args, **kwargs))

        def then_validate(trainer, model):
            return len(reductions), trainer.validate(model, loader(8, 32), verbose=False)[0]["val_loss"]

        stop = on(
            "on_train_batch_end", lambda trainer, _: setattr(trainer, "should_stop", trainer.global_rank == 1), step=9
        )
        options = {"accelerator": accelerator, "devices": 2, "max_epochs": 5, "enable_checkpointing": True}
        return train(Synced(seed=own_seed()), loader(4), SWARM, loader(8, 32), [stop], extra=then_validate, **options)

    # Left over from another job, these would have Lightning wait for ranks that do not exist.
    stray = {"WORLD_SIZE": "8", "NODE_RANK": "3"} if launcher == "lightning" else {}
    records = machine(job, launcher, **stray).results()
    assert_one_model(*records)
    assert_matches_replay(records, Net())
    assert [(record.end, record.metrics[9]["rank"]) for record in records] == [(9, 0.5)] * 2
    assert records[0].extra[0] <= 9 + 2  # The first step reports early, to learn the pace.
    assert sorted(index for record in records for step in range(4) for index in record.samples[step]) == list(
        range(256)
    )


@two_devices
def test_two_devices_beside_one_while_rounds_overlap(peers, machine, accelerator):
    def job(devices):
        swarm = SWARM | {"initial_peers": addresses, "min_peers": 2, "offload_optimizer": True}
        model = {"accelerator": accelerator, "devices": devices, "max_steps": 14}
        return [
            train(Net(everything, pause=0.01), swarm=swarm | ALGORITHMS[name] | {"run_id": name}, **model)
            for name in ("delayed", "diloco")
        ]

    addresses = peers.addresses
    replica, single = machine(lambda: job(2)), peers.run(lambda: job(1))
    for leader, other_rank, other_peer in zip(*replica.results(), single.result(), strict=True):
        assert_one_model(leader, other_rank, other_peer)
        assert all(weights.equal(other_rank.weights[step]) for step, weights in leader.weights.items())
        assert leader.stats.samples > 0 < other_peer.stats.samples


@two_devices
def test_overflows_skips_changes_manual_optimization_and_resume_reach_every_rank(machine, accelerator):
    changes = {2: scenarios.add_group, 5: scenarios.other_class}

    def job():
        warnings.filterwarnings("ignore", "`training_step` returned `None`")
        warnings.filterwarnings("ignore", "Checkpoint directory|Be aware that when using `ckpt_path`")
        common = {
            "accelerator": accelerator,
            "devices": 2,
            "swarm": SWARM | {"samples_per_epoch": 1000},
            "max_steps": 12,
        }
        scaled = fp16(accelerator, init_scale=2.0 ** (4 + 20 * own_seed()))
        saving = {"callbacks": [ModelCheckpoint(".", "last", every_n_train_steps=7)], "enable_checkpointing": True}
        return (
            train(**common | scaled),
            train(Skipping(2 + own_seed()), **common),
            train(GAN(), **common),
            train(scenarios.Changing("cosine", changes), **common, **saving),
            train(scenarios.Changing("cosine", changes, seed=1), **common, ckpt_path="last.ckpt"),
        )

    overflowing, skipping, manual, changing, resumed = zip(*machine(job).results(), strict=True)
    for records in overflowing, skipping, manual, changing, resumed:
        assert_one_model(*records)
    assert overflowing[0].stats.dropped_batches["not finite"] > 0
    assert_matches_replay(skipping, Net())
    assert_matches_pytorch(manual)
    samples = {step: changing[0].samples[step] + changing[1].samples[step] for step in range(12)}
    assert_same_run(changing[1], scenarios.reference("cosine", changes, samples=samples))
    assert torch.equal(resumed[1].weights[7], changing[1].weights[7])
    assert resumed[1].rates[11] == changing[1].rates[11]


@pytest.mark.gpu(2)
def test_sync_batchnorm_stays_within_the_peer(peers, machine):
    swarm = SWARM | {"initial_peers": peers.addresses, "min_peers": 2}
    options = {"swarm": swarm, "accelerator": "cuda", "max_steps": 10}
    replica = machine(lambda: train(Net(norm=True), devices=2, sync_batchnorm=True, **options))
    single = peers.run(lambda: train(Net(norm=True), loader(4), **options))
    assert_one_model(*replica.results(), single.result())


@one_device
def test_one_device_ignores_stray_variables(accelerator, monkeypatch):
    plain = train(data=loader(64), max_steps=3)
    for name, value in {"WORLD_SIZE": "4", "NODE_RANK": "1", "LOCAL_RANK": "2"}.items():
        monkeypatch.setenv(name, value)
    record = train(swarm=SWARM, accelerator=accelerator, max_steps=3, extra=lambda trainer, _: trainer.is_global_zero)
    assert record.extra
    assert_same_run(record, plain)


def on_rank(rank, hook, action, **when):
    return on(hook, lambda trainer, _: trainer.global_rank == rank and action(), **when)


def fail():
    raise KeyError("no such column")


@two_devices
@pytest.mark.parametrize("rank", mostly_exhaustive([0, 1], 1))
def test_rank_that_raises_in_setup_ends_its_peer_with_the_cause(machine, accelerator, rank):
    callbacks = [on_rank(rank, "setup", fail)]
    replica = machine(
        lambda: train(swarm=SWARM, callbacks=callbacks, accelerator=accelerator, devices=2, max_steps=1), "slurm"
    )
    assert isinstance(replica.outcome(rank), KeyError)
    assert str(replica.outcome(1 - rank)) == f"Rank {rank} of this peer has ended with KeyError: 'no such column'"


@two_devices
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "lost rank 1.*lack of memory"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "Rank 1 .* can't allocate memory.*would save"),
    ],
    ids=["killed", "out of memory"],
)
def test_swarm_goes_on_when_a_rank_dies(peers, machine, accelerator, fault, cause):
    options = {"swarm": SWARM | {"initial_peers": peers.addresses}, "accelerator": accelerator, "max_steps": 20}
    callbacks = [on_rank(1, "on_train_batch_start", fault, step=5)]
    replica = machine(lambda: train(callbacks=callbacks, devices=2, **options), "slurm", SWARM_STARTING_PEERS="2")
    single = peers.run(lambda: train(Net(pause=0.01), **options), SWARM_STARTING_PEERS="2").result()
    assert isinstance(replica.outcome(0), SwarmError)
    assert re.search(cause, str(replica.outcome(0)))
    assert (single.end, single.said("said goodbye")) == (20, True)


@two_devices
def test_sigterm_ends_every_rank(machine, accelerator):
    callbacks = [on_rank(0, "on_after_backward", lambda: os.kill(os.getpid(), signal.SIGTERM), step=3)]
    replica = machine(lambda: train(swarm=SWARM, callbacks=callbacks, accelerator=accelerator, devices=2, max_steps=9))
    assert [type(replica.outcome(rank)).__name__ for rank in range(2)] == ["SIGTERMException"] * 2


class Silent(IterableDataset):
    def __init__(self, ranks=(0,)):
        self.ranks = ranks

    def __iter__(self):
        yield from loader().dataset if own_seed() not in self.ranks else ()
        time.sleep(1000)


def end_soon(_):
    """Under a fork server, a worker cannot tell that its peer has been killed."""
    signal.alarm(20)


@pytest.mark.parametrize("workers", [0, 1])
def test_loader_that_never_yields_is_named_and_its_stack_saved(peers, workers):
    swarm = SWARM | {"network": {"wait_timeout": 1}}
    data = DataLoader(Silent(), 8, num_workers=workers, worker_init_fn=end_soon)
    with pytest.raises(SwarmTimeoutError, match="waiting for a batch from the training loader") as caught:
        peers.run(lambda: train(data=data, swarm=swarm, max_steps=1)).result()
    stacks = Path(re.search(r"are in (\S+)", str(caught.value))[1])
    assert "dataloader.py" in stacks.read_text()
    stacks.unlink()


def test_stuck_rank_is_named_and_ended(machine, tmp_path):
    callbacks = [on_rank(1, "on_after_backward", lambda: time.sleep(1000), step=2)]
    swarm = SWARM | {"network": {"wait_timeout": 7}}

    def job():
        sys.modules["lightning_swarm.runtime.watchdog"].GRACE_SECONDS = 4
        train(swarm=swarm, callbacks=callbacks, devices=2, max_steps=5)

    replica = machine(job, "slurm", TMPDIR=str(tmp_path))
    assert re.search("waiting for rank 1 of this peer. It is stuck", str(replica.outcome(0)))
    assert "Swarm: waiting for rank 1 of this peer (5 s so far)" in replica.log.read_text()
    assert any("post_backward" in file.read_text() for file in tmp_path.glob("lightning-swarm-stacks-*"))


def test_rank_that_never_starts_is_explained(machine, tmp_path):
    def job():
        sys.modules["lightning_swarm.runtime.watchdog"].GRACE_SECONDS = 1
        train(swarm=SWARM | {"network": {"rank_timeout": 1}}, devices=2, max_steps=1)

    replica = machine(job, LOCAL_RANK="0", TMPDIR=str(tmp_path))
    assert replica.processes[0].wait(60) == 1
    assert re.search(r"form a process group.*This process has LOCAL_RANK=0.*rank_timeout", replica.log.read_text())
