"""What lets a peer come back under the same address and invite: in a second `fit`, or from a file after a restart."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from lightning_swarm.errors import SwarmError, printable

IDENTITY_FORMAT = 1
_MAX_FILE_BYTES = 1 << 16


class Identity(msgspec.Struct):
    """A peer's key, port and generated secret. Empty fields are filled in when its endpoint opens."""

    format: int = IDENTITY_FORMAT
    key: bytes = b""
    """The private libp2p key."""
    port: int = 0
    secret: str = ""
    """Only one that this peer has made itself."""

    def __repr__(self) -> str:
        return "Identity(...)"


def read_private(path: Path, what: str) -> bytes:
    """Read a small file that only its owner has access to. `what` names it in errors."""
    try:
        with path.open("rb") as file:
            mode, content = os.fstat(file.fileno()).st_mode, file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SwarmError(f"Cannot read the {what} {printable(path)}: {error.strerror}.") from None
    if stat.S_ISREG(mode) and mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise SwarmError(f"Other users have access to the {what} {printable(path)}. Run chmod 600 on it.")
    if len(content) > _MAX_FILE_BYTES:
        raise SwarmError(f"The {what} {printable(path)} has over {_MAX_FILE_BYTES:,} bytes. Name the right file.")
    return content


class IdentityFile:
    """Stores an `Identity` as JSON, for one process at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def held(self) -> Iterator[Identity]:
        """Create, lock and read the file. Two live peers with one identity would take each other's messages."""
        path = self._path
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise SwarmError(f"Cannot open the identity file {printable(path)}: {error.strerror}.") from None
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SwarmError(
                    f"Another process uses the identity file {printable(path)}. Give each its own."
                ) from None
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # DataLoader workers inherit the descriptor.
            yield self._read()

    def save(self, identity: Identity) -> None:
        """Write the identity if it has changed."""
        if identity != self._read():
            self._path.write_bytes(msgspec.json.encode(identity) + b"\n")

    def _read(self) -> Identity:
        content = read_private(self._path, "identity file")
        try:
            identity = msgspec.json.decode(content or b"{}", type=Identity)
        except (msgspec.DecodeError, UnicodeDecodeError):
            identity = None
        if identity is None or identity.format != IDENTITY_FORMAT or (content and not identity.key):
            raise SwarmError(
                f"{printable(self._path)} is not an identity file of format {IDENTITY_FORMAT}. Upgrade lightning-swarm "
                "if a later version wrote it. Otherwise name a file that does not exist yet."
            )
        return identity
