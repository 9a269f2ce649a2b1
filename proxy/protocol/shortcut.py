"""An ASGI extension on uvicorn's protocol, and the bounds that uvicorn lacks.

With it, a stream's event is written without waking a task, which saves a third of a token's CPU.
A body that has arrived is taken without a wait, and a disconnect is noticed without a task.
"""

import asyncio
import weakref
from collections.abc import Callable
from typing import cast

from uvicorn.protocols.http.httptools_impl import (
    HttpToolsProtocol,
    RequestResponseCycle,
)

EXTENSION = "pd_proxy.shortcut"
# What a slow client has yet to take. Below this its engine is not held up, and can finish.
MAX_UNSENT_BYTES = 4 * 1024**2
THROTTLED_BYTES = 16 * 1024  # in its place, while memory is short
MAX_UNTAKEN_BYTES = 320 * 1024  # of a body that nobody reads: uvicorn's limit, and one more read
MAX_HEAD_BYTES = 64 * 1024
# Longer than balancers and httpx keep an idle connection: a request that crosses our close is lost.
KEEP_ALIVE_SECONDS = 75

_CHUNK = b"%x\r\n%s\r\n"
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n"
    b"the request line and headers are over %d bytes\n" % MAX_HEAD_BYTES
)

_due_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, list["BatchedTransport"]]
_due_by_loop = weakref.WeakKeyDictionary()


class Shortcut:
    __slots__ = ("_cycle", "_is_throttled", "_on_disconnect", "is_discarding")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._on_disconnect: Callable[[], None] | None = None
        self._cycle = cycle
        self._is_throttled = self.is_discarding = False

    def call_on_disconnect(self, callback: Callable[[], None] | None) -> None:
        self._on_disconnect = callback
        if callback:
            self._cycle.flow.resume_reading()  # a long body has paused it

    def disconnect(self) -> None:
        self._cycle.disconnected = True
        if self._on_disconnect:
            self._on_disconnect()

    @property
    def is_disconnected(self) -> bool:
        return self._cycle.transport.is_closing()

    def take_body(self, limit: int) -> bytearray | None:
        """The request's, if all of it has arrived, and it is within the limit."""
        cycle = self._cycle
        if cycle.more_body or cycle.disconnected or len(cycle.body) > limit:
            return None
        body, cycle.body = cycle.body, bytearray()
        return body

    def discard_body(self) -> bool:
        """Drops it as it arrives. Returns whether the reply must wait for its end."""
        self.is_discarding, self._cycle.body = True, bytearray()
        return self._cycle.more_body and not self._cycle.keep_alive

    def count_unsent(self) -> int:
        return self._cycle.transport.get_write_buffer_size()

    def throttle(self, is_on: bool) -> None:
        if is_on != self._is_throttled and not self.is_disconnected:
            self._is_throttled = is_on
            limit = THROTTLED_BYTES if is_on else MAX_UNSENT_BYTES
            self._cycle.transport.set_write_buffer_limits(limit)

    def try_to_write(self, data: bytes) -> bool:
        """Fails unless the headers are sent, and the client keeps up."""
        cycle = self._cycle
        if not cycle.chunked_encoding or cycle.flow.write_paused:
            return False
        cycle.transport.write(_CHUNK % (len(data), data))
        return True


class ShortcutProtocol(HttpToolsProtocol):
    _shortcuts: tuple[Shortcut, ...] = ()
    _head_room = MAX_HEAD_BYTES

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.timeout_keep_alive = KEEP_ALIVE_SECONDS
        self._batched = BatchedTransport(transport)
        super().connection_made(cast(asyncio.Transport, self._batched))
        transport.set_write_buffer_limits(MAX_UNSENT_BYTES)

    def data_received(self, data: bytes) -> None:
        """The parser would gather a header or a trailer of any length."""
        while data and not self.transport.is_closing():
            part, data = data[: self._head_room], data[self._head_room :]
            self._head_room -= len(part)
            super().data_received(part)
            if not self._head_room:
                if not self.cycle or self.cycle.response_complete:
                    self.transport.write(_HEAD_TOO_LARGE)
                self.transport.close()

    def eof_received(self) -> None:
        self._batched.flush()  # the event loop is about to close the transport underneath

    def on_body(self, body: bytes) -> None:
        self._head_room = MAX_HEAD_BYTES
        if not self._shortcuts[-1].is_discarding:
            super().on_body(body)

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # of a refused request, or it would last as long as we do
        super().on_response_complete()

    def on_headers_complete(self) -> None:
        self._head_room = MAX_HEAD_BYTES
        super().on_headers_complete()
        shortcut = Shortcut(self.cycle)
        # The one under way, and those that are pipelined behind it.
        self._shortcuts = (*self._shortcuts, shortcut)[-len(self.pipeline) - 1 :]
        self.scope["extensions"] = {EXTENSION: shortcut}  # type: ignore[dict-item]

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for shortcut in self._shortcuts:
            shortcut.disconnect()


class BatchedTransport:
    """What uvicorn uses of a transport. It puts off writes until the event loop's iteration ends.

    An answer's headers and body then share a packet. And a write evicts the interpreter from the
    CPU's caches, so many tokens are cheaper if they are written together.
    """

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
