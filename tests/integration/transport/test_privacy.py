"""Admission, the secret's whereabouts and identity files, with real daemons on loopback."""

import asyncio
import contextlib
import os
import pickle
import shutil
from pathlib import Path

import psutil
import pytest

from lightning_swarm import SwarmError
from lightning_swarm.protocol import messages
from lightning_swarm.transport import links
from lightning_swarm.transport.addresses import LOOPBACK
from lightning_swarm.transport.auth import gate
from lightning_swarm.transport.auth.access import Access
from lightning_swarm.transport.auth.admission import Admission
from lightning_swarm.transport.auth.invite import Invite, decode_invite
from lightning_swarm.transport.engine import DHTNode, PeerID, get_dht_time
from lightning_swarm.transport.names import birth_of, new_name
from lightning_swarm.transport.reception import Contact
from lightning_swarm.transport.seed import running
from lightning_swarm.transport.stream import Stream
from tests.support.addresses import DEAD, OTHER_SECRET, SECRET, private_file
from tests.support.flavour import CLASS_PATH, LightningCLI, SwarmStrategy
from tests.support.harness import Net, assert_one_model, loader, make_trainer, on, train
from tests.support.paths import DATA

SWARM = {"target_batch_size": 16}
FAR = DEAD.replace("127.0.0.1", "192.0.2.1")
"""Only ever checked, and never called."""


def test_holders_of_the_secret_train_together_however_it_reaches_them(peers, node, tmp_path):
    seed = node()
    by_file = {"network": {"secret_file": private_file(tmp_path / "s", f"\ufeff{SECRET} \r\n".encode())}}
    swarm = SWARM | {"initial_peers": seed.addresses, "min_peers": 3, "target_batch_size": 48}

    def job(**own):
        return lambda: train(Net(pause=0.005), swarm=swarm | own, max_steps=4)

    started = [
        peers.run(job(), SWARM_SECRET=f" {SECRET}\n"),
        peers.run(job(**by_file)),
        peers.run(job(initial_peers=None), SWARM_INVITE=seed.invite(None)),
    ]
    assert_one_model(*(each.result() for each in started))


@pytest.mark.parametrize("secret", [OTHER_SECRET, ""])
def test_peer_without_the_secret_is_told_at_once(node, monkeypatch, secret):
    seed = node()
    monkeypatch.setenv("SWARM_SECRET", secret)
    with pytest.raises(SwarmError, match=f"The peer at {seed.addresses[0]} has another secret"):
        train(swarm=SWARM | {"initial_peers": seed.addresses}, max_steps=1)


async def knock(caller, host, service, proof):
    """Open a stream without the gate's help, and return what the host answers to `proof`."""
    caller.gate.note(host.identity, host.addresses)
    await caller.gate.connect(host.identity)
    opening = caller.gate.daemon.call_binary_stream_handler(PeerID.from_base58(host.identity), gate._protocol(service))
    with await Stream.take_over(*(await opening)[1:]) as stream:
        await stream.write(proof, b"")
        with contextlib.suppress(EOFError):  # The host hangs up on a proof that is too long.
            return bytes((await stream.read())[0])
    return b""


def test_proof_is_worthless_to_another_identity_or_for_another_service(node):
    host, member, stranger = node(), node(), node(OTHER_SECRET)
    proof = Admission(SECRET).prove("call", member.identity, host.identity, "guests")
    answer = member.run(knock(member, host, "guests", proof))
    assert answer == Admission(SECRET).prove("answer", member.identity, host.identity, "guests")
    assert stranger.run(knock(stranger, host, "guests", proof)) == b""
    assert stranger.run(knock(stranger, host, "guests", answer)) == b""
    assert member.run(knock(member, host, "speed", proof)) == b""
    assert stranger.run(knock(stranger, host, "guests", bytes(100))) == b""
    assert host.gate.turned_away == 4


def test_stranger_cannot_read_or_disturb_a_training_peer(node, monkeypatch):
    stranger, answers = node(OTHER_SECRET), []

    def try_every_door(trainer, _):
        run = trainer.strategy._run.engine
        for service in run._endpoint.gate._handlers:
            proof = Admission(OTHER_SECRET).prove("call", stranger.identity, run._endpoint.identity, service)
            answers.append(stranger.run(knock(stranger, run._endpoint, service, proof)))

    monkeypatch.setenv("SWARM_SECRET", SECRET)
    record = train(swarm=SWARM, callbacks=[on("on_before_optimizer_step", try_every_door, step=1)], max_steps=3)
    assert len(answers) > 3
    assert not any(answers)
    assert (record.end, record.stats.peers, record.said("turned away")) == (3, 1, True)


def test_stranger_cannot_replace_or_add_records(node):
    host, stranger = node(), node(OTHER_SECRET)
    member = node(initial_peers=host.addresses)
    member.run(member.publish("run", "genuine"))

    async def forge():
        stranger.gate.note(host.identity, host.addresses)
        await stranger.greet()
        assert await stranger.look_up("run") == []
        dht: DHTNode = stranger._dht
        for subkey in (member.identity, "another", None):
            await dht.store(host._key("run"), "forged", get_dht_time() + 10**6, subkey=subkey)
        return len(dht.protocol.routing_table.uid_to_peer_id)

    assert stranger.run(forge()) == 2
    assert host.run(host.look_up("run")) == member.run(member.look_up("run")) == ["genuine"]


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        ([(messages.encode(messages.Beat()), b"")] * 2000, "at a rate that is over the limit"),
        ([(b"", bytes(5 << 20))], "over the limit"),
    ],
    ids=["rate", "size"],
)
def test_member_past_a_limit_loses_its_stream(node, monkeypatch, caplog, frames, complaint):
    monkeypatch.setattr(links, "MAX_MESSAGES_A_SECOND", 100)
    host = node()
    member, name, lost = node(initial_peers=host.addresses), new_name(host.identity, client=False), []

    async def flood():
        with contextlib.suppress(OSError, EOFError):
            async with member.gate.call(host.identity, birth_of(name)) as stream:
                await stream.send(Contact(new_name(member.identity, client=False), []))
                for frame in frames:
                    await stream.write(*frame)
                await stream.read()

    listener = links.Links(host.gate, Contact(name, []), lambda *_: asyncio.sleep(0), lambda *_: None, lost.append)
    host.run(listener.listen())
    with caplog.at_level("WARNING"), contextlib.ExitStack() as stack:
        gate.log.addHandler(caplog.handler)
        stack.callback(gate.log.removeHandler, caplog.handler)
        member.run(flood())
    assert len(lost) == 1
    assert complaint in caplog.text


def test_secret_reaches_no_file_log_pickle_or_process_argument(node, monkeypatch, tmp_path, capfd):
    seed, seen = node(), []
    (tmp_path / SECRET).unlink()
    monkeypatch.setenv("SWARM_INVITE", invite := seed.invite("run"))
    monkeypatch.setattr("sys.argv", ["script"])

    def look(trainer, _):
        seen.extend([pickle.dumps(trainer.strategy.settings), repr(vars(trainer.strategy)).encode()])
        seen.extend(" ".join(child.cmdline()).encode() for child in psutil.Process().children())

    strategy = {"class_path": CLASS_PATH, "init_args": SWARM}
    options = {
        "seed_everything": 0,
        "trainer": {"strategy": strategy, "max_steps": 2, "accelerator": "cpu", "log_every_n_steps": 1},
    }
    cli = LightningCLI(plain_net, args=options, run=False, trainer_defaults={"callbacks": [on("on_train_end", look)]})
    cli.trainer.fit(cli.model, loader())
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} >= {".ckpt", ".yaml"}
    for content in [*seen, *map(Path.read_bytes, files), "".join(capfd.readouterr()).encode()]:
        assert SECRET.encode() not in content
        assert invite[20:60].encode() not in content


def plain_net() -> Net:
    return Net()


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"initial_peers": FAR}, {}, "a swarm is private, and this peer has no secret"),
        ({}, {"SWARM_SECRET": "short"}, "SWARM_SECRET must be one line of at least 16"),
        ({"network": {"open": True}}, {"SWARM_SECRET": SECRET}, "An open swarm has no secret"),
        (
            {},
            {"SWARM_SECRET": SECRET, "SWARM_INVITE": Invite([DEAD], None, OTHER_SECRET).encode()},
            "different secrets",
        ),
        ({}, {"SWARM_INVITE": Invite([DEAD], None, SECRET).encode()[:-9]}, "SWARM_INVITE is cut short"),
        ({"network": {"secret_file": "absent"}}, {}, "Cannot read the secret file absent"),
        ({"client_mode": True}, {}, "needs initial_peers or an invite"),
    ],
)
def test_mistakes_about_the_secret_are_refused_at_construction(monkeypatch, arguments, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((ValueError, SwarmError), match=message) as caught:
        SwarmStrategy(8, **arguments)
    assert SECRET not in str(caught.value)


def test_open_swarm_is_a_choice_and_defaults_follow_the_initial_peers(monkeypatch):
    monkeypatch.delenv("SWARM_HOST_MADDRS")
    choices = [{}, {"initial_peers": DEAD}, {"initial_peers": FAR, "network": {"open": True}}]
    hosts = [SwarmStrategy(8, **each).settings.access.host_maddrs for each in choices]
    assert hosts == [["/ip4/0.0.0.0/tcp/0"], [LOOPBACK], ["/ip4/0.0.0.0/tcp/0"]]


def test_secret_file_that_others_can_read_is_refused(tmp_path):
    os.chmod(private_file(tmp_path / "secret", SECRET.encode()), 0o644)
    with pytest.raises(SwarmError, match="Run chmod 600"):
        SwarmStrategy(8, network={"secret_file": tmp_path / "secret"})


def test_identity_file_is_private_keeps_the_address_and_serves_one_process(tmp_path):
    swarm, addresses = SWARM | {"network": {"identity_file": tmp_path / "identity"}}, []

    def note(trainer, _):
        addresses.append(trainer.strategy.addresses)
        with pytest.raises(SwarmError, match="Another process uses the identity file"):
            make_trainer(swarm, max_steps=1).fit(Net(), loader())

    for _ in range(2):
        train(swarm=swarm, callbacks=[on("on_train_start", note)], max_steps=1)
    assert addresses[0] == addresses[1]
    assert (tmp_path / "identity").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("content", [b'{"format": 2, "key": "AA=="}', b"\x08\x00\x12", b"{}"])
def test_other_file_is_neither_taken_for_an_identity_nor_overwritten(tmp_path, content):
    with pytest.raises(SwarmError, match="is not an identity file of format 1"):
        train(swarm=SWARM | {"network": {"identity_file": private_file(tmp_path / "file", content)}}, max_steps=1)
    assert (tmp_path / "file").read_bytes() == content


def test_identity_file_of_format_1_opens(tmp_path):
    """Its key was made for this test, and guards nothing."""
    os.chmod(shutil.copy(DATA / "identity-1.json", tmp_path), 0o600)
    with running(Access(host_maddrs=[LOOPBACK], identity_file=str(tmp_path / "identity-1.json"))) as (endpoint, _):
        assert (
            decode_invite(endpoint.invite(None))
            .addresses[0]
            .endswith("/p2p/QmawzkBFVteLw7UiE7vVXbemQt1iQgSTtQer3wL8uziNgC")
        )
