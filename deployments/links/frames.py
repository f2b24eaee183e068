"""What goes over a link. One connection carries many calls, and each frame has its call's number."""

import asyncio
import struct
from collections.abc import AsyncIterator
from contextlib import suppress
from enum import IntEnum

_HEADER = struct.Struct("<BQQ")


class Kind(IntEnum):
    # From the caller.
    CALL = 0
    CANCEL = 1
    # From the replica.
    REPLY = 2
    END = 3
    FAILURE = 4


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unsent: list[bytes] = []

    def send(self, kind: Kind, number: int, data: bytes = b"") -> None:
        """The frames of one pass of the event loop go in one write, such as all the chunks of a decoder's step."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += (_HEADER.pack(kind, number, len(data)), data)

    async def frames(self) -> AsyncIterator[tuple[int, int, bytes]]:
        """Yields each frame's kind, number and data, until the other end has gone."""
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                kind, number, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                yield kind, number, await self._reader.readexactly(size)

    async def close(self) -> None:
        """Returns once all that was sent has been written."""
        self._flush()
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()

    def _flush(self) -> None:
        if self._unsent and not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()
