"""The code in the docs runs, and their links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import lightning_swarm
from lightning_swarm.cli.arguments import parse
from tests.support.harness import Net, loader
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, code) for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]
    assert found
    return pytest.mark.parametrize("code", [code for _, code in found], ids=[page.name for page, _ in found])


@blocks("python")
def test_python_runs(code):
    readers_names = {"model": Net(), "train_loader": loader(256), "torch": torch}
    readers_names["optimizer"] = torch.optim.SGD(readers_names["model"].parameters(), lr=0.1)
    readers_names["compute_loss"] = lambda model, batch: model.loss(*batch[1:])
    torch.save({"state_dict": Net().state_dict()}, "weights.pt")
    exec(code, readers_names | {"SwarmStrategy": lightning_swarm.SwarmStrategy} | vars(torch.optim.lr_scheduler))


@blocks("yaml")
def test_yaml_gives_a_strategy(code, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(code)

    class Model(Net):
        def __init__(self):
            super().__init__()

    cli = LightningCLI(Model, args=["--config", "config.yaml"], run=False, seed_everything_default=False)
    assert isinstance(cli.trainer.strategy, lightning_swarm.SwarmStrategy)


def test_commands_are_accepted():
    text = "\n".join(code for page in PAGES for code in re.findall(r"```bash\n(.*?)```", page.read_text(), re.S))
    commands = re.findall(r"^(?:\w+=\S+ )*lightning-swarm ([^|>\n]*)", text.replace("\\\n", " "), re.M)
    assert len(commands) > 5
    for name in re.findall(r"[\w/]+\.py", " ".join(commands)):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    for command in commands:
        words = shlex.split(command, comments=True)
        assert parse(words)["command"] == words[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path
