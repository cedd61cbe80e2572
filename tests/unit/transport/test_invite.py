"""Reading an invite that a user has pasted."""

import pytest
from hypothesis import given

from lightning_swarm.transport.auth.invite import Invite, decode_invite
from tests.support.fuzzing import damaged, thorough

INVITE = Invite(["/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"], "run é", "s" * 24)


@thorough
@given(damaged(INVITE.encode().encode()))
def test_damaged_invite_is_refused_without_being_repeated(data):
    text = data.decode(errors="replace")
    try:
        outcome = decode_invite(text)
    except ValueError as error:
        outcome = str(error)
    assert outcome == INVITE or ("Copy it again" in outcome and INVITE.encode()[20:40] not in outcome)


@pytest.mark.parametrize("form", ["{}\r\n", " '{}' ", 'SWARM_INVITE="{}"', "SWARM_INVITE={}"])
def test_invite_survives_pasting(form):
    word = INVITE.encode()
    assert decode_invite(form.format(f"{word[:50]}\n  {word[50:]}")) == INVITE
