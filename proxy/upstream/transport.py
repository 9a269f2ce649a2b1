"""An httpx transport on asyncio and httptools.

httpx's own pool does work for every open connection on every request, which made it most of
a proxy's CPU. This one has no limit on connections, and ignores HTTP_PROXY.
"""

import asyncio
import itertools
import re
import ssl
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx

from proxy.upstream.connection import Connection

Headers = list[tuple[bytes, bytes]]
Origin = str  # scheme://authority


# vLLM closes an idle connection after 5 s, and a request that crosses that close is lost.
KEEP_ALIVE_SECONDS = 3.0

_LINE_BREAK = re.compile(rb"[\r\n\0]")
_SET_HERE = (b"host", b"content-length", b"transfer-encoding")


class Pool:
    """Idle connections, kept per engine for less long than the engine keeps them.

    Holds at most the connections that were in use during the last two `keep_alive`s.
    """

    def __init__(self, keep_alive: float) -> None:
        self._keep_alive = keep_alive
        self._idle: defaultdict[Origin, list[Connection]] = defaultdict(list)
        self._sweep: asyncio.TimerHandle | None = None

    def take(self, origin: Origin) -> Connection | None:
        idle = self._idle.get(origin)
        while idle:
            connection = idle.pop()
            if self._is_fresh(connection):
                return connection
            connection.close()
        return None

    def give_back(self, origin: Origin, connection: Connection) -> None:
        if not self._is_fresh(connection):
            connection.close()
            return
        self._idle[origin].append(connection)
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(self._keep_alive, self._expire)

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        self._keep_alive = 0
        self._expire()

    def _is_fresh(self, connection: Connection) -> bool:
        return connection.reusable and time.monotonic() - connection.idle_since < self._keep_alive

    def _expire(self) -> None:
        idle, self._idle, self._sweep = self._idle, defaultdict(list), None
        for origin, connections in idle.items():
            for connection in connections:
                self.give_back(origin, connection)


class Transport(httpx.AsyncBaseTransport):
    """Honours the `connect` and `read` timeouts.

    The relay uses `pool` and `connect` directly, as httpx's objects would add a third to its cost.
    """

    def __init__(
        self, keep_alive: float = KEEP_ALIVE_SECONDS, tls: ssl.SSLContext | None = None
    ) -> None:
        self.pool = Pool(keep_alive)
        self._tls = tls

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, timeouts = request.url, request.extensions.get("timeout", {})
        body = await request.aread()
        headers = [pair for pair in request.headers.raw if pair[0].lower() not in _SET_HERE]
        if _LINE_BREAK.search(b"".join(itertools.chain(*headers))):
            raise httpx.LocalProtocolError("a header holds a line break")
        length = len(body) if body or request.method == "POST" else None
        head = encode_head(request.method.encode(), url.raw_path, url.netloc, headers, length)
        origin = f"{url.scheme}://{url.netloc.decode()}"
        connection = self.pool.take(origin) or await self.connect(url, timeouts.get("connect"))
        try:
            is_last = request.headers.get("connection") == "close"
            connection.send((head, body), head_only=request.method == "HEAD", is_last=is_last)
            await connection.read_head(timeouts.get("read"))
        except BaseException:
            connection.close()
            raise
        stream = ResponseBody(connection, self.pool, origin, timeouts.get("read"))
        return httpx.Response(connection.status, headers=connection.headers, stream=stream)

    async def aclose(self) -> None:
        self.pool.close()

    async def connect(self, url: httpx.URL, timeout: float | None) -> Connection:
        if url.scheme not in ("http", "https"):
            raise httpx.UnsupportedProtocol(f"cannot speak {url.scheme!r}")
        if url.scheme == "https" and not self._tls:  # loading the certificates takes a while
            self._tls = ssl.create_default_context()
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


@dataclass
class ResponseBody(httpx.AsyncByteStream):
    """Closing never waits, so a cancellation cannot interrupt it."""

    _connection: Connection | None
    _pool: Pool
    _origin: Origin
    _timeout: float | None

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


async def get_within(
    seconds: float, client: httpx.AsyncClient, url: str, headers: Headers | None = None
) -> httpx.Response | None:
    """The whole answer, of any status. None if it does not come, or not in time."""
    try:
        async with asyncio.timeout(seconds):
            return await client.get(url, headers=headers)
    except (TimeoutError, httpx.HTTPError):
        return None


def encode_head(
    method: bytes, path: bytes, host: bytes, headers: Headers, length: int | None
) -> bytes:
    lines = [b"%s %s HTTP/1.1\r\nhost: %s" % (method, path, host), *map(b": ".join, headers)]
    lines.append(b"\r\n" if length is None else b"content-length: %d\r\n\r\n" % length)
    return b"\r\n".join(lines)
