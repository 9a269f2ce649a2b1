"""The client's side of a request, on plain ASGI.

Starlette's StreamingResponse costs more per event, and does not always notice a disconnect.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.types import Receive, Send

from proxy.relay.failure import Failure, Fault
from proxy.relay.reply import Headers, Reply


class ClientGone(Exception):
    pass


async def read_body(receive: Receive, declared_length: bytes, limit: int) -> bytes:
    parts: list[bytes] = []
    size = 0
    while max(size, int(declared_length or 0)) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGone
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if not message.get("more_body") and size <= limit:
            return b"".join(parts)
    raise Failure(Fault.REJECTED, 413, f"the request body is over {limit} bytes")


class Client:
    def __init__(self, receive: Receive, send: Send) -> None:
        self.status = 0  # until the headers are sent
        self.is_answered = False
        self._receive = receive
        self._send = send

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels the work and raises ClientGone if the client leaves before its answer."""
        try:
            async with asyncio.timeout(None) as scope:
                listener = asyncio.create_task(self._cancel_on_disconnect(scope))
                try:
                    await work
                finally:
                    listener.cancel()
        except TimeoutError:
            raise ClientGone from None

    async def reply(self, reply: Reply, extra: Headers) -> None:
        length = (b"content-length", b"%d" % len(reply.body))
        if not self.status:
            await self.start(reply.status, [*reply.headers, *extra, length])
        await self.end(reply.body)

    async def start(self, status: int, headers: Headers) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self.status = status

    async def write(self, data: bytes) -> None:
        """Waits while the client is slow to read."""
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data})
        self.is_answered = True

    async def _cancel_on_disconnect(self, scope: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.is_answered:  # ASGI reports a finished answer as a disconnect too
            scope.reschedule(0)
