"""What peers must have in common, and what they say if they differ."""

import contextlib

import msgspec
import pytest
from hypothesis import given

from lightning_swarm import SwarmError
from lightning_swarm.protocol import messages as m
from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.node import Mismatch, Node, Send
from lightning_swarm.protocol.spec import Spec, pack, unpack
from tests.support.fuzzing import damaged

OLD_SPEC = pack({"the lightning-swarm protocol": "version 1", "target_batch_size": "64"})
SPEC = Spec({"target_batch_size": "32"})


@given(damaged(pack({"a": "b"})))
def test_descriptions(data):
    with contextlib.suppress(SwarmError):
        assert isinstance(unpack(data, dict[str, str]), dict)


@pytest.mark.parametrize("settled", [False, True], ids=["joining", "being joined"])
def test_peer_of_version_1_is_told_apart_by_its_version(settled):
    node = Node("b", SPEC.encode(), ProtocolConfig(target_batch_size=32), 0, 0, 0.0)
    node.start([] if settled else ["a"], 0.0)
    node.outbox.clear()
    node.receive("a", m.decode(msgspec.msgpack.encode(["Hello", "a", OLD_SPEC, not settled, True])), 0.0)
    assert Mismatch("a", OLD_SPEC, refused=not settled) in node.outbox
    (reply,) = (m.encode(effect.message) for effect in node.outbox if isinstance(effect, Send))
    assert msgspec.msgpack.decode(reply) == ["Hello", "b", SPEC.encode(), settled, False]


def test_refusal_names_the_version_before_any_other_difference():
    assert str(SPEC.refusal(OLD_SPEC)) == (
        f"This peer cannot join the swarm: the lightning-swarm protocol is version {m.PROTOCOL_VERSION} here, "
        "but version 1 in the swarm. Install one version of lightning-swarm everywhere."
    )
    assert "another version of lightning-swarm. Install one version" in str(SPEC.refusal(b"unreadable"))
    assert "Use the same model and settings" in str(SPEC.refusal(Spec({"target_batch_size": "64"}).encode()))
