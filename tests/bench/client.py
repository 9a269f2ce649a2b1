"""A load generator's HTTP client. httpx would cost several times more than the proxies do."""

import asyncio
import re
import time
from urllib.parse import urlsplit

import httptools

from tests.bench.wire import TOKEN_MARK

IDLE_SECONDS = 1  # below every server's keep-alive
TIMEOUT_SECONDS = 120

_MARK = TOKEN_MARK.encode()
_SENT_AT = re.compile(_MARK + rb'([\d.]+)"')


class Call:
    """One request, and what has come back so far."""

    def __init__(self, tokens_wanted):
        self.sent_at = time.monotonic()
        self.first_token_at = self.ended_at = self.problem = self.transport = None
        self.tokens, self.tokens_wanted = 0, tokens_wanted
        self.longest_delay = None  # of a token on its way from the engine; set to 0 to measure
        self.started, self.ended = asyncio.Event(), asyncio.Event()

    def receive(self, data):
        self.tokens += data.count(_MARK)
        if self.first_token_at is None and self.tokens:
            self.first_token_at = time.monotonic()
            self.started.set()
        if self.longest_delay is not None and (sent_at := _SENT_AT.search(data)):
            self.longest_delay = max(self.longest_delay, time.monotonic() - float(sent_at[1]))

    def end(self, problem=None):
        if self.ended.is_set():
            return
        if not problem and self.tokens != self.tokens_wanted:
            problem = f"{self.tokens} tokens of {self.tokens_wanted}"
        self.problem, self.ended_at = problem, time.monotonic()
        self.started.set()
        self.ended.set()

    def hang_up(self, problem="hung up"):
        if not self.ended.is_set():
            self.end(problem)
            self.transport.abort()

    async def wait(self, event):
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await event.wait()
        except TimeoutError:
            self.hang_up(f"no answer in {TIMEOUT_SECONDS} s")
        return self


class _Connection(asyncio.Protocol):
    def __init__(self, idle, opened):
        self._idle, self._opened = idle, opened
        self._parser = httptools.HttpResponseParser(self)
        self.call, self._last_part = None, b""

    def connection_made(self, transport):
        self.transport = transport
        self._opened.add(transport)

    def connection_lost(self, _):
        self._opened.discard(self.transport)
        if self.call:
            self.call.end("the connection closed")

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, part):
        self._last_part = part
        self.call.receive(part)

    def on_message_complete(self):
        status = self._parser.get_status_code()
        self.call.end(None if status == 200 else f"status {status}: {self._last_part[:200]!r}")
        # After a refusal, some of the body may still be unsent.
        if status == 200 and self._parser.should_keep_alive():
            self._idle.append((self, time.monotonic()))
        else:
            self.transport.abort()


class Client:
    def __init__(self, url):
        self._address = urlsplit(url)
        self._idle, self._opened = [], set()

    async def send(self, request, only_bytes=None):
        call = Call(request.tokens)
        try:
            connection = await self._connection()
        except OSError as problem:
            call.end(f"cannot connect: {problem}")
            return call
        session = f"x-session-id: {request.session}\r\n" if request.session else ""
        tenant = f"x-tenant: {request.tenant}\r\n" if request.tenant else ""
        head = (
            f"POST {request.path} HTTP/1.1\r\nhost: {self._address.netloc}\r\n{session}{tenant}"
            f"content-type: application/json\r\ncontent-length: {len(request.body)}\r\n\r\n"
        )
        connection.call, call.transport = call, connection.transport
        call.transport.writelines((head.encode(), request.body[:only_bytes]))
        return call

    async def open(self, request):
        """Returns at the first token, or on failure."""
        call = await self.send(request)
        return await call.wait(call.started)

    async def ask(self, request):
        call = await self.send(request)
        return await call.wait(call.ended)

    def close(self):
        for transport in list(self._opened):
            transport.abort()

    async def _connection(self):
        while self._idle:
            connection, since = self._idle.pop()
            if time.monotonic() - since < IDLE_SECONDS and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _Connection(self._idle, self._opened),
            self._address.hostname,
            self._address.port,
        )
        return connection
