"""One HTTP/1.1 connection to an engine, carrying one exchange at a time."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import cast

import httptools
import httpx

MAX_HEAD_BYTES = 64 * 1024
# Past this much unread body the socket is left alone, so that TCP slows the engine down.
MAX_UNREAD_BYTES = 64 * 1024

# Takes a piece of a body, and says whether it wants the next.
Consumer = Callable[[bytes], bool]


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.idle_since = 0.0
        self._loop = asyncio.get_running_loop()
        self._unread: list[bytes] = []
        self.on_body = self._unread.append  # called by the parser
        self._parser = httptools.HttpResponseParser(self)
        self._unread_bytes = 0
        self._head_bytes = 0
        self._head_only = False
        self._complete = True
        self._keep_alive = False
        self._error: httpx.TransportError | None = None
        self._waiter: asyncio.Future[bool] | None = None
        self._consumer: Consumer | None = None

    @property
    def reusable(self) -> bool:
        return (
            self._complete
            and self._keep_alive
            and not self._unread
            and not self._transport.is_closing()
            # An engine may answer before it has read the whole request.
            and not self._transport.get_write_buffer_size()
        )

    @property
    def is_read(self) -> bool:
        return self._complete and not self._unread

    def send(
        self,
        pieces: Iterable[bytes | memoryview],
        *,
        head_only: bool = False,
        is_last: bool = False,
    ) -> None:
        self.status, self._head_bytes = 0, 0
        self._head_only, self._complete = head_only, False
        # The parser cannot be told that the answer to HEAD has no body.
        self._keep_alive = not (is_last or head_only)
        if self._transport.is_closing():
            raise httpx.ConnectError("the engine closed the connection before the request")
        self._transport.writelines(pieces)

    async def read_head(self, timeout: float | None = None) -> None:
        while not self.status:
            await self._progress(timeout)

    async def read(self, timeout: float | None = None) -> bytes:
        """Returns all of the body that has arrived, or b"" at its end."""
        while not self._unread:
            if self._complete:
                return b""
            await self._progress(timeout)
        return self._take_unread()

    async def pump(self, consumer: Consumer) -> bool:
        """Feeds the body to `consumer` as it comes, waking no task. Returns False at its end."""
        while not self._unread or consumer(self._take_unread()):
            if self._complete:
                return False
            self._consumer = consumer
            try:
                if await self._progress(None):
                    break
            finally:
                self._consumer = None
        return True

    def _take_unread(self) -> bytes:
        data = b"".join(self._unread)
        if self._unread_bytes > MAX_UNREAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        self._unread.clear()
        self._unread_bytes = 0
        return data

    def close(self) -> None:
        # Not close(), which would first wait for the engine to read the rest of the request.
        self._transport.abort()

    async def _progress(self, timeout: float | None) -> bool:
        """Waits for news, and says whether it is that the consumer has had enough."""
        if self._error:
            raise self._error
        self._waiter = self._loop.create_future()
        try:
            return await (asyncio.wait_for(self._waiter, timeout) if timeout else self._waiter)
        except TimeoutError:
            raise httpx.ReadTimeout(f"no answer within {timeout:g} s") from None
        finally:
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(False)

    def _fail(self, problem: str) -> None:
        self._error = self._error or httpx.RemoteProtocolError(problem)
        self.close()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as problem:
            self._fail(f"the answer is not valid HTTP: {problem.__context__ or problem}")
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._fail("the answer's headers are too long")
        unread, consumer, waiter = self._unread, self._consumer, self._waiter
        if unread and consumer and waiter and not (self._complete or self._error or waiter.done()):
            body = b"".join(unread)
            unread.clear()
            try:
                if not consumer(body):
                    waiter.set_result(True)
            except Exception as problem:
                waiter.set_exception(problem)
            return
        if unread:
            self._unread_bytes += len(data)
            if self._unread_bytes > MAX_UNREAD_BYTES:
                self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc:
            self._error = self._error or httpx.ReadError(str(exc))
        elif self.status and not self._error and self._ends_with_connection():
            self._complete = True
        else:
            self._fail("the connection closed before the answer was complete")
        self._wake()

    def _ends_with_connection(self) -> bool:
        return not any(
            name in (b"content-length", b"transfer-encoding") for name, _ in self.headers
        )

    # Called by the parser.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("an answer that nobody asked for")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are dropped
            self.headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 600:  # which our own server could not pass on
            raise ValueError("an unknown status")
        if status >= 200:
            self.status = status
            self._complete = self._head_only
            self._keep_alive &= self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        if self.status:
            self._complete = True
            self.idle_since = time.monotonic()
