"""The unit that peers send each other, and its parsing. Imports no I/O, so that the protocol can use it."""

from typing import Any

import msgspec

Frame = tuple[bytes, bytes | memoryview]
"""A header and a body."""


class BadFrameError(ValueError):
    """A peer sent something that no healthy peer sends. Its stream is closed."""


def parse(decoder: msgspec.msgpack.Decoder, data: bytes | memoryview) -> Any:
    """Decode a peer's bytes, or raise `BadFrameError`. Checks every field's type, and runs no code from the peer."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadFrameError(f"a malformed message ({error})") from None
