"""`lightning-swarm pull`."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_swarm import DiLoCo
from lightning_swarm.cli.main import main
from lightning_swarm.runtime import observer
from tests.support.commands import training
from tests.support.harness import Net, assert_one_model, on, wait_until, weights_of


class Tied(Net):
    def __init__(self, seed=0):
        super().__init__(norm=True, seed=seed)
        self.twin = nn.Linear(8, 2)
        self.twin.weight = self.head.weight
        self.large = nn.Parameter(torch.arange(400_000).bfloat16() + seed, requires_grad=False)
        self.register_buffer("empty", torch.zeros(0))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)
        self.note = seed

    def get_extra_state(self):
        return {"note": self.note, "table": [torch.full((3,), self.note)]}

    def set_extra_state(self, state):
        self.note = int(state["table"][0][2])


def test_pulled_file_loads_strictly_and_holds_the_weights_of_its_step(peers, tmp_path, capsys, monkeypatch):
    started = [training(peers, tmp_path / "stop", model=Tied(seed=5), together=2) for _ in range(2)]
    wait_until((tmp_path / "stepped").exists)
    received, fill = [], observer._fill
    monkeypatch.setattr(observer, "_fill", lambda stream, blobs, _: fill(stream, blobs, received.append))
    Path("weights.pt").write_text("mine")
    assert main(["pull", *peers.addresses]) == 1
    assert "add --force" in capsys.readouterr().err
    assert Path("weights.pt").read_text() == "mine"
    assert main(["pull", *peers.addresses, "--force"]) == 0
    (tmp_path / "stop").touch()
    records = [each.result() for each in started]

    assert_one_model(*records)
    assert not any(record.said("3 peers") for record in records)
    saved = torch.load("weights.pt", weights_only=True)
    model, state = Tied.load_from_checkpoint("weights.pt", strict=True), saved["state_dict"]
    assert (saved["format"], saved["run_id"], model.note) == (1, "lightning_run", 5)
    assert torch.equal(weights_of(model), records[0].weights[saved["global_step"]])
    assert list(state) == list(model.state_dict())
    assert state["twin.weight"].data_ptr() == state["head.weight"].data_ptr()
    once = [value for key, value in state.items() if key not in ("twin.weight", "_extra_state")]
    assert received[-1] == sum(value.nbytes for value in [*once, *state["_extra_state"]["table"]])
    assert not list(tmp_path.glob(".*"))


def test_observers_of_a_diloco_run_get_its_shared_weights_and_its_loss(peers, tmp_path, capsys):
    swarm = {"algorithm": DiLoCo(sync_every=2, warmup_steps=0)}
    started = [training(peers, tmp_path / "stop", swarm, together=2) for _ in range(2)]
    wait_until((tmp_path / "stepped").exists)
    assert main(["monitor", *peers.addresses, "--json", "--once"]) == 0
    seen = json.loads(capsys.readouterr().out)
    assert main(["pull", *peers.addresses]) == 0
    (tmp_path / "stop").touch()
    records = [each.result() for each in started]
    assert seen["loss"] > 0
    assert {step % 2 for step, _ in seen["loss_curve"]} == {0}
    pulled, step = weights_of(Net.load_from_checkpoint("weights.pt")), torch.load("weights.pt")["global_step"]
    assert {torch.equal(pulled, record.shared[step]) for record in records if step in record.shared} == {True}


def test_pull_gives_up_on_a_busy_member_which_trains_on(peers, tmp_path, capsys, monkeypatch):
    def hang(*_):
        (tmp_path / "busy").touch()
        wait_until((tmp_path / "stop").exists)

    peer = training(peers, tmp_path / "stop", callbacks=[on("on_train_batch_start", hang, step=2)])
    wait_until((tmp_path / "busy").exists)
    monkeypatch.setattr(observer, "REPLY_SECONDS", 0.2)
    assert main(["pull", *peers.addresses, "--wait=0.1"]) == 1
    assert "No member handed over the weights within 0.1 s" in capsys.readouterr().err
    assert not Path("weights.pt").exists()
    (tmp_path / "stop").touch()
    assert peer.result().end == 3


@pytest.mark.parametrize(("output", "message"), [("absent/w.pt", "is not a folder"), (".", "is not a file")])
def test_bad_target_is_refused_before_any_download(output, message, capsys):
    assert main(["pull", "--force", "-o", output]) == 1
    assert message in capsys.readouterr().err
