"""Sends one leg of a request to an engine."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import httpx

from proxy.relay import headers
from proxy.relay.body import Body
from proxy.relay.failure import Failure, Fault
from proxy.relay.reply import Headers, Reply

# An unstreamed answer is read whole before any of it is passed on, so that it can be retried.
MAX_ANSWER_BYTES = 256 * 1024**2
CACHED_URLS = 4096


class Response(NamedTuple):
    status: int
    headers: Headers
    chunks: AsyncIterator[bytes]

    @property
    def is_stream(self) -> bool:
        kind = headers.find(self.headers, b"content-type")
        return self.status == 200 and kind.lower().startswith(b"text/event-stream")

    async def read(self) -> Reply:
        """Returns the whole of a 200, and raises Failure for anything else."""
        parts, size = [], 0
        async for part in self.chunks:
            parts.append(part)
            size += len(part)
            if size > MAX_ANSWER_BYTES:
                raise Failure(Fault.REJECTED, 502, "the answer is too large; stream it")
        reply = Reply(self.status, self.headers, b"".join(parts))
        if self.status != 200:
            raise Failure.of_engine(reply)
        return reply


class Engines:
    """Calls the transport directly: httpx's client would double the cost of a request."""

    def __init__(self, transport: httpx.AsyncBaseTransport, connect_timeout: float) -> None:
        self._transport = transport
        self._timeouts = {"connect": connect_timeout}
        self._parse_url = functools.lru_cache(CACHED_URLS)(httpx.URL)

    @contextlib.asynccontextmanager
    async def post(
        self,
        url: str,
        query: bytes,
        request_headers: Headers,
        body: Body,
        on_sent: Callable[[], None] | None = None,
    ) -> AsyncIterator[Response]:
        """Leaving the block closes an unfinished request, which makes the engine abort it."""
        target = self._parse_url(url)
        request = httpx.Request(
            "POST",
            target.copy_with(query=query) if query else target,
            headers=request_headers,
            stream=httpx.ByteStream(body.encode()),
            extensions={"timeout": self._timeouts, "on_sent": on_sent},
        )
        try:
            response = await self._transport.handle_async_request(request)
            del request  # a long stream should not keep a copy of a long prompt
            stream = response.stream
            assert isinstance(stream, httpx.AsyncByteStream)
            try:
                passed_on = headers.for_client(response.headers.raw)
                yield Response(response.status_code, passed_on, aiter(stream))
            finally:
                await stream.aclose()
        except httpx.TransportError as error:
            raise Failure.of_transport(error) from None
