"""The one line that lets another machine join: addresses, run id and secret, as one word that a shell leaves alone."""

import base64
import binascii
import os
import zlib

import msgspec

from lightning_swarm.transport.addresses import INVITE_PREFIX, read_addresses

INVITE_VARIABLE = "SWARM_INVITE"
_MAX_BYTES = 1 << 16


class Invite(msgspec.Struct, frozen=True, array_like=True):
    """The addresses, run id and secret that a peer needs to join. Its `repr` hides the secret."""

    addresses: list[str]
    run_id: str | None
    """None if it comes from a seed node, which serves any run."""
    secret: str

    def __repr__(self) -> str:
        return f"Invite({self.addresses}, {self.run_id!r}, ...)"

    def encode(self) -> str:
        """Return the invite as one word."""
        packed = zlib.compress(msgspec.msgpack.encode(self), 9)  # Its checksum also catches a bad paste.
        return INVITE_PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def decode_invite(text: str) -> Invite:
    """Parse an invite, even with line breaks, quotes or the variable's name. An error never repeats the text."""
    word = "".join(text.split()).removeprefix(f"{INVITE_VARIABLE}=").strip("'\"")
    inflater = zlib.decompressobj()
    try:
        packed = inflater.decompress(base64.urlsafe_b64decode(word.removeprefix(INVITE_PREFIX) + "=="), _MAX_BYTES)
        invite = msgspec.msgpack.decode(packed, type=Invite) if inflater.eof else None
    except (binascii.Error, zlib.error, ValueError, msgspec.DecodeError):
        invite = None
    if invite is None:
        raise ValueError(
            f"{INVITE_VARIABLE} is cut short, damaged or from another version. It is one word that starts with "
            f"{INVITE_PREFIX}. Copy it again from what the first peer or the seed node printed."
        )
    read_addresses(INVITE_VARIABLE, invite.addresses, names_peer=True)
    return invite


def given_invite() -> Invite | None:
    """Return the invite in the environment, if there is one."""
    text = os.environ.get(INVITE_VARIABLE, "").strip()
    return decode_invite(text) if text else None
