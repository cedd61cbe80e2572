"""`lightning-swarm monitor`."""

import json
import math

import pytest
from msgspec.structs import replace
from rich.console import Console

from lightning_swarm.cli.dashboard import Dashboard
from lightning_swarm.cli.main import main
from lightning_swarm.telemetry.status import EventView, Overview, PeerView
from tests.support.commands import Command, training
from tests.support.harness import assert_one_model, wait_until

LEAVE_SECOND_SCREEN = "\x1b[?1049l"


def updates(command):
    return [json.loads(line) for line in command.output.split("\n")[:-1] if line.startswith("{")]


def test_monitor_follows_a_run_past_its_first_peer_and_is_never_a_member(peers, tmp_path, capsys):
    run = {"run_id": "[red]größer\x1b"}
    first, second = (training(peers, tmp_path / name, run, together=2) for name in ("first", "second"))
    wait_until((tmp_path / "stepped").exists)
    monitor = Command(peers, "monitor", *peers.addresses, "--json", "--interval=0.05", "--connect-timeout=4")
    live = Command(peers, "monitor", *peers.addresses, FORCE_COLOR="1", TERM="xterm")
    monitor.wait_for("loss_curve")
    live.wait_for("coordinator")
    live.process.terminate()
    assert live.status() == 0
    assert "coordinator" in live.output.split(LEAVE_SECOND_SCREEN)[1]
    assert main(["monitor", *peers.addresses]) == 0
    picture, seen = capsys.readouterr().out, updates(monitor)[0]
    (tmp_path / "first").touch()
    wait_until(lambda: any("said goodbye" in event["text"] for event in updates(monitor)[-1]["events"]))
    (tmp_path / "second").touch()
    records = [first.result(), second.result()]
    assert monitor.status() == 0

    assert_one_model(*records)
    assert not any(record.said("3 peers") for record in records)
    assert (seen["format"], seen["run_id"]) == (1, run["run_id"])
    assert [peer["role"] for peer in seen["peers"]] == ["coordinator", "member"]
    assert all(peer["samples_per_second"] > 0 and peer["name"][-6:] in picture for peer in seen["peers"])
    assert any(seen["loss"] == pytest.approx(each["loss_step"]) for each in records[0].metrics.values())
    assert seen["loss_curve"][-1][0] in (seen["step"], seen["step"] - 1)
    assert "[red]größer\\x1b" in picture
    assert "\x1b" not in picture + monitor.output
    assert updates(monitor)[-1]["seen_by"] == seen["peers"][1]["name"]
    assert "The run has ended" in monitor.output


def test_monitor_says_what_it_lacks(peers, capsys):
    assert main(["monitor"]) == 1
    assert "Set SWARM_INVITE" in capsys.readouterr().err
    assert main(["monitor", *peers.addresses, "--run-id=absent", "--connect-timeout=2"]) == 1
    assert "No peer of the run 'absent' answered within 2 s" in capsys.readouterr().err


@pytest.mark.parametrize("losses", [[], [1.0, 1.0], [math.nan, 3.0, math.inf, -2.0], [1e3, 1.0, 1e-9]])
@pytest.mark.parametrize("size", [(80, 24), (30, 18)])
def test_picture_fits_the_terminal_whatever_the_run(losses, size):
    peer = PeerView("name", "member", ["/ip4/[/bold]\x1b/tcp/1"], 1.0, None, 0)
    peers = [replace(peer, sits_out="slow link", refused_updates=2), *[peer] * 63]
    events = [EventView(5.0, "[/red] " * 50)] * 20
    overview = Overview("name", 3, 96, 0.1, 1.0, 32.0, math.nan, 1, peers, list(enumerate(losses)), events)
    console = Console(width=size[0], height=size[1], color_system=None)
    with console.capture() as capture:
        console.print(Dashboard("run", overview, fit_height=True))
    lines = capture.get().splitlines()
    assert len(lines) <= size[1]
    assert max(map(len, lines)) <= size[0]
    assert "peers: 64" in lines[2]
    assert "[/red]" in lines[-1]
    assert "\x1b" not in capture.get()
