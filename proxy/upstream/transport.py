"""An httpx transport on asyncio and httptools.

httpx's own pool does work for every open connection on every request, which made it most of
a proxy's CPU. This one has no limit on connections, and ignores HTTP_PROXY.
"""

import asyncio
import functools
import re
import ssl
from collections.abc import AsyncIterator

import httpx

from proxy.upstream.connection import Connection
from proxy.upstream.pool import Origin, Pool

# vLLM closes an idle connection after 5 s, and a request that crosses that close is lost.
KEEP_ALIVE_SECONDS = 3.0

_LINE_BREAK = re.compile(rb"[\r\n\0]")
_SET_HERE = (b"host", b"content-length", b"transfer-encoding")


class Transport(httpx.AsyncBaseTransport):
    """Honours the `connect` and `read` timeouts, and one extension of its own.

    `on_sent` is called as the request is written. Until then, and always after
    ConnectError or ConnectTimeout, the engine has seen nothing of the request.
    """

    def __init__(
        self, keep_alive: float = KEEP_ALIVE_SECONDS, tls: ssl.SSLContext | None = None
    ) -> None:
        self._pool = Pool(keep_alive)
        self._given_tls = tls

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        timeouts = request.extensions.get("timeout", {})
        body = await request.aread()
        origin = (request.url.raw_scheme, request.url.netloc)
        head = _encode_head(request, origin[1], len(body))
        connection = self._pool.take(origin) or await self._connect(
            request.url, timeouts.get("connect")
        )
        try:
            connection.send(head, body, head_only=request.method == "HEAD")
            if on_sent := request.extensions.get("on_sent"):
                on_sent()
            await connection.read_head(timeouts.get("read"))
        except BaseException:
            connection.close()
            raise
        stream = ResponseBody(connection, self._pool, origin, timeouts.get("read"))
        return httpx.Response(connection.status, headers=connection.headers, stream=stream)

    async def aclose(self) -> None:
        self._pool.close()

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        return self._given_tls or ssl.create_default_context()

    async def _connect(self, url: httpx.URL, timeout: float | None) -> Connection:
        if url.scheme not in ("http", "https"):
            raise httpx.UnsupportedProtocol(f"cannot speak {url.scheme!r}")
        tls = self._tls if url.scheme == "https" else None
        try:
            async with asyncio.timeout(timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    Connection, url.host, url.port or (443 if tls else 80), ssl=tls
                )
        except TimeoutError:
            raise httpx.ConnectTimeout("connecting timed out") from None
        except (OSError, UnicodeError) as problem:
            raise httpx.ConnectError(str(problem) or type(problem).__name__) from problem
        return connection


class ResponseBody(httpx.AsyncByteStream):
    """Closing never waits, so a cancellation cannot interrupt it."""

    def __init__(
        self, connection: Connection, pool: Pool, origin: Origin, timeout: float | None
    ) -> None:
        self._connection: Connection | None = connection
        self._pool = pool
        self._origin = origin
        self._timeout = timeout

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if self._connection and (data := await self._connection.read(self._timeout)):
            return data
        raise StopAsyncIteration

    async def aclose(self) -> None:
        if self._connection:
            self._pool.give_back(self._origin, self._connection)
            self._connection = None


def _encode_head(request: httpx.Request, host: bytes, length: int) -> bytes:
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path), b"host: " + host]
    lines += [b"%s: %s" % pair for pair in request.headers.raw if pair[0].lower() not in _SET_HERE]
    if length or request.method == "POST":
        lines.append(b"content-length: %d" % length)
    if _LINE_BREAK.search(b"".join(lines)):
        raise httpx.LocalProtocolError("a header holds a line break")
    return b"\r\n".join(lines) + b"\r\n\r\n"
