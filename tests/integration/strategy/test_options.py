"""Every option is checked at construction. The effects of the timeouts are in test_faults.py."""

import inspect
import socket
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

from lightning_swarm import NetworkOptions, OptimizerOptions, SwarmError
from lightning_swarm.config.hivemind_arguments import REFUSED
from lightning_swarm.config.settings import check_settings
from lightning_swarm.transport.engine import Multiaddr, compression
from tests.support.addresses import DEAD, read_address, tell_address
from tests.support.flavour import SwarmStrategy
from tests.support.harness import (
    Net,
    assert_matches_replay,
    assert_one_model,
    loader,
    on,
    replay,
    scheduled,
    sgd,
    train,
)

SWARM = {"target_batch_size": 32}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target_batch_size": 0}, "target_batch_size must be a whole number of at least 1, but got 0"),
        ({"target_batch_size": "32"}, "whole number"),
        ({"target_batch_size": True}, "whole number"),
        ({"min_peers": 1.5}, "min_peers must be a whole number"),
        ({"batch_size": -1}, "batch_size must be"),
        ({"samples_per_epoch": 0}, "samples_per_epoch must be"),
        ({"run_id": 7}, "run_id must be text"),
        ({"scheduler_fn": 3}, "scheduler_fn must be a function"),
        ({"verbose": "no"}, "True or False"),
        ({"algorithm": "diloco"}, "algorithm must be None"),
        ({"algorithm": {"sync_evry": 5}}, "Did you mean 'sync_every'"),
        ({"algorithm": {"sync_every": 0}}, "sync_every must be a whole number of at least 1"),
        ({"algorithm": {"compression": "2bit"}}, "'sparse'"),
        ({"algorithm": {"outer_momentum": 1}}, "from 0 to below 1"),
        ({"algorithm": {"outer_lr": "0.7"}}, "a number above 0"),
        ({"algorithm": {}, "grad_compression": "8bit"}, "serves only the warm-up"),
        ({"algorithm": {}, "delay_grad_averaging": True}, "overlaps its exchange already"),
        ({"algorithm": {}, "use_local_updates": True}, "either that or algorithm"),
        ({"grad_compression": "3bit"}, "'fp16', '8bit', '4bit'"),
        ({"state_averaging_compression": compression.Float16Compression}, "state_averaging_compression must be"),
        ({"initial_peers": ["127.0.0.1:31337"]}, "'127.0.0.1:31337', which is not an address like /ip4/"),
        ({"initial_peers": ["/ip4/127.0.0.1/tcp/31337"]}, "/p2p/"),
        ({"initial_peers": ["\x1b[2J"]}, r"\\x1b"),
        ({"host_maddrs": [DEAD]}, "host_maddrs holds"),
        ({"inital_peers": []}, "no option 'inital_peers'. Did you mean 'initial_peers'"),
        ({"optimizer_kwargs": {"average_state_evry": 5}}, "Did you mean 'average_state_every'"),
        ({"optimizer_kwargs": {"average_state_every": 0}}, "at least 1"),
        ({"optimizer_kwargs": [5]}, "a dictionary"),
        ({"network": {"conect_timeout": 1}}, "Did you mean 'connect_timeout'"),
        ({"network": {"wait_timeout": None}}, "wait_timeout must be a number of seconds"),
        ({"network": {"heartbeat_timeout": 0.01}}, "at least 0.5"),
        ({"matchmaking_time": float("nan")}, "seconds above 0"),
        ({"matchmaking_time": 20, "averaging_timeout": 10}, "matchmaking_time must not be above averaging_timeout"),
        ({"allreduce_timeout": 5, "next_chunk_timeout": 6}, "next_chunk_timeout must not be above allreduce_timeout"),
        ({"matchmaking_time": 1, "optimizer_kwargs": {"matchmaking_time": 2}}, "given twice"),
        ({"optimizer_kwargs": {"target_batch_size": 64}}, "given twice"),
        ({"offload_optimizer": "yes"}, "True or False"),
        ({"memory": {"optimizer_state": "4bit"}}, "one of 8bit, paged, paged_8bit"),
        ({"memory": {"activation_checkpointing": [3]}}, "module classes or names"),
        ({"changes": {"step": 1}}, "a list of Change"),
    ],
    ids=str,
)
def test_bad_option_is_refused_with_the_rule(arguments, message):
    with pytest.raises(ValueError, match=message):
        SwarmStrategy(**SWARM | arguments)


def test_strategy_and_plain_loop_have_the_same_defaults():
    assert SwarmStrategy(32).settings == check_settings("", target_batch_size=32)


@pytest.mark.parametrize("own_scheduler", [False, True])
def test_usual_call_of_hivemind_strategy_delays_steps_and_follows_scheduler_fn(peers, own_scheduler):
    def warming_up(model):
        return scheduled(optimizer := sgd(model), LambdaLR(optimizer, lambda step: step / 100))

    def last_rate(trainer, _):
        return trainer.optimizers[0].param_groups[0]["lr"]

    delays = dict.fromkeys(["delay_optimizer_step", "delay_grad_averaging", "delay_state_averaging"], True)
    swarm = SWARM | delays | {"offload_optimizer": True, "scheduler_fn": partial(ExponentialLR, gamma=0.5)}
    assert str(SwarmStrategy(**swarm).settings.algorithm) == "delayed"
    records = peers.train(swarm, {}, {}, model=Net(warming_up if own_scheduler else sgd), max_steps=6, extra=last_rate)
    assert_one_model(*records)
    assert [record.extra for record in records] == [0.1 * 0.5**6] * 2


@pytest.mark.parametrize("name", REFUSED)
def test_hivemind_argument_without_an_effect_is_refused_flat_and_nested(name):
    for arguments in {name: True}, {"optimizer_kwargs": {name: True}}:
        with pytest.raises(ValueError, match=f"does not take {name}: "):
            SwarmStrategy(32, **arguments)
    assert SwarmStrategy(32, **{name: None}).settings == SwarmStrategy(32).settings


def test_every_argument_of_hivemind_optimizer_is_known():
    import hivemind

    for name in inspect.signature(hivemind.Optimizer).parameters:
        with pytest.raises(ValueError, match=r"does not take|must be|given twice"):
            SwarmStrategy(32, optimizer_kwargs={name: object()})


def test_all_spellings_give_the_same_settings():
    nested = {"batch_size_per_step": 4, "matchmaking_time": 2, "grad_compression": compression.Float16Compression()}
    spellings = [
        SwarmStrategy(32, batch_size=4, matchmaking_time=2, grad_compression="fp16", initial_peers=[DEAD]),
        SwarmStrategy(np.int64(32), optimizer_kwargs=nested, initial_peers=f"{DEAD} \n", network=NetworkOptions()),
        SwarmStrategy(
            32.0,
            batch_size_per_step=4,
            optimizer_kwargs=OptimizerOptions(matchmaking_time=2),
            grad_compression="fp16",
            state_averaging_compression=compression.NoCompression(),
            initial_peers=[Multiaddr(DEAD)],
        ),
    ]
    assert spellings[0].settings == spellings[1].settings == spellings[2].settings


def test_the_call_from_the_bug_reports_trains_on_two_peers(peers):
    swarm = SWARM | {
        "grad_compression": compression.Float16Compression(),
        "state_averaging_compression": compression.Float16Compression(),
        "verbose": True,
        "optimizer_kwargs": {"average_state_every": 5},
    }
    records = peers.train(swarm, {}, {}, model=Net(norm=True), data=loader(8, 2048, shuffle=True), max_steps=40)
    assert_one_model(*records)
    assert records[0].metrics[40]["loss"] < records[0].metrics[1]["loss"] / 2
    assert records[0].said("Swarm: step 40, ")
    means = [{step: each["backbone.1.running_mean"] for step, each in record.buffers.items()} for record in records]
    assert [step for step in range(1, 41) if torch.equal(means[0][step], means[1][step])] == list(range(5, 41, 5))


@pytest.mark.parametrize("option", ["grad_compression", "state_averaging_compression"])
def test_fp16_halves_the_traffic(peers, option):
    class Heavy(Net):
        def __init__(self):
            super().__init__(width=20000 if option == "grad_compression" else 8)
            self.register_buffer("counts", torch.ones(0 if option == "grad_compression" else 200000))

        def on_after_backward(self):
            self.counts += torch.rand_like(self.counts)

    sent = []
    for codec in None, "fp16":
        swarm = SWARM | {option: codec, "run_id": str(codec), "average_state_every": 1}
        peers.new_run()
        records = peers.train(swarm, {}, {}, model=Heavy(), max_steps=10, gradient_clip_val=0.01)
        assert_one_model(*records)
        assert torch.equal(records[0].buffers[10]["counts"], records[1].buffers[10]["counts"])
        torch.testing.assert_close(records[0].weights[10], replay(Heavy(), records, 0.01)[10], atol=1e-4, rtol=0)
        sent.append(records[1].stats.bytes_sent)
    assert sent[1] / sent[0] == pytest.approx(0.5, abs=0.03)


def test_drift_is_removed_in_favour_of_the_majority(peers):
    def drift(trainer, model):
        model.head.bias.data += 1e-6

    drifting = {"callbacks": [on("on_before_optimizer_step", drift, step=2)]}
    swarm = {"target_batch_size": 96, "average_state_every": 4}
    records = peers.train(swarm, drifting, {}, {}, data=loader(8, 2048), max_steps=10)
    apart = [step for step in range(11) if not torch.equal(records[0].weights[step], records[1].weights[step])]
    assert apart == [3]
    assert [record.stats.repairs for record in records] == [1, 1, 1]
    assert_matches_replay(records, Net())


def test_host_maddrs_or_its_variable_says_where_to_listen(tmp_path):
    train(swarm=SWARM, callbacks=[tell_address(tmp_path / "1")], max_steps=1)
    assert read_address(tmp_path / "1").startswith("/ip4/127.0.0.1/tcp/")
    assert "," not in read_address(tmp_path / "1")
    train(swarm=SWARM | {"host_maddrs": "/ip4/127.0.0.7/tcp/0"}, callbacks=[tell_address(tmp_path / "2")], max_steps=1)
    assert read_address(tmp_path / "2").startswith("/ip4/127.0.0.7/tcp/")


def test_port_in_use_is_explained():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SwarmError, match=r"Cannot listen on .* free port"),
    ):
        train(swarm=SWARM | {"host_maddrs": f"/ip4/127.0.0.1/tcp/{taken.getsockname()[1]}"}, max_steps=1)


def test_other_package_is_told_which_import_to_use():
    code = "import pytorch_lightning as pl, lightning_swarm; pl.Trainer(strategy=lightning_swarm.SwarmStrategy(8))"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "import Trainer and LightningModule from there, not from pytorch_lightning" in error
