"""One strategy for `lightning.pytorch` and `pytorch_lightning`."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.flavour import CLASS_PATH, PACKAGE, PACKAGES, LightningCLI, SwarmStrategy
from tests.support.harness import QUIET, Net, assert_matches_replay, assert_one_model, loader, weights_of
from tests.support.models import adam

(OTHER,) = PACKAGES.keys() - {PACKAGE}
SCRIPT = """
import sys, torch, {package} as pl
from {home} import SwarmStrategy

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

trainer = pl.Trainer(strategy=SwarmStrategy(2, verbose=True), accelerator="cpu", max_steps=2)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
print(sorted(sys.modules.keys() & {{"lightning", "pytorch_lightning"}}))
"""


def test_two_peers_end_where_plain_pytorch_does(peers):
    each = [{"data": loader(4, 2048), "model": Net(adam)}, {"data": loader(8, 2048), "model": Net(adam, seed=1)}]
    records = peers.train({"target_batch_size": 48}, *each, max_steps=12, extra=lambda trainer, _: trainer.__module__)
    assert all(record.extra.startswith(PACKAGE) and record.stats.samples for record in records)
    assert_one_model(*records)
    assert_matches_replay(records, Net(adam), tolerance=1e-5)


def test_script_imports_one_package_only_and_sees_the_log():
    script = SCRIPT.format(package=PACKAGE, home=PACKAGES[PACKAGE])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1].endswith(str([PACKAGE.partition(".")[0]]))
    assert done.stderr.count("Swarm: step 2, ") == 1


def test_both_packages_train_alike_in_one_process():
    def fit(package):
        pl, strategy = import_module(package), import_module(PACKAGES[package]).SwarmStrategy(16)
        model = import_module(f"{package}.demos.boring_classes").BoringModel()
        torch.nn.utils.vector_to_parameters(torch.linspace(0, 1, 66), model.parameters())
        pl.Trainer(strategy=strategy, accelerator="cpu", max_epochs=2, **QUIET).fit(model, DataLoader(torch.eye(32), 8))
        assert strategy.stats.step == 4
        return weights_of(model)

    assert torch.equal(*map(fit, PACKAGES))


@pytest.mark.parametrize("by_name", [False, True])
def test_trainer_of_the_other_package_names_the_right_import(by_name, request):
    other = import_module(OTHER)
    other.strategies.StrategyRegistry.register("mixed", SwarmStrategy, target_batch_size=8)
    request.addfinalizer(lambda: other.strategies.StrategyRegistry.remove("mixed"))
    with pytest.raises(ValueError, match=f"`from {PACKAGES[OTHER]} import SwarmStrategy`"):
        other.Trainer(strategy="mixed" if by_name else SwarmStrategy(8), accelerator="cpu")
    assert repr(SwarmStrategy(8)) == "SwarmStrategy(8)"


def test_yaml_gives_the_strategy_and_is_saved_in_a_form_that_loads(monkeypatch):
    class Model(Net):
        def __init__(self):
            super().__init__()

    monkeypatch.setattr(sys, "argv", ["train.py"])
    options = "{target_batch_size: 16, network: {wait_timeout: 77}}, dict_kwargs: {matchmaking_time: 3}"
    strategy = f"{{class_path: {CLASS_PATH}, init_args: {options}}}"
    Path("run.yaml").write_text(
        f"seed_everything: 0\ntrainer: {{max_steps: 1, accelerator: cpu, strategy: {strategy}}}"
    )
    cli = LightningCLI(Model, args=["--config", "run.yaml"], run=False)
    cli.trainer.fit(cli.model, loader())
    again = LightningCLI(Model, args=["--config", f"{cli.trainer.log_dir}/config.yaml"], run=False).trainer.strategy
    assert type(again) is SwarmStrategy
    assert again.settings == SwarmStrategy(16, network={"wait_timeout": 77}, matchmaking_time=3).settings
