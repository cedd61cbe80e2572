"""`lightning-swarm doctor`, and that `fit` explains a bad address in the same words."""

import re
import time
from types import SimpleNamespace

import pytest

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


def verdicts(output):
    return [(check, verdict) for verdict, check in re.findall(r"^(ok|warn|FAIL) +(\w+)", output, re.MULTILINE)]


def flat(text):
    return " ".join(text.split())


@pytest.fixture
def examine(capsys):
    return lambda *arguments: (main(["doctor", *arguments]), capsys.readouterr().out)


def test_healthy_swarm_passes_and_a_dead_address_beside_it_is_harmless(peers, tmp_path, examine):
    peer = training(peers, tmp_path / "stop")
    wait_until((tmp_path / "stepped").exists)
    status, output = examine(DEAD, *peers.addresses)
    (tmp_path / "stop").touch()
    assert status == 0
    assert {check for check, verdict in verdicts(output) if verdict == "ok"} | {"link"} == {
        *("installation", "devices", "daemon", "address", "reachability", "clock", "link", "run")
    }
    assert f"warn address {DEAD} does not answer" in flat(output)
    assert "Mbit/s" in output
    assert not peer.result().said("2 peers")


@pytest.mark.parametrize("fault", ["dead", "malformed", "another secret"])
def test_bad_address_is_named_in_the_words_of_fit(fault, node, monkeypatch, examine):
    address = {"dead": lambda: DEAD, "malformed": lambda: DEAD[:-3], "another secret": lambda: node().addresses[0]}
    address, timeout = address[fault](), 0.5 if fault == "dead" else 20
    monkeypatch.setenv("SWARM_SECRET", OTHER_SECRET)
    with pytest.raises((SwarmError, ValueError), match=address) as caught:
        train(swarm={"target_batch_size": 8, "initial_peers": address, "network": {"connect_timeout": timeout}})
    status, output = examine(address, f"--connect-timeout={timeout}")
    assert status == 1
    assert f"FAIL address {caught.value}" in flat(output)


def test_wrong_clock_fails(peers, monkeypatch, examine):
    monkeypatch.setattr(reception, "time", SimpleNamespace(time=lambda: time.time() + 3600, monotonic=time.monotonic))
    monkeypatch.setattr("lightning_swarm.cli.network_checks._RUN_PATIENCE", 0.1)
    status, output = examine(*peers.addresses)
    assert (status, output.splitlines()[-1]) == (1, "Failed: clock.")
    assert re.search(r"clock is 3,[56]\d\d\.\d s behind", flat(output))


def test_broken_installation_and_daemon_are_named_with_their_fixes(monkeypatch, examine):
    monkeypatch.setattr(Daemon, "_make_process_args", lambda *_, **__: ["false"])
    status, output = examine()
    assert (status, verdicts(output)[-1]) == (1, ("daemon", "FAIL"))
    assert "--force-reinstall" in output
    monkeypatch.setattr(doctor, "requires", lambda _: ["torch>=2", "torch<1", "not-installed", 'other; extra == "x"'])
    status, output = examine()
    assert (status, verdicts(output)) == (1, [("installation", "FAIL")])
    assert "pip install 'torch<1' 'not-installed'" in flat(output)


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
        invited = Command(peers, "doctor", host=walled, SWARM_INVITE=invite)
        stranger = Command(peers, "doctor", address, host=walled)
        assert (invited.status(), stranger.status()) == (0, 1)
    assert address.startswith(f"/ip4/{public.address}/tcp/4001/")
    assert {("reachability", "warn"), ("link", "warn")} <= {*verdicts(invited.output)}
    assert 0 < float(re.search(r"([\d.]+) Mbit/s", invited.output)[1]) < 25
    assert verdicts(stranger.output)[-2:] == [("secret", "FAIL"), ("address", "FAIL")]
