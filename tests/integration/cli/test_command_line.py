"""`lightning-swarm` and LightningCLI, run as users run them."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_swarm import SwarmStrategy
from lightning_swarm.cli.main import main
from tests.support.harness import wait_until
from tests.support.paths import ROOT

COMMAND = [str(Path(sys.executable).with_name("lightning-swarm"))]
CONFIG = "trainer:\n  strategy:\n    class_path: SwarmStrategy\n    init_args:\n      target_batch_size: 64\n"
MISTAKES = [
    ["launch", "missing.py"],
    ["launch", "-n", "0", "x.py"],
    ["lunch"],
    ["seed", "--port", "70000"],
    ["monitor", "--interval", "nan"],
    ["pull", "--open", "--secret-file", "secret"],
]


def run(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def parse(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    Path("config.yaml").write_text(CONFIG)
    return lambda *arguments: LightningCLI(BoringModel, args=list(arguments), run=False).trainer.strategy


def test_print_config_shows_every_option_and_loads_back(parse, capsys, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("parsing started a process"))
    overrides = ["--trainer.strategy.optimizer_kwargs.matchmaking_time=5e-1", "--trainer.strategy.min_peers=3"]
    with pytest.raises(SystemExit):
        parse("--config=config.yaml", *overrides, "--print_config")
    Path("printed.yaml").write_text(printed := capsys.readouterr().out)
    shown = yaml.safe_load(printed)["trainer"]["strategy"]["init_args"]
    expected = SwarmStrategy(64, min_peers=3, matchmaking_time=0.5).settings
    assert shown["optimizer_kwargs"] == vars(expected.optimizer)
    assert shown["network"] == vars(expected.network)
    assert {"run_id", "initial_peers", "host_maddrs", "grad_compression", "changes", "verbose"} <= shown.keys()
    assert parse("--config=printed.yaml").settings == expected


def test_dotted_override_keeps_its_siblings(parse):
    Path("config.yaml").write_text(CONFIG + "      optimizer_kwargs: {average_state_every: 5}\n")
    options = parse(
        "--config=config.yaml", "--trainer.strategy.optimizer_kwargs.averaging_timeout=60"
    ).settings.optimizer
    assert (options.average_state_every, options.averaging_timeout) == (5, 60)


def test_yaml_takes_hivemind_objects_and_explains_typos(parse):
    Path("config.yaml").write_text(
        CONFIG + "      grad_compression: {class_path: hivemind.compression.Float16Compression}\n"
    )
    assert parse("--config=config.yaml").settings.grad_codec == "fp16"
    Path("config.yaml").write_text(CONFIG + "      optimizer_kwargs: {avrage_state_every: 5}\n")
    with pytest.raises(ValueError, match="Did you mean 'average_state_every'"):
        parse("--config=config.yaml")


@pytest.mark.exhaustive
def test_demo():
    output = run("demo")
    rows = [line.split() for line in output.splitlines()[-5:-2]]
    assert "All 3 peers hold the same weights" in output
    assert [int(row[2]) > 0 for row in rows] == [False, False, True]
    assert all(float(row[3].rstrip("%")) > 5 and float(row[4].rstrip("%")) > 95 for row in rows)


def test_launch_reports_a_failed_peer(capfd):
    Path("script.py").write_text(
        "import os, sys; print(sys.argv[1:]); sys.exit(3 * int(os.environ['SWARM_PEER_INDEX']))"
    )
    assert main(["launch", "script.py", "-n", "a b; c"]) == 3
    output = capfd.readouterr()
    assert "[peer 1] ['-n', 'a b; c']" in output.out
    assert "peer 1 ended with status 3" in output.err


@pytest.mark.parametrize("arguments", MISTAKES)
def test_mistake_gets_a_message_and_status_2(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "error: " in capsys.readouterr().err


@pytest.mark.parametrize("command", ["demo", "launch", "seed", "monitor", "pull", "doctor"])
def test_manual_has_every_option_that_help_shows(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out.partition("\n\n")[2]))
    assert "--help" in options
    assert options <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/command-line.md").read_text()))


def test_terminated_launch_leaves_no_process():
    Path("script.py").write_text("import time; time.sleep(100)")
    with subprocess.Popen([*COMMAND, "launch", "script.py"]) as launcher:
        wait_until(lambda: len(psutil.Process(launcher.pid).children()) == 3)
        children = psutil.Process(launcher.pid).children()
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(20) == 143
    assert not any(child.is_running() for child in children)
