"""Takes in request bodies. Large ones share a budget of memory, and stall nobody for long."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.types import Message, Receive

from proxy.api.errors import AdminError
from proxy.config.settings import Settings
from proxy.protocol.body import Body
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.form import Form
from proxy.relay.client import Client, ClientGone
from proxy.relay.watchdog import NO_LIMIT, Watchdog

# A larger body gets a pause between two passes over it, so that other requests' events get through.
MAX_UNPACED_BYTES = 4 * 1024**2
PAUSE_SECONDS = 0.002
MIN_BYTES_A_SECOND = 10_000  # or a stalled upload would keep its memory from others
LARGE_BODY_BYTES = 1024**2
MAX_ADMIN_BODY_BYTES = 1024**2

# Waits until a large body of at most this size may be read.
MakeRoom = Callable[[int], Awaitable[None]]


class Room:
    """The memory that one body takes, until its request ends."""

    __slots__ = ("size",)

    def __init__(self) -> None:
        self.size = 0


class Intake:
    def __init__(self, watchdog: Watchdog, settings: Settings) -> None:
        self._watchdog = watchdog
        self._limit = settings.max_body_size
        self._timeout = settings.body_timeout
        self._free = max(settings.body_memory, settings.max_body_size)
        self._has_freed = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()

    async def read(
        self, client: Client, declared_length: bytes, room: Room, form_type: bytes | None
    ) -> Body:
        small = min(self._limit, LARGE_BODY_BYTES)
        data: bytes | bytearray | None = (
            client.shortcut.take_body(small) if client.shortcut else None
        )
        if data is None:
            data = await self._upload(client.receive, declared_length, room)
        if form_type is not None:
            return await asyncio.to_thread(Form.read, data, form_type)
        if len(data) <= MAX_UNPACED_BYTES:
            body = Body.parse(data)
            _ = body.prompt  # now, so that all copies of the body share the reading
            return body
        async with self._one_at_a_time:
            await asyncio.sleep(PAUSE_SECONDS)
            body = Body.parse(data)
            await asyncio.sleep(PAUSE_SECONDS)
            _ = body.prompt
            await asyncio.sleep(PAUSE_SECONDS)
        return body

    async def _upload(
        self, receive: Receive, declared_length: bytes, room: Room
    ) -> bytes | bytearray:
        async def make_room(size: int) -> None:
            watch.seconds_left = NO_LIMIT
            with self._watchdog.watch_queue("memory for a large body"):
                while self._free < size:
                    self._has_freed.clear()
                    await self._has_freed.wait()
            self.resize(room, size)
            watch.seconds_left = self._timeout

        async def receive_in_time() -> Message:
            message = await receive()
            earned = len(message.get("body", b"")) / MIN_BYTES_A_SECOND
            watch.seconds_left = min(self._timeout, watch.seconds_left + earned)
            return message

        with self._watchdog.watch("", self._timeout, "the body") as watch:
            watch.expiry = (Fault.REJECTED, 408)
            data = await read_body(receive_in_time, declared_length, self._limit, make_room)
        if room.size:
            self.resize(room, len(data))
        return data

    def resize(self, room: Room, size: int) -> None:
        if size < room.size:
            self._has_freed.set()
        self._free += room.size - size
        room.size = size


async def read_body(
    receive: Receive, declared_length: bytes, limit: int, make_room: MakeRoom | None = None
) -> bytes | bytearray:
    body, size = bytearray(), int(declared_length or 0)
    while size <= limit:
        if make_room and size > LARGE_BODY_BYTES:
            await make_room(size if declared_length else limit)
            make_room = None
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGone
        part: bytes = message.get("body", b"")
        size = max(size, len(body) + len(part))
        if not (body or message.get("more_body")) and size <= limit:
            return part
        body += part
        if not message.get("more_body") and size <= limit:
            return body
    raise Failure(Fault.REJECTED, 413, f"the request body is over {limit} bytes")


async def read_admin_body(request: Request) -> Body:
    length = request.headers.get("content-length", "").encode()
    try:
        return Body.parse(await read_body(request.receive, length, MAX_ADMIN_BODY_BYTES))
    except Failure as failure:
        raise AdminError(failure.status, failure.message) from None
    except ClientGone:
        raise AdminError(400, "the request body is incomplete") from None
