"""Sends one leg of a request to an engine, and frees the KV of a decode that is never sent."""

import asyncio
import contextlib
import functools
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx

from proxy.connectors.base import Connector, Params
from proxy.core.aliases import Headers
from proxy.core.tasks import Tasks
from proxy.protocol import headers
from proxy.protocol.body import Body
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.scheduler.outliers import PassiveHealth
from proxy.store.view import View
from proxy.upstream.connection import Connection
from proxy.upstream.transport import Transport, encode_head

logger = logging.getLogger(__name__)


# An unstreamed answer is read whole before any of it is passed on, so that it can be retried.
MAX_ANSWER_BYTES = 256 * 1024**2
CACHED_URLS = 4096


# Past these bounds the blocks are left to the prefiller's own timer.
MAX_RELEASES = 1000
MAX_DECODERS_TRIED = 3
RELEASE_SECONDS = 10


class Engines:
    def __init__(self, transport: Transport, connect_timeout: float) -> None:
        self.pool = transport.pool
        self._transport = transport
        self._timeout = connect_timeout
        self._parse_url = functools.lru_cache(CACHED_URLS)(httpx.URL)

    async def connect(self, url: str) -> Connection:
        return await self._transport.connect(self._parse_url(url), self._timeout)


class Call:
    """One POST. Leaving its block closes an unfinished one, which makes the engine abort it."""

    __slots__ = ("_engines", "_url", "connection")
    connection: Connection

    def __init__(self, engines: Engines, url: str) -> None:
        self._engines = engines
        self._url = url

    @property
    def is_stream(self) -> bool:
        kind = headers.find(self.connection.headers, b"content-type")
        return self.connection.status == 200 and kind.lower().startswith(b"text/event-stream")

    async def post(
        self,
        target: bytes,
        request_headers: Headers,
        body: Body,
        on_sent: Callable[[], None] | None = None,
    ) -> None:
        """Returns with the answer's headers. Until `on_sent`, the engine has seen nothing."""
        engines, url = self._engines, self._url
        connection = self.connection = engines.pool.take(url) or await engines.connect(url)
        pieces, host = body.pieces(), url.partition("//")[2].encode()
        head = encode_head(b"POST", target, host, request_headers, sum(map(len, pieces)))
        connection.send((head, *pieces))
        del pieces, body  # a long wait should not keep a copy of a long prompt
        if on_sent:
            on_sent()
        await connection.read_head()

    async def read(self, on_growth: Callable[[int], None] | None = None) -> Reply:
        """Returns the whole of a 200, and raises Failure for anything else."""
        connection = self.connection
        parts, size = [await connection.read()], 0
        while not connection.is_read:
            size += len(parts[-1])
            if size > MAX_ANSWER_BYTES:
                raise Failure(Fault.REJECTED, 502, "the answer is too large; stream it")
            if on_growth:
                on_growth(size)
            parts.append(await connection.read())
        reply = Reply(connection.status, headers.for_client(connection.headers), b"".join(parts))
        if reply.status != 200:
            raise Failure.of_engine(reply)
        return reply

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if hasattr(self, "connection"):
            self._engines.pool.give_back(self._url, self.connection)
        if isinstance(error, httpx.TransportError):
            raise Failure.of_transport(error) from None


@dataclass
class BlockReleaser:
    """Frees the KV that a prefiller holds for a decode that will never be sent."""

    _engines: Engines
    _connector: Connector
    _view: View
    _passive_health: PassiveHealth
    tasks: Tasks = field(default_factory=Tasks)

    def release(self, params: Params, model: str | None, headers: Headers) -> None:
        body = self._connector.release_body(params)
        if body and len(self.tasks) < MAX_RELEASES:
            self.tasks.start(self._release(body, model, headers))

    async def _release(self, body: Body, model: str | None, headers: Headers) -> None:
        # Only a decoder can tell the prefiller. One that is draining does it as well as any.
        decoders = [
            backend
            for backend in self._view.backends.values()
            if backend.role == "decode" and (model is None or model in backend.models)
        ]
        avoided = self._passive_health.avoided
        decoders.sort(
            key=lambda each: (each.health != "up", each.address in avoided, random.random())
        )
        for decoder in decoders[:MAX_DECODERS_TRIED]:
            sent = asyncio.Event()
            with (
                contextlib.suppress(Failure, TimeoutError),
                Call(self._engines, decoder.url) as call,
            ):
                async with asyncio.timeout(RELEASE_SECONDS):
                    await call.post(b"/v1/completions", headers, body, sent.set)
                    await call.read()
            if sent.is_set():
                return
        logger.debug("no decoder could free a prefiller's blocks")
