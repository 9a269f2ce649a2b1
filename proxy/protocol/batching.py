"""Puts off writes to clients until the end of the event loop's turn.

An answer's headers and body then share a packet. And a write evicts the interpreter from the
CPU's caches, so a turn that relays many tokens is cheaper if it writes them all at its end.
"""

import asyncio
import weakref

_due_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, list["BatchedTransport"]]
_due_by_loop = weakref.WeakKeyDictionary()


class BatchedTransport:
    """What uvicorn uses of a transport. It holds one turn's writes, beyond that one's limits."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closing, self.get_extra_info = transport.is_closing, transport.get_extra_info
        self.pause_reading, self.resume_reading = transport.pause_reading, transport.resume_reading
        self.abort, self.set_write_buffer_limits = (
            transport.abort,
            transport.set_write_buffer_limits,
        )
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._due = _due_by_loop.setdefault(self._loop, [])
        self._unsent: list[bytes] = []

    def write(self, data: bytes) -> None:
        if not self._due:
            self._loop.call_soon(self._flush_all)
        self._due.append(self)
        self._unsent.append(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size() + sum(map(len, self._unsent))

    def _flush_all(self) -> None:
        due = self._due.copy()
        self._due.clear()
        for each in due:
            each.flush()

    def flush(self) -> None:
        if self._unsent and not self._transport.is_closing():
            self._transport.writelines(self._unsent)
        self._unsent.clear()
