"""Finding a swarm, being refused by one, and taking over its state."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, MultiStepLR, SequentialLR

from lightning_swarm import SwarmMismatchError, SwarmTimeoutError
from lightning_swarm.protocol.state_transfer import Uploads
from tests.support.addresses import DEAD, read_address, tell_address
from tests.support.flavour import PACKAGE, EarlyStopping
from tests.support.harness import (
    Net,
    Validated,
    assert_matches_replay,
    assert_one_model,
    hold_for_peers,
    loader,
    mostly_exhaustive,
    on,
    scheduled,
    train,
    under,
    wait_until,
)

SWARM = {"target_batch_size": 32}


def warm_cosine(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    steps = SequentialLR(optimizer, [LinearLR(optimizer, 0.1, total_iters=5), CosineAnnealingLR(optimizer, 50)], [5])
    configs = scheduled(optimizer, steps)[1] + scheduled(optimizer, MultiStepLR(optimizer, [1, 3]), interval="epoch")[1]
    return [optimizer], configs


def test_newcomer_takes_over_everything(peers, tmp_path):
    common = {"val": loader(32, 64), "max_epochs": 5, "extra": lambda t, _: t.early_stopping_callback.state_dict()}
    stopping = EarlyStopping("val_loss", mode="max", patience=100)
    first = peers.start(
        SWARM,
        model=Validated(warm_cosine, seed=1, norm=True, pause=0.005),
        callbacks=[hold_for_peers(2, 19, tmp_path / "go", until_merged=True), stopping],
        **common,
    )
    late = peers.start(
        SWARM,
        model=Validated(warm_cosine, seed=2, norm=True, pause=0.005),
        data=loader(8, 96),
        after=tmp_path / "go",
        callbacks=[stopping],
        **common,
    )
    first, late = first.result(), late.result()
    assert late.start >= 19
    assert late.stats.samples > 0
    assert_one_model(first, late)
    assert late.rates[late.start] == first.rates[late.start]
    assert (late.end, late.final_epoch, late.extra) == (40, 5, first.extra)
    assert late.buffers[late.start + 1]["backbone.1.num_batches_tracked"] >= 19 * 4
    torch.testing.assert_close(late.buffers[40], first.buffers[40], atol=0, rtol=0)


@pytest.mark.parametrize("attempt", mostly_exhaustive(range(10), 0, 1))
def test_four_peers_started_together_form_one_swarm(peers, tmp_path, attempt):
    swarm = SWARM | {"initial_peers": peers.addresses}
    folder = tmp_path / "ready"
    folder.mkdir()

    def job(index):
        (folder / str(index)).touch()
        wait_until(lambda: len(list(folder.iterdir())) == 4)
        return train(Net(seed=index, pause=0.01), swarm=swarm, max_steps=60)

    records = [process.result() for process in [peers.run(lambda index=index: job(index)) for index in range(4)]]
    assert all(torch.equal(record.weights[60], records[0].weights[60]) for record in records)
    assert all(record.stats.samples for record in records)


@pytest.mark.parametrize(
    ("own", "difference"),
    [
        ({"model": Net(width=9)}, r"backbone.0.weight is float32\[9, 6\] here, but float32\[8, 6\] in the swarm"),
        ({"model": Net(norm=True)}, r"backbone.1.weight is float32\[8\] here, but missing in the swarm"),
        ({"swarm": {"target_batch_size": 64}}, "target_batch_size is 64 here, but 32 in the swarm"),
    ],
    ids=["shape", "layer", "target"],
)
def test_different_peer_is_refused_and_the_swarm_goes_on(peers, tmp_path, own, difference):
    hold = on("on_train_batch_start", lambda *_: wait_until((tmp_path / "refused").exists), step=3)
    first = peers.start(SWARM, callbacks=[hold], max_steps=6)
    own = dict(own)
    with pytest.raises(SwarmMismatchError, match=difference):
        peers.start(SWARM | own.pop("swarm", {}), max_steps=6, **own).result()
    (tmp_path / "refused").touch()
    assert_matches_replay([first.result()], Net())


def test_peers_meet_through_any_live_member(peers, tmp_path):
    """The third knows only the second, and arrives after the first has left."""
    start = {"model": Net(pause=0.005), "max_steps": 40}
    first = peers.start(
        SWARM | {"initial_peers": None}, together=2, callbacks=[tell_address(tmp_path / "1")], max_steps=5
    )
    second = peers.start(
        SWARM | {"initial_peers": read_address(tmp_path / "1")},
        callbacks=[tell_address(tmp_path / "2"), hold_for_peers(2, 15, tmp_path / "go")],
        **start,
    )
    first = first.result()
    third = peers.start(SWARM | {"initial_peers": read_address(tmp_path / "2")}, after=tmp_path / "go", **start)
    second, third = second.result(), third.result()
    assert_one_model(second, first, third)
    assert_matches_replay([first, second, third], Net())
    assert second.said("said goodbye")


def test_peers_meet_through_a_stock_dht_node(peers, tmp_path):
    # The stock command has no flag for port mapping, which a test must not leave on.
    code = (
        "import functools; from hivemind.hivemind_cli import run_dht;"
        "run_dht.DHT = functools.partial(run_dht.DHT, nat_port_map=False); run_dht.main()"
    )
    with open(log := tmp_path / "dht.log", "w") as output:
        command = [sys.executable, "-c", code, "--host_maddrs", "/ip4/127.0.0.1/tcp/0"]
        node = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_until(lambda: re.search(r"/p2p/\w+\s", Path(log).read_text()))
        address = re.search(r"/ip4/\S+/p2p/\w+", Path(log).read_text())[0]
        records = peers.train(SWARM | {"initial_peers": [address]}, {}, {"model": Net(seed=5)}, max_steps=5)
    finally:
        node.terminate()
        node.wait()
    assert_one_model(*records)


def test_run_id_keeps_swarms_apart_and_says_so(peers, tmp_path):
    hold = on("on_train_batch_start", lambda *_: wait_until((tmp_path / "done").exists), step=3)
    peers.start(SWARM | {"run_id": "my run v1.2 ü/\n"}, callbacks=[tell_address(tmp_path / "1"), hold], max_steps=6)
    other = train(swarm=SWARM | {"initial_peers": read_address(tmp_path / "1"), "run_id": "other"}, max_steps=2)
    (tmp_path / "done").touch()
    assert (other.start, other.stats.peers) == (0, 1)
    assert other.said("an initial peer has run_id='my run v1.2 \\xfc/\\n'")


def test_dead_address_is_named_and_harmless_beside_a_live_one(peers):
    with pytest.raises(SwarmTimeoutError, match=f"within 0.5 s: {DEAD}"):
        train(swarm=SWARM | {"initial_peers": DEAD, "network": {"connect_timeout": 0.5}}, max_steps=1)
    assert train(swarm=SWARM | {"initial_peers": [DEAD, *peers.addresses]}, max_steps=1).end == 1


@pytest.mark.parametrize("variable", ["PL_INITIAL_PEERS", "INITIAL_PEERS"])
def test_variables_name_the_initial_peers(monkeypatch, variable):
    monkeypatch.setenv(variable, f" {DEAD},\r\n")
    with pytest.raises(SwarmTimeoutError, match=DEAD):
        train(swarm=SWARM | {"network": {"connect_timeout": 0.1}}, max_steps=1)


def test_min_peers_holds_every_step_back_and_explains_the_wait(monkeypatch):
    monkeypatch.setattr("lightning_swarm.runtime.waiting.EXPLAIN_AFTER_SECONDS", 0.5)
    messages, model = [], Net()
    monkeypatch.setattr("lightning_swarm.errors.log.info", messages.append)
    with pytest.raises(SwarmTimeoutError, match=r"min_peers: 1 of 2 peers are here. Start more peers"):
        train(model, swarm=SWARM | {"min_peers": 2, "network": {"wait_timeout": 2}}, max_steps=1)
    assert not model.samples
    assert any("waiting for min_peers" in message for message in messages)


def test_joiner_of_a_finished_run_gets_its_weights(peers, tmp_path):
    def linger(trainer, module):
        request, asked = Uploads.request, threading.Event()
        Uploads.request = lambda *arguments: (request(*arguments), asked.set())
        (tmp_path / "go").touch()
        wait_until(asked.is_set)

    first = peers.start(SWARM, callbacks=[on("on_train_end", linger)], max_steps=4)
    late = peers.start(
        SWARM, model=Net(seed=9), after=tmp_path / "go", max_steps=4, extra=lambda t, m: (t.global_step, m.head.bias)
    )
    step, bias = late.result().extra
    assert step == 4
    assert torch.equal(bias.double(), first.result().weights[4][-2:])


def test_next_model_of_a_script_does_not_join_the_last_one(peers, tmp_path):
    swarm = SWARM | {"initial_peers": peers.addresses, "min_peers": 2}

    def folds(slow):
        # The slow peer is still in the first fit when the other has connected for the second.
        linger = on("on_train_end", lambda *_: slow and wait_until((tmp_path / "next").exists))
        begun = on("on_train_start", lambda *_: (tmp_path / "next").touch())
        return [
            train(Net(seed=seed), swarm=swarm, callbacks=[hook], max_steps=4)
            for seed, hook in enumerate([linger, begun])
        ]

    quick, slow = (process.result() for process in [peers.run(lambda: folds(False)), peers.run(lambda: folds(True))])
    assert_one_model(quick[1], slow[1])
    assert_matches_replay([quick[1], slow[1]], Net(seed=1))


@under("exact", "diloco")
def test_moving_average_is_one_model_too(peers, tmp_path, algorithm):
    callbacks = pytest.importorskip(f"{PACKAGE}.callbacks.weight_averaging", reason="new in Lightning 2.6")
    average = callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.95))
    common = {"max_steps": 25, "extra": lambda _, model: model.state_dict()}
    hold = hold_for_peers(2, 8, tmp_path / "go")
    first = peers.start(SWARM | algorithm, model=Net(norm=True), callbacks=[average, hold], **common)
    late = peers.start(
        SWARM | algorithm, model=Net(norm=True, seed=1), callbacks=[average], after=tmp_path / "go", **common
    )
    torch.testing.assert_close(late.result().extra, first.result().extra, atol=0, rtol=0)


def test_model_that_was_pruned_cannot_be_joined(peers, tmp_path):
    cut = on("on_train_epoch_start", lambda _, model: prune.l1_unstructured(model.head, "weight", 2), epoch=0)
    peers.start(SWARM, callbacks=[cut, hold_for_peers(2, 3, tmp_path / "go")], max_steps=20)
    with pytest.raises(SwarmMismatchError, match=r"changed its tensors during the run.*head.weight is"):
        peers.start(SWARM, after=tmp_path / "go", max_steps=20).result()
