"""Moves a decoder's events into the answer, and the answer on to the client."""

from collections.abc import AsyncIterator, Callable

from proxy.relay import sse
from proxy.relay.answer import Answer
from proxy.relay.client import Client
from proxy.relay.failure import Failure, Fault
from proxy.relay.reply import Headers
from proxy.relay.watchdog import NO_LIMIT, Watch

# After the last event, the end of the HTTP body is awaited only so that the connection is reused.
LINGER_SECONDS = 0.5

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class EventStream:
    def __init__(self, answer: Answer, client: Client, own_headers: Callable[[], Headers]) -> None:
        self.engines_headers: Headers = []
        self._answer = answer
        self._client = client
        self._own_headers = own_headers

    async def relay(
        self,
        chunks: AsyncIterator[bytes],
        watch: Watch,
        stall_timeout: float,
        on_first_token: Callable[[], None],
    ) -> None:
        answer, framer, is_first = self._answer, sse.Framer(), True
        async for chunk in chunks:
            events = framer.feed(chunk)
            if not events:
                continue
            answer.take_events(events)
            if not answer.has_token:
                continue
            if is_first:
                is_first = False
                watch.expect_tokens(stall_timeout)
                on_first_token()
            # A comment only shows that the engine's HTTP server is alive.
            seconds_left = stall_timeout if b"data:" in events else watch.seconds_left
            watch.seconds_left = NO_LIMIT  # a slow client is not a stalled engine
            await self.flush()
            if answer.is_complete:
                watch.seconds_left = LINGER_SECONDS
                await anext(chunks, None)
                return
            watch.seconds_left = seconds_left
        raise Failure(Fault.DISCONNECTED, 502, "the engine's stream ended early")

    async def flush(self) -> None:
        """Sends what is ready. A write is all or nothing, so a cancelled one is just repeated."""
        answer, client = self._answer, self._client
        if answer.whole:
            await client.reply(answer.whole, self._own_headers())
        elif answer.unsent:
            if not client.status:
                headers = [*self.engines_headers, *_STREAM_HEADERS, *self._own_headers()]
                await client.start(200, headers)
            events = bytes(answer.unsent)
            await (client.end if answer.is_complete else client.write)(events)
            answer.last_sent = events
            answer.unsent.clear()
