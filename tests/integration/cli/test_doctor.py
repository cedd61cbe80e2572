"""`lightning-swarm doctor`, and that `fit` explains a bad address in the same words."""

import logging
import os
import re
import time
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.cli import LightningArgumentParser
from packaging.requirements import Requirement

from benchmarks import network
from lightning_swarm import SwarmError
from lightning_swarm.cli import doctor
from lightning_swarm.cli.main import main
from lightning_swarm.transport import reception
from lightning_swarm.transport.auth.invite import Invite
from lightning_swarm.transport.engine import Daemon
from tests.support.addresses import DEAD, OTHER_SECRET, SECRET
from tests.support.commands import Command, training
from tests.support.harness import train, wait_until
from tests.support.paths import ROOT

PARSER_FIX = "Run pip install 'jsonargparse[signatures]<5,>=4.39'"


def verdicts(output):
    return [(check, verdict) for verdict, check in re.findall(r"^(ok|warn|FAIL) +(\w+)", output, re.MULTILINE)]


def flat(text):
    return " ".join(text.split())


@pytest.fixture
def examine(capsys):
    return lambda *arguments: (main(["doctor", *arguments]), capsys.readouterr().out)


def test_healthy_swarm_passes_and_a_dead_address_beside_it_is_harmless(peers, tmp_path, monkeypatch, examine):
    monkeypatch.setattr("lightning_swarm.cli.network_checks._RUN_PATIENCE", 60)
    peer = training(peers, tmp_path / "stop")
    wait_until((tmp_path / "stepped").exists)
    status, output = examine(DEAD, *peers.addresses, "--connect-timeout=60")
    (tmp_path / "stop").touch()
    assert status == 0
    assert {check for check, verdict in verdicts(output) if verdict == "ok"} | {"link"} == {
        *("installation", "LightningCLI", "devices", "daemon", "address", "reachability", "clock", "link", "run")
    }
    assert f"warn address {DEAD} does not answer" in flat(output)
    assert "Mbit/s" in output
    assert not peer.result().said("2 peers")


@pytest.mark.parametrize("fault", ["dead", "malformed", "another secret"])
def test_bad_address_is_named_in_the_words_of_fit(fault, node, monkeypatch, examine):
    address = {"dead": lambda: DEAD, "malformed": lambda: DEAD[:-3], "another secret": lambda: node().addresses[0]}
    address, timeout = address[fault](), 0.5 if fault == "dead" else 60
    monkeypatch.setenv("SWARM_SECRET", OTHER_SECRET)
    with pytest.raises((SwarmError, ValueError), match=address) as caught:
        train(swarm={"target_batch_size": 8, "initial_peers": address, "network": {"connect_timeout": timeout}})
    status, output = examine(address, f"--connect-timeout={timeout}")
    assert status == 1
    assert f"FAIL address {caught.value}" in flat(output)


def test_wrong_clock_fails(peers, monkeypatch, examine):
    monkeypatch.setattr(reception, "time", SimpleNamespace(time=lambda: time.time() + 3600, monotonic=time.monotonic))
    monkeypatch.setattr("lightning_swarm.cli.network_checks._RUN_PATIENCE", 0.1)
    started = time.time()
    status, output = examine(*peers.addresses, "--connect-timeout=60")
    assert (status, output.splitlines()[-1]) == (1, "Failed: clock.")
    behind = float(re.search(r"clock is ([\d,.]+) s behind", flat(output))[1].replace(",", ""))
    # The answer has aged on its way, but by no more than the command took.
    assert 3600 - (time.time() - started) - 0.1 <= behind <= 3600


def test_broken_installation_and_daemon_are_named_with_their_fixes(monkeypatch, examine):
    monkeypatch.setattr(Daemon, "_make_process_args", lambda *_, **__: ["false"])
    status, output = examine()
    assert (status, verdicts(output)[-1]) == (1, ("daemon", "FAIL"))
    assert "--force-reinstall" in output
    monkeypatch.setattr(doctor, "requires", lambda _: ["torch>=2", "torch<1", "not-installed", 'other; extra == "x"'])
    status, output = examine()
    assert (status, verdicts(output)) == (1, [("installation", "FAIL")])
    assert "pip install 'torch<1' 'not-installed'" in flat(output)


@pytest.fixture
def break_lightning_cli(monkeypatch):
    """Report a version of jsonargparse, or None, and make `add_instantiator`, which version 5 lacks, raise an error."""

    def apply(found, error):
        def version(name, real=doctor.version):
            if name == "jsonargparse" and not found:
                raise PackageNotFoundError(name)
            return found if name == "jsonargparse" else real(name)

        def fail(*_, **__):
            raise error

        monkeypatch.setattr(doctor, "version", version)
        if error:
            monkeypatch.setattr(LightningArgumentParser, "add_instantiator", fail)

    return apply


@pytest.mark.parametrize(
    ("found", "error", "advice"),
    [
        ("5.0.0", AttributeError("add_instantiator"), f"jsonargparse 5.0.0 is not a supported version. {PARSER_FIX}"),
        (None, ModuleNotFoundError("jsonargparse"), f"jsonargparse is not installed. {PARSER_FIX}"),
        ("4.39.0", ModuleNotFoundError("docstring_parser"), f"{PARSER_FIX} to add what it lacks."),
        ("4.39.0", TypeError("something else"), "Run pip check"),
    ],
    ids=["too new", "missing", "without its extra", "another cause"],
)
def test_broken_lightning_cli_is_named_with_its_fix(found, error, advice, break_lightning_cli, examine):
    break_lightning_cli(found, error)
    status, output = examine()
    assert (status, output.splitlines()[-1]) == (1, "Failed: LightningCLI.")
    assert f"cannot start ({type(error).__name__}: {error}). {advice}" in flat(output)
    assert ("daemon", "ok") in verdicts(output)


def test_unsupported_jsonargparse_that_works_is_a_warning(break_lightning_cli, examine):
    break_lightning_cli("4.38.0", None)
    status, output = examine()
    assert (status, verdicts(output)[1]) == (0, ("LightningCLI", "warn"))
    assert f"jsonargparse 4.38.0 is not a supported version. {PARSER_FIX}" in flat(output)


def test_doctor_asks_for_the_jsonargparse_that_the_package_declares():
    declared = re.search(r'"(jsonargparse.*)"', (ROOT / "pyproject.toml").read_text())[1]
    assert Requirement(declared) == doctor._CLI_PARSER


def test_constructing_lightning_cli_leaves_no_trace(capfd, tmp_path):
    random_state = torch.get_rng_state()
    doctor._construct_lightning_cli()
    assert capfd.readouterr() == ("", "")
    assert not [*tmp_path.iterdir()]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert "PL_GLOBAL_SEED" not in os.environ
    assert logging.getLogger().isEnabledFor(logging.WARNING)


def test_invite_is_refused_as_an_argument_and_not_repeated(capsys):
    invite = Invite([DEAD], None, SECRET).encode()
    assert main(["doctor", invite]) == 2
    with pytest.raises(ValueError, match="holds an invite") as caught:
        train(swarm={"target_batch_size": 8, "initial_peers": invite})
    assert invite[10:30] not in "".join(capsys.readouterr()) + str(caught.value)


@pytest.mark.skipif(not network.is_available(), reason="needs root, iproute2 and nftables")
def test_machine_behind_a_firewall_and_a_slow_link_is_told_so(peers, tmp_path):
    with network.hosts(2, mbit=20) as (public, walled):
        walled.refuse_calls()
        seed = Command(peers, "seed", "--port=4001", host=public, XDG_STATE_HOME=str(tmp_path))
        invite, address = seed.wait_for("SWARM_INVITE=").split()[-1], re.search(r"/ip4\S+", seed.output)[0]
        invited = Command(peers, "doctor", "--connect-timeout=60", host=walled, SWARM_INVITE=invite)
        stranger = Command(peers, "doctor", address, host=walled)
        assert (invited.status(), stranger.status()) == (0, 1)
    assert address.startswith(f"/ip4/{public.address}/tcp/4001/")
    assert {("reachability", "warn"), ("link", "warn")} <= {*verdicts(invited.output)}
    mbit, round_trip_ms = map(float, re.search(r"([\d.]+) Mbit/s .* trip ([\d.]+) ms", flat(invited.output)).groups())
    # A transfer of a second or more is timed without one round trip, which is long on a busy machine.
    assert 0 < mbit < 25 / max(0.5, 1 - round_trip_ms / 1000)
    assert verdicts(stranger.output)[-2:] == [("secret", "FAIL"), ("address", "FAIL")]
