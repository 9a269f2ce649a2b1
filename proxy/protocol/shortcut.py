"""An ASGI extension on uvicorn's protocol, for the three things that plain ASGI makes dear.

Headers and body share one write, an event of a stream wakes no task, and noticing a
disconnect needs no task of its own.
"""

import asyncio
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import (
    HttpToolsProtocol,
    RequestResponseCycle,
)

from proxy.core.aliases import Headers

EXTENSION = "pd_proxy.shortcut"
# What a slow client has yet to take. Below this its engine is not held up, and can finish.
MAX_UNSENT_BYTES = 4 * 1024**2
MAX_HEAD_BYTES = 64 * 1024

_CHUNK = b"%x\r\n%s\r\n"
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n"
    b"the request line and headers are over %d bytes\n" % MAX_HEAD_BYTES
)


class Shortcut:
    __slots__ = ("_cycle", "_on_disconnect")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._on_disconnect: Callable[[], None] | None = None
        self._cycle = cycle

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

    @property
    def can_stream(self) -> bool:
        """Whether the headers are sent, and the client keeps up."""
        cycle = self._cycle
        return bool(cycle.chunked_encoding) and not cycle.flow.write_paused

    def try_reply(self, status: int, headers: Headers, body: bytes) -> bool:
        """Returns False where the caller has to use `send`."""
        if status != 200 or not self._try_start(headers, body):
            return False
        self._cycle.response_complete = True
        self._cycle.on_response()
        return True

    def try_stream(self, headers: Headers, first: bytes) -> bool:
        """Starts a 200 together with its first chunk, likewise."""
        chunked = [*headers, (b"transfer-encoding", b"chunked")]
        if not self._try_start(chunked, _CHUNK % (len(first), first)):
            return False
        self._cycle.chunked_encoding = True
        return True

    def _try_start(self, headers: Headers, data: bytes) -> bool:
        """The headers hold no line breaks, since they are ours or came through an HTTP parser."""
        cycle = self._cycle
        if not cycle.keep_alive or cycle.flow.write_paused or self.is_disconnected:
            return False
        lines = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
        cycle.transport.write(b"HTTP/1.1 200 OK\r\n%s\r\n\r\n%s" % (lines, data))
        cycle.response_started = True
        return True

    def write_chunk(self, data: bytes) -> None:
        if not self._cycle.transport.is_closing():
            self._cycle.transport.write(_CHUNK % (len(data), data))


class ShortcutProtocol(HttpToolsProtocol):
    _shortcuts: tuple[Shortcut, ...] = ()
    _head_room = MAX_HEAD_BYTES

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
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

    def on_body(self, body: bytes) -> None:
        self._head_room = MAX_HEAD_BYTES
        super().on_body(body)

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
