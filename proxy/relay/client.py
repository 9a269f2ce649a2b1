"""Where an answer goes: to a client, into another answer, or nowhere."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.types import Receive, Send

from proxy.core.aliases import Headers
from proxy.core.tasks import Interruption
from proxy.protocol.errors import Reply
from proxy.protocol.shortcut import Shortcut


class ClientGone(Exception):
    pass


class Sink:
    """Takes an answer's output. This one drops it, for a caller that reads the Answer itself."""

    status = 0  # until the headers are sent
    is_answered = False

    async def reply(self, reply: Reply, extra: Headers) -> None:
        if not self.status:
            headers = [*reply.headers, *extra, (b"content-length", b"%d" % len(reply.body))]
            await self.start(reply.status, headers)
        await self.write(reply.body, is_last=True)

    async def start(self, status: int, headers: Headers) -> None:
        self.status = status

    async def write(self, data: bytes, is_last: bool = False) -> None:
        """Waits while the reader is slow."""
        self.is_answered = is_last

    def try_to_write(self, data: bytes) -> bool:
        """The fast path for tokens, which fails rather than wait."""
        return False


class Client(Sink):
    """On plain ASGI. Starlette's StreamingResponse costs more, and can miss a disconnect."""

    def __init__(self, receive: Receive, send: Send, shortcut: Shortcut | None = None) -> None:
        self.shortcut = shortcut
        self.receive = receive
        self._send = send

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels the work and raises ClientGone if the client leaves before its answer."""
        with Interruption() as block:

            def leave() -> None:
                if not self.is_answered:  # ASGI reports a finished answer as a disconnect too
                    block.trip(ClientGone())

            shortcut, listener = self.shortcut, None
            if shortcut and not shortcut.is_disconnected:
                shortcut.call_on_disconnect(leave)
            else:
                listener = asyncio.create_task(self._call_on_disconnect(leave))
            try:
                await work
            finally:
                if listener:
                    listener.cancel()
                elif shortcut:
                    shortcut.call_on_disconnect(None)

    async def start(self, status: int, headers: Headers) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self.status = status

    async def write(self, data: bytes, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self.is_answered = is_last

    def try_to_write(self, data: bytes) -> bool:
        return self.shortcut is not None and self.shortcut.try_to_write(data)

    async def _call_on_disconnect(self, callback: Callable[[], None]) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        callback()
