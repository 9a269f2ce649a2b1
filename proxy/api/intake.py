"""Takes in request bodies, within the budget of memory, and so that none stalls others for long."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from starlette.requests import Request
from starlette.types import Message, Receive

from proxy.api.errors import AdminError
from proxy.config.settings import Settings
from proxy.core.memory import REQUEST_BYTES, Memory, NoMemory, Room
from proxy.protocol.body import Body
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.form import Form
from proxy.protocol.routes.base import Route
from proxy.protocol.routes.completions import Completions
from proxy.protocol.shortcut import MAX_UNTAKEN_BYTES, THROTTLED_BYTES
from proxy.relay.answer import Answer
from proxy.relay.client import Client, ClientGone
from proxy.relay.watchdog import NO_LIMIT, Watchdog

# A larger body gets a pause between two passes over it, so that other requests' events get through.
MAX_UNPACED_BYTES = 4 * 1024**2
PAUSE_SECONDS = 0.002
MIN_BYTES_A_SECOND = 10_000  # or a stalled upload would keep its memory from others
# A tenant's larger bodies share memory apart from its smaller ones, and so never shut those out.
LARGE_BODY_BYTES = 64 * 1024
IDS_PER_BYTE = 1.5  # a completion's first event has the prompt's ids, which are this much larger
WAITER_BYTES = 16 * 1024  # its connection and its task
MAX_ADMIN_BODY_BYTES = 1024**2

# Waits until a body of this size may be read, and returns the size that it has made room for.
MakeRoom = Callable[[int], Awaitable[int]]


class Intake:
    def __init__(self, watchdog: Watchdog, settings: Settings) -> None:
        self.memory = Memory(max(settings.body_memory, settings.max_body_size))
        self._watchdog = watchdog
        self._limit = settings.max_body_size
        self._timeout = settings.body_timeout
        self._one_at_a_time = asyncio.Lock()

    async def read(
        self,
        client: Client,
        headers: dict[bytes, bytes],
        route: Route,
        room: Room,
        tenant: str | None,
    ) -> Body:
        declared = int(headers.get(b"content-length") or 0)
        room.owner = tenant, not 0 < declared <= LARGE_BODY_BYTES
        data: bytes | bytearray | None = None
        if client.shortcut and declared and self.memory.try_to_take(room, _need(declared, route)):
            data = client.shortcut.take_body(self._limit)
        if data is None:
            data = await self._upload(client, declared, route, room)
        room.body = len(data)
        if len(data) <= MAX_UNPACED_BYTES and not route.takes_form:
            body = Body.parse(data)
            _ = body.prompt  # now, so that all copies of the body share the reading
            return body
        async with self._one_at_a_time:  # which also bounds the copies that are made on the way
            if route.takes_form:
                return await asyncio.to_thread(Form.read, data, headers.get(b"content-type", b""))
            await asyncio.sleep(PAUSE_SECONDS)
            body = Body.parse(data)
            await asyncio.sleep(PAUSE_SECONDS)
            _ = body.prompt
            await asyncio.sleep(PAUSE_SECONDS)
        return body

    def add_choices(self, room: Room, count: int) -> None:
        """For so many at once, each of which is a request of its own. Raises Failure."""
        with _refusing():
            self.memory.grow(room, room.size + count * REQUEST_BYTES)

    def follow(self, room: Room, client: Client, answer: Answer) -> None:
        """From here on the request's room is what it is found to hold."""
        reserved, shortcut = room.size, client.shortcut

        def measure() -> int:
            size = room.body + answer.count_bytes() + REQUEST_BYTES
            size += shortcut.count_unsent() if shortcut else 0
            return size if answer.has_output else max(size, reserved)

        room.measure, room.throttle = measure, shortcut.throttle if shortcut else None

    def leave(self, room: Room, client: Client) -> None:
        """What a slow client has yet to take keeps its room."""
        room.measure = room.throttle = None
        unsent = 0
        if shortcut := client.shortcut:
            shortcut.throttle(False)
            if (unsent := shortcut.count_unsent()) > THROTTLED_BYTES:
                room.measure = shortcut.count_unsent
        self.memory.resize(room, unsent if room.measure else 0)

    async def _upload(
        self, client: Client, declared: int, route: Route, room: Room
    ) -> bytes | bytearray:
        async def make_room(size: int) -> int:
            if size:  # of a body of unknown length, which has outgrown its room
                with _refusing():
                    self.memory.grow(room, REQUEST_BYTES + 2 * size)
                return 2 * size
            size = declared or LARGE_BODY_BYTES
            if not (room.size or self.memory.try_to_take(room, _need(size, route))):
                watch.seconds_left = NO_LIMIT
                meanwhile = WAITER_BYTES + min(declared or MAX_UNTAKEN_BYTES, MAX_UNTAKEN_BYTES)
                with self._watchdog.watch_queue("memory for the request"), _refusing():
                    await self.memory.wait_for(room, _need(size, route), meanwhile)
                watch.seconds_left = self._timeout
            return size

        async def receive_in_time() -> Message:
            message = await client.receive()
            earned = len(message.get("body", b"")) / MIN_BYTES_A_SECOND
            watch.seconds_left = min(self._timeout, watch.seconds_left + earned)
            return message

        try:
            with self._watchdog.watch(None, self._timeout, "the body") as watch:
                watch.expiry = (Fault.REJECTED, 408)
                data = await read_body(receive_in_time, declared, self._limit, make_room)
        except Failure as failure:
            if failure.fault is Fault.NO_ROOM:
                await self._discard_body(client)
            raise
        self.memory.resize(room, _need(len(data), route))
        return data

    async def _discard_body(self, client: Client) -> None:
        """A connection that closed on an unread body would be reset, and its reply lost."""
        if client.shortcut and client.shortcut.discard_body():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    while (await client.receive()).get("more_body"):
                        pass


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except NoMemory:
        raise Failure(
            Fault.NO_ROOM, 503, "the replica has no memory left for the request"
        ) from None


def _need(size: int, route: Route) -> int:
    ids = IDS_PER_BYTE * size if isinstance(route, Completions) else 0
    return REQUEST_BYTES + size + round(ids)


async def read_body(
    receive: Receive, declared: int, limit: int, make_room: MakeRoom | None = None
) -> bytes | bytearray:
    body, size, allowed = bytearray(), 0, 0
    while max(size, declared) <= limit:
        if make_room and max(size, 1) > allowed:
            allowed = await make_room(size)
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGone
        part: bytes = message.get("body", b"")
        is_last = not message.get("more_body")
        if is_last and not size and len(part) <= limit:
            return part
        body = body or bytearray(declared)  # at once, since growing it would waste an eighth
        body[size : size + len(part)] = part
        size += len(part)
        if is_last and size <= limit:
            return body
    raise Failure(Fault.REJECTED, 413, f"the request body is over {limit} bytes")


async def read_admin_body(request: Request) -> Body:
    declared = int(request.headers.get("content-length") or 0)
    try:
        return Body.parse(await read_body(request.receive, declared, MAX_ADMIN_BODY_BYTES))
    except Failure as failure:
        raise AdminError(failure.status, failure.message) from None
    except ClientGone:
        raise AdminError(400, "the request body is incomplete") from None
