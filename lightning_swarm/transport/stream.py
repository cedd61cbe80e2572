"""Frames on one of hivemind's streams.

A stream is a local socket to the daemon. asyncio's readers and writers copy each byte several times on its way
through, so frames go straight between that socket and the arrays that hold them.
"""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

import msgspec

from lightning_swarm.transport.frames import BadFrameError, parse

MAX_HEADER_BYTES = 8 << 20
MAX_BODY_BYTES = 4 << 20
_SEND_BUFFER_BYTES = 1 << 20
_TRICKLE_SECONDS = 0.1
_LENGTHS = struct.Struct("!II")


class Stream:
    """Reads and writes length-prefixed frames. As a context manager, it closes its socket at the end."""

    def __init__(self, connection: socket.socket, already_read: bytes) -> None:
        self.hung_up = False
        self._loop = asyncio.get_running_loop()
        self._socket = connection
        self._already_read = memoryview(already_read)
        self._buffer = memoryview(bytearray(1024))

    @classmethod
    async def take_over(cls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> "Stream":
        """Take the socket from hivemind's reader and writer, with the bytes that they have buffered."""
        if writer.transport.is_closing():
            raise ConnectionResetError
        connection = writer.get_extra_info("socket").dup()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        writer.transport.abort()
        reader.feed_eof()
        return cls(connection, await reader.read())

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        # Closing is not enough, as DataLoader workers inherit the socket.
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        """Call `callback` when the other side closes. Only for a stream that is never read."""

        def readable() -> None:
            self._loop.remove_reader(self._socket)
            self.hung_up = True
            callback()

        self._loop.add_reader(self._socket, readable)

    async def write(self, header: bytes, body: bytes | memoryview) -> int:
        """Send a frame, and return its size on the wire."""
        await self._loop.sock_sendall(self._socket, _LENGTHS.pack(len(header), len(body)) + header)
        if body:
            await self._loop.sock_sendall(self._socket, body)
            await asyncio.sleep(0)  # A link that never blocks must not keep the others waiting.
        return _LENGTHS.size + len(header) + len(body)

    async def read(
        self,
        limit: int = MAX_HEADER_BYTES + MAX_BODY_BYTES,
        on_trickle: Callable[[memoryview], object] = lambda _: None,
    ) -> tuple[memoryview, memoryview]:
        """Return the next frame's header and body, as views that are valid until the next call.

        `on_trickle` gets the header now and then, while the body arrives slowly.
        """
        await asyncio.sleep(0)
        await self._fill(self._buffer[: _LENGTHS.size])
        header_size, body_size = _LENGTHS.unpack_from(self._buffer)
        if header_size > MAX_HEADER_BYTES or body_size > MAX_BODY_BYTES or header_size + body_size > limit:
            raise BadFrameError(f"a frame of {header_size + body_size:,} bytes, which is over the limit")
        start = -header_size % 16  # So that the body is aligned for arithmetic.
        middle, end = start + header_size, start + header_size + body_size
        if end > len(self._buffer):
            self._buffer = memoryview(bytearray(end + 1024))
        header = self._buffer[start:middle]
        await self._fill(self._buffer[start:end], lambda lacking: lacking <= body_size and on_trickle(header))
        return header, self._buffer[middle:end]

    async def send(self, value: object) -> None:
        """Send a value as a frame without a body."""
        await self.write(msgspec.msgpack.encode(value), b"")

    async def receive(self, kind: Any, limit: int = MAX_HEADER_BYTES) -> Any:
        """Return the value in the next frame, checked against the type `kind`."""
        return parse(msgspec.msgpack.Decoder(kind), (await self.read(limit))[0])

    async def _fill(self, target: memoryview, on_slow: Callable[[int], object] = lambda _: None) -> None:
        count = min(len(target), len(self._already_read))
        target[:count], self._already_read = self._already_read[:count], self._already_read[count:]
        since = time.monotonic()
        while target := target[count:]:
            if (now := time.monotonic()) > since + _TRICKLE_SECONDS:
                since = now
                on_slow(len(target))
            if not (count := await self._loop.sock_recv_into(self._socket, target)):
                raise EOFError
