"""`lightning-swarm seed`."""

from pathlib import Path

import psutil
import pytest

from lightning_swarm.cli.main import main
from lightning_swarm.transport.auth.invite import decode_invite
from tests.support.addresses import SECRET
from tests.support.commands import Command
from tests.support.harness import assert_one_model, train


def test_peers_meet_at_a_seed_node_that_keeps_its_invite_across_restarts(peers, tmp_path):
    variables = {"XDG_STATE_HOME": str(tmp_path), "SWARM_SECRET": SECRET}
    first = Command(peers, "seed", "--invite-file", tmp_path / "invite", **variables)
    assert "swarm1_" not in first.wait_for("The invite is in")
    invite = Path("invite").read_text()
    assert decode_invite(invite).secret == SECRET
    assert {Path(name).stat().st_mode & 0o777 for name in ("invite", "lightning-swarm/seed.json")} == {0o600}
    psutil.Process(first.process.pid).children()[0].kill()
    assert first.status() == 1
    assert "(p2pd) has exited" in first.output

    second = Command(peers, "seed", "--invite-file", tmp_path / "invite", **variables)
    second.wait_for("The invite is in")
    assert Path("invite").read_text() == invite
    swarm = {"target_batch_size": 32, "min_peers": 2}
    started = [peers.run(lambda: train(swarm=swarm, max_steps=3), SWARM_INVITE=invite) for _ in range(2)]
    assert_one_model(*(each.result() for each in started))
    (daemon,) = psutil.Process(second.process.pid).children()
    second.process.terminate()
    assert second.status() == 0
    assert not daemon.is_running()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--invite-file", "notes"], "notes exists, and holds something else than an invite"),
        (["--identity-file", "notes"], "notes is not an identity file"),
        (["--host-maddrs", "127.0.0.1:80"], "host_maddrs holds '127.0.0.1:80', which is not an address"),
        (["--announce-maddrs", "/ip4/127.0.0.1/tcp/0"], "the port that others call"),
    ],
)
def test_mistake_is_explained_and_costs_no_file(arguments, message, capsys):
    Path("notes").touch(0o600)
    Path("notes").write_text("mine")
    assert main(["seed", "--identity-file", "identity", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert Path("notes").read_text() == "mine"
