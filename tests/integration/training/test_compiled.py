"""`torch.compile(submodule)` adds `_orig_mod.` to names, which must not matter to peers, checkpoints or `pull`."""

import pytest
import torch

from lightning_swarm import Change, DiLoCo
from lightning_swarm.cli.main import main
from lightning_swarm.training.algorithms.shared_weights import SharedWeights
from lightning_swarm.training.names import renamed_for
from tests.support.commands import training
from tests.support.harness import (
    Net,
    assert_one_model,
    assert_same_run,
    hold_for_peers,
    loader,
    mostly_exhaustive,
    train,
    wait_until,
    weights_of,
)
from tests.support.models import decaying, saving

CHANGES = [Change(step=2, freeze=["backbone.0.bias"]), Change(step=12, unfreeze=["backbone.0.*"])]
SWARM = {"target_batch_size": 32, "changes": CHANGES, "memory": {"activation_checkpointing": ["backbone.2"]}}
pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when using `ckpt_path`")


class Compiled(Net):
    """Compiles in the process that trains it. Dynamo is off, as only the names are at stake."""

    def configure_model(self):
        self.backbone = torch.compile(self.backbone, backend="eager")
        self.backbone.forward = self.backbone._orig_mod.__call__


def model(compiled, seed=0):
    return (Compiled if compiled else Net)(decaying, seed=seed, norm=True)


def test_state_dict_is_renamed_either_way_at_any_depth():
    plain, compiled = Net(norm=True), Net(norm=True, seed=1)
    compiled.backbone[1] = torch.compile(compiled.backbone[1], backend="eager")
    compiled.backbone = torch.compile(compiled.backbone, backend="eager")
    for source, target in (plain, compiled), (compiled, plain):
        renamed = renamed_for(target, source.state_dict())
        assert list(renamed) == list(target.state_dict())
        assert renamed._metadata.items() <= target.state_dict()._metadata.items()
        target.load_state_dict(renamed)
    assert list(renamed_for(plain, {"unknown.key": 1})) == ["unknown.key"]


def test_really_compiled_peer_trains_like_a_plain_one():
    compiled, swarm = Net(), {"target_batch_size": 32, "changes": CHANGES}
    compiled.backbone = torch.compile(compiled.backbone, backend="eager")
    assert_same_run(train(compiled, swarm=swarm, max_steps=4), train(swarm=swarm, max_steps=4))


@pytest.mark.parametrize("first_compiled", [True, False])
@pytest.mark.parametrize("algorithm", mostly_exhaustive([None, DiLoCo(3)], DiLoCo(3)), ids=["exact", "diloco"])
def test_late_join_across_changes(peers, tmp_path, algorithm, first_compiled):
    common = {"max_steps": 24, "extra": lambda _, module: list(module.buffers())}
    swarm, hold = SWARM | {"algorithm": algorithm}, hold_for_peers(2, 7, tmp_path / "go", until_merged=True)
    first = peers.start(swarm, model=model(first_compiled), callbacks=[hold], **common)
    late = peers.start(swarm, model=model(not first_compiled, seed=1), after=tmp_path / "go", **common)
    first, late = first.result(), late.result()
    assert late.start > 2
    assert_one_model(first, late)
    torch.testing.assert_close(first.extra, late.extra, atol=0, rtol=0)


def with_own_names(value):
    """Write names as checkpoints of format 1 first had them."""
    if isinstance(value, dict):
        return {with_own_names(key): with_own_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_own_names, value))
    return value.replace("backbone.", "backbone._orig_mod.") if isinstance(value, str) else value


@pytest.mark.parametrize("algorithm", [None, DiLoCo(3)], ids=["exact", "diloco"])
def test_checkpoints_resume_with_and_without_compiling(algorithm):
    options = {"swarm": SWARM | {"algorithm": algorithm}, "data": loader(8, 2048), "max_steps": 15}
    for name in "plain", "compiled":
        train(model(name == "compiled"), callbacks=[saving(name)], enable_checkpointing=True, **options)
    checkpoint = torch.load("compiled/9.ckpt")
    assert "backbone._orig_mod.0.weight" in checkpoint["state_dict"]
    torch.save(checkpoint | {"lightning_swarm": with_own_names(checkpoint["lightning_swarm"])}, "own names.ckpt")
    expected = train(model(False, seed=1), ckpt_path="plain/9.ckpt", **options)
    for path, compiled in ("plain/9", True), ("compiled/9", False), ("own names", True), ("own names", False):
        assert_same_run(train(model(compiled, seed=1), ckpt_path=f"{path}.ckpt", **options), expected)


def test_outer_momentum_loads_under_either_name():
    state = {"velocity": {"backbone.0.bias": torch.ones(8)}, "moving": ["backbone.0.bias"]}
    compiled = model(True)
    compiled.configure_model()
    for module in compiled, model(False):
        for stored in state, with_own_names(state):
            shared = SharedWeights(module, vectors_on_host=False)
            shared.load_state_dict(stored)
            assert shared.state_dict()["moving"] == list(shared.state_dict()["velocity"]) == state["moving"]


def test_pulled_weights_load_into_the_plain_model(peers, tmp_path):
    peer = training(peers, tmp_path / "stop", model=model(True))
    wait_until((tmp_path / "stepped").exists)
    assert main(["pull", *peers.addresses]) == 0
    (tmp_path / "stop").touch()
    saved, plain = torch.load("weights.pt", weights_only=True), model(False)
    plain.load_state_dict(saved["state_dict"])
    assert torch.equal(weights_of(plain), peer.result().weights[saved["global_step"]])
