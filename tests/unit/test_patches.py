"""Patches fail loudly, and those of Lightning are all in one folder."""

import ast
import re
from importlib import import_module
from types import SimpleNamespace

import pytest

from lightning_swarm import SwarmError
from lightning_swarm.patches import Patches, overwrite
from lightning_swarm.strategy.base import SwarmStrategyBase
from tests.support.flavour import PACKAGE, DDPStrategy
from tests.support.harness import make_trainer, train
from tests.support.paths import ROOT

ADAPTER = sorted((ROOT / "lightning_swarm/strategy").glob("*.py"))
WAYS = {
    "set": lambda owner, name: Patches().set(owner, name, 1),
    "wrap": lambda owner, name: Patches().wrap(owner, name, print),
    "overwrite": lambda owner, name: overwrite(owner, **{name: 1}),
}


def test_patches_are_undone_in_reverse_order():
    owner = SimpleNamespace(value=1)
    with Patches() as patches:
        patches.set(owner, "value", 2)
        patches.set(owner, "value", 3)
        patches.wrap(owner, "__repr__", lambda original: original()[:9])
        assert (owner.value, owner.__repr__()) == (3, "namespace")
    assert vars(owner) == {"value": 1}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("name", "reason"), [("_gone", "does not exist"), ("done", "is a property")])
def test_patch_that_nothing_would_read_names_the_attribute_and_the_version(way, name, reason):
    loop, version = make_trainer().fit_loop, import_module(PACKAGE).__version__
    with pytest.raises(SwarmError, match=re.escape(f"_FitLoop.{name}, which {reason}. Lightning {version} has")):
        WAYS[way](loop, name)
    assert name not in vars(loop)


def test_fit_fails_if_lightning_has_renamed_a_hook(monkeypatch):
    monkeypatch.delattr(type(make_trainer().fit_loop.epoch_loop.automatic_optimization), "_make_zero_grad_fn")
    with pytest.raises(SwarmError, match="_make_zero_grad_fn, which does not exist"):
        train(swarm={"target_batch_size": 8}, max_steps=1)


def test_every_override_exists_in_lightning():
    overrides = [name for name, member in vars(SwarmStrategyBase).items() if hasattr(member, "__override__")]
    assert "_configure_launcher" in overrides
    assert [name for name in overrides if not hasattr(DDPStrategy, name)] == []


@pytest.mark.parametrize("path", ADAPTER, ids=lambda path: path.name)
def test_patches_and_private_names_stay_in_internals(path):
    source = path.read_text()
    assert not re.findall(r"(?i)patches\.(?:set|wrap)\(|overwrite\(|from lightning\.\S+ import .*\b_", source)
    attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    private = [node for node in attributes if re.match(r"_[a-z]", node.attr)]
    assert [ast.unparse(node) for node in private if ast.unparse(node.value) not in ("self", "super()")] == []
