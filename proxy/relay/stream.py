"""Moves a decoder's events into the answer, and the answer on to the client."""

from collections.abc import Callable

from proxy.aliases import Headers
from proxy.relay import headers, sse
from proxy.relay.answer import Answer
from proxy.relay.client import Client
from proxy.relay.failure import Failure, Fault
from proxy.relay.watchdog import NO_LIMIT, Watch
from proxy.upstream.connection import Connection

# After the last event, the end of the HTTP body is awaited only so that the connection is reused.
LINGER_SECONDS = 0.5

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class EventStream:
    def __init__(self, answer: Answer, client: Client, own_headers: Callable[[], Headers]) -> None:
        self._engines_headers: Headers = []
        self._answer = answer
        self._client = client
        self._own_headers = own_headers

    async def relay(
        self,
        connection: Connection,
        watch: Watch,
        stall_timeout: float,
        on_first_token: Callable[[], None],
    ) -> None:
        answer, framer, shortcut = self._answer, sse.Framer(), self._client.shortcut
        self._engines_headers = headers.for_client(connection.headers)
        is_first = True

        def take(chunk: bytes) -> bool:
            """Returns False where there is more to do than one write that need not wait."""
            events = framer.feed(chunk)
            if events:
                answer.take_events(events)
            if not (events and answer.has_token):
                return True
            if b"data:" in events:  # a comment only shows that the engine's HTTP server is alive
                watch.seconds_left = stall_timeout
            if is_first or answer.is_complete or not (shortcut and shortcut.can_stream):
                return False
            if answer.unsent:
                answer.last_sent, answer.unsent = answer.unsent, b""
                shortcut.write_chunk(answer.last_sent)
            return True

        while await connection.pump(take):
            if is_first:
                is_first = False
                watch.expect_tokens(stall_timeout)
                on_first_token()
            seconds_left, watch.seconds_left = watch.seconds_left, NO_LIMIT
            await self.flush()  # a slow client is not a stalled engine
            if answer.is_complete:
                watch.seconds_left = LINGER_SECONDS
                await connection.read()
                return
            watch.seconds_left = seconds_left
        raise Failure(Fault.DISCONNECTED, 502, "the engine's stream ended early")

    async def flush(self) -> None:
        """Sends what is ready. A write is all or nothing, so a cancelled one is just repeated."""
        answer, client = self._answer, self._client
        if answer.whole:
            await client.reply(answer.whole, self._own_headers())
        elif answer.unsent:
            is_written = False
            if not client.status:
                head = [*self._engines_headers, *_STREAM_HEADERS, *self._own_headers()]
                is_written = not answer.is_complete and client.try_stream(head, answer.unsent)
                if not is_written:
                    await client.start(200, head)
            if not is_written:
                await (client.end if answer.is_complete else client.write)(answer.unsent)
            answer.last_sent, answer.unsent = answer.unsent, b""
