"""Saving and resuming."""

import subprocess
import sys

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_swarm import SwarmError
from tests.support import scenarios
from tests.support.flavour import BackboneFinetuning, ModelCheckpoint
from tests.support.harness import (
    Net,
    Validated,
    assert_one_model,
    assert_same_run,
    frozen,
    hold_for_peers,
    loader,
    mostly_exhaustive,
    on,
    scheduled,
    sgd,
    train,
)
from tests.support.models import GAN, PHASES, assert_resumes, decaying, saving
from tests.support.paths import DATA
from tests.support.scenarios import CHANGES, STEPS, TARGET, Changing

SWARM = {"target_batch_size": TARGET}
pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when using `ckpt_path`")


@pytest.mark.parametrize("scheduler", mostly_exhaustive(["lambda", "one cycle", "sequential", "plateau"], "sequential"))
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_resume_before_at_and_after_a_change(change, scheduler):
    def make_model():
        return Changing(scheduler, {4: change})

    assert_resumes(make_model, [3, 4, 5], swarm=SWARM, data=loader(8, 80), max_steps=STEPS)


@pytest.mark.parametrize("phase", mostly_exhaustive(PHASES, "BackboneFinetuning", "plan"))
def test_resume_around_changes_by_epoch(phase):
    swarm, callbacks = PHASES[phase]
    assert_resumes(
        lambda: frozen(Net(decaying, norm=True)),
        [3, 4, 6, 8, 9, 17],
        (lambda: [BackboneFinetuning(1, train_bn=False)]) if phase == "BackboneFinetuning" else (lambda: callbacks),
        swarm=SWARM | swarm,
        data=loader(8, 64),
        max_epochs=5,
    )


@pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual optimization")
def test_resume_manual_optimization():
    assert_resumes(GAN, [3], swarm=SWARM, max_steps=6)


def test_resume_at_the_end_of_an_epoch_keeps_a_plateau_scheduler_on_course():
    def configure(model):
        scheduler = ReduceLROnPlateau(optimizer := sgd(model), mode="max", patience=0, factor=0.5)
        return scheduled(optimizer, scheduler, interval="epoch", monitor="val_loss")

    options = {"swarm": SWARM, "data": loader(8, 64), "val": loader(8, 64), "max_epochs": 5}
    assert_resumes(lambda: Validated(configure), [4, 8, 12], when={"every_n_epochs": 1}, **options)


def test_weights_load_without_this_package():
    record = train(swarm=SWARM, callbacks=[saving()], enable_checkpointing=True, max_steps=1)
    code = (
        "import sys, torch; sys.modules['lightning_swarm'] = None;"
        "print(torch.load('saved/1.ckpt', weights_only=True)['state_dict']['head.bias'][1].item())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code])) == record.weights[1][-1]


@pytest.mark.parametrize("when", [{"every_n_epochs": 1}, {"every_n_train_steps": 4}], ids=["epoch end", "batch end"])
def test_plain_checkpoint_starts_a_swarm(when):
    plain = train(
        Net(decaying), loader(TARGET, 64), callbacks=[saving(**when)], enable_checkpointing=True, max_epochs=3
    )
    assert_same_run(train(Net(decaying, seed=1), loader(4, 64), SWARM, ckpt_path="saved/4.ckpt", max_epochs=3), plain)


def test_format_1_opens_whole():
    """The file holds step 5 of this run, as the first version to write the format saved it."""
    changes = {2: scenarios.add_group, 3: scenarios.remove_first_group}
    whole = train(Changing("cosine", changes), swarm=SWARM, max_steps=STEPS)
    stored = DATA / "format-1.ckpt"
    assert_same_run(train(Changing("cosine", changes, seed=1), swarm=SWARM, ckpt_path=stored, max_steps=STEPS), whole)


def test_later_format_is_refused():
    train(swarm=SWARM, callbacks=[saving()], enable_checkpointing=True, max_steps=1)
    checkpoint = torch.load("saved/1.ckpt")
    checkpoint["lightning_swarm"]["format"] = 99
    torch.save(checkpoint, "later.ckpt")
    with pytest.raises(SwarmError, match=r"format 99.*Upgrade"):
        train(swarm=SWARM, ckpt_path="later.ckpt", max_steps=2)


@pytest.mark.parametrize("resumed_first", [True, False])
def test_resumed_and_fresh_peer_go_on_from_the_saved_step(peers, tmp_path, resumed_first):
    before = train(Net(decaying), swarm=SWARM, callbacks=[saving()], enable_checkpointing=True, max_steps=20)
    resumed = {"model": Net(decaying, seed=1, pause=0.01), "ckpt_path": tmp_path / "saved/20.ckpt"}
    fresh = {"model": Net(decaying, seed=2, pause=0.01)}
    early, late = (resumed, fresh) if resumed_first else (fresh, resumed)
    hold = [hold_for_peers(2, 20 if resumed_first else 3, tmp_path / "go")]
    started = [
        peers.start(SWARM, callbacks=hold, max_steps=60, **early),
        peers.start(SWARM | {"min_peers": 2}, after=tmp_path / "go", max_steps=60, **late),
    ]
    records = [process.result() for process in started]
    assert torch.equal(records[not resumed_first].weights[20], before.weights[20])
    assert torch.equal(records[0].weights[60], records[1].weights[60])
    assert [record.stats.downloads for record in records] == ([0, 1] if resumed_first else [1, 0])
    assert records[0].rates[59] == records[1].rates[59] == [pytest.approx(0.1 * 0.99**59)]
    assert resumed_first or records[0].said("in place of its own at step 3")


def test_old_checkpoint_does_not_overwrite_a_swarm_that_is_further(peers, tmp_path):
    train(swarm=SWARM, callbacks=[saving()], enable_checkpointing=True, max_steps=3)
    first = peers.start(
        SWARM, model=Net(seed=1, pause=0.01), callbacks=[hold_for_peers(2, 9, tmp_path / "go")], max_steps=30
    )
    every_seventh = {"callbacks": [saving(tmp_path / "late", every_n_train_steps=7)], "enable_checkpointing": True}
    late = peers.start(SWARM, ckpt_path=tmp_path / "saved/3.ckpt", after=tmp_path / "go", max_steps=30, **every_seventh)
    first, late = first.result(), late.result()
    assert_one_model(first, late)
    assert first.stats.downloads == 0
    # Step 7 was jumped over, so the step after the jump is saved in its place.
    assert sorted(int(path.stem) for path in (tmp_path / "late").iterdir()) == [late.start + 1, 14, 21, 28]


def test_peers_that_share_a_folder_leave_whole_files(peers, tmp_path):
    def read_while_writing(trainer, model):
        if (tmp_path / "shared/last.ckpt").exists():
            assert torch.load(tmp_path / "shared/last.ckpt")["global_step"] > 0

    keep_last = ModelCheckpoint(
        tmp_path / "shared", every_n_train_steps=1, save_last=True, enable_version_counter=False
    )
    records = peers.train(
        SWARM,
        {},
        {},
        {},
        model=Net(width=5000),
        callbacks=[keep_last, on("on_train_batch_start", read_while_writing)],
        enable_checkpointing=True,
        logger=True,
        default_root_dir=tmp_path,
        gradient_clip_val=0.001,
        max_steps=25,
        extra=lambda trainer, _: trainer.log_dir,
    )
    assert len({record.extra for record in records}) == 3
    assert sorted(path.name for path in (tmp_path / "shared").iterdir()) == ["epoch=1-step=25.ckpt", "last.ckpt"]
    assert torch.load(tmp_path / "shared/last.ckpt")["global_step"] == 25
