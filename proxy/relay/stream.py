"""Moves a decoder's events into the answer, and the answer on to its sink."""

import asyncio
from collections.abc import Callable

from proxy.protocol import headers, sse
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.relay.answer import Answer
from proxy.relay.client import Sink
from proxy.relay.watchdog import NO_LIMIT, Watch
from proxy.telemetry.trace import Trace
from proxy.upstream.connection import Connection

# After the last event, the end of the HTTP body is awaited only so that the connection is reused.
LINGER_SECONDS = 0.5
CHECKS_PER_KEEP_ALIVE = 4
USUAL_KEEP_ALIVE_SECONDS = 5  # without --keep-alive, once we ourselves keep output back

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8")]


class EventStream:
    def __init__(self, answer: Answer, sink: Sink, trace: Trace) -> None:
        self.has_events = False  # from the current decoder, if only a preamble
        self._engines_headers = _EVENT_STREAM
        self._answer = answer
        self._sink = sink
        self._trace = trace
        # Apart from the answer, since they are no output: the request can still start again.
        self._comments = b""
        self._writing = asyncio.Lock()
        self._keeping_alive: asyncio.Task[None] | None = None

    @property
    def _is_wanted(self) -> bool:
        asked = self._answer.asked
        return asked.route.generates and asked.body.is_streamed

    def keep_alive(self, seconds: float | None) -> None:
        """Starts sending a comment whenever the client has had nothing for this long."""
        if seconds and self._is_wanted and not self._keeping_alive:
            self._keeping_alive = asyncio.create_task(self._keep_alive(seconds))

    def close(self) -> None:
        if self._keeping_alive:
            self._keeping_alive.cancel()

    def take_reply(self, reply: Reply) -> None:
        if self._sink.status:
            raise Failure(Fault.ERROR, 502, "the engine did not stream its answer")
        self._answer.take_reply(reply)

    async def relay(
        self,
        connection: Connection,
        watch: Watch,
        stall_timeout: float,
        on_first_token: Callable[[], None],
    ) -> None:
        answer, framer, sink = self._answer, sse.Framer(), self._sink
        self._engines_headers = headers.for_client(connection.headers)
        is_first = True

        def take(chunk: bytes) -> bool:
            """Returns False where there is more to do than one write that need not wait."""
            events = framer.feed(chunk)
            if answer.take_plain(events):
                watch.seconds_left = stall_timeout
            else:
                events = self._take_events(events)
                self.has_events |= bool(events)
                if not (events and answer.has_token):
                    return not (self._comments or answer.awaits_check)
                if b"data:" in events:  # other lines only show that its HTTP server is alive
                    watch.seconds_left = stall_timeout
                if is_first or self._comments or answer.is_complete or answer.awaits_check:
                    return False
                if not answer.unsent:
                    return True
            if not sink.try_to_write(answer.unsent):
                return False
            answer.last_sent, answer.unsent = answer.unsent, b""
            return True

        while await connection.pump(take):
            if is_first and answer.has_token:
                is_first = False
                watch.expect_tokens(stall_timeout)
                on_first_token()
            seconds_left, watch.seconds_left = watch.seconds_left, NO_LIMIT
            await self.flush()  # a slow client is not a stalled engine
            if answer.is_complete or answer.awaits_check:
                watch.seconds_left = LINGER_SECONDS
                await connection.read()
                return
            watch.seconds_left = seconds_left
        raise Failure(Fault.DISCONNECTED, 502, "the engine's stream ended early")

    async def flush(self) -> None:
        """Sends what is ready. A write is all or nothing, so a cancelled one is just repeated."""
        answer = self._answer
        if answer.whole:
            self._trace.note_reply(answer.whole.body)
            await self._sink.reply(answer.whole, self._trace.headers())
        elif answer.unsent or self._comments:
            if not answer.last_sent:
                self._trace.note_reply(answer.unsent)
            async with self._writing:
                await self._write(self._comments + answer.unsent, is_last=answer.is_complete)
            answer.last_sent = answer.unsent or answer.last_sent
            answer.unsent = self._comments = b""

    def _take_events(self, events: bytes) -> bytes:
        """Returns those that are not comments."""
        comments = b""
        if sse.has_comments(events):
            events, comments = sse.split_off_comments(events)
        self._answer.take_events(events)
        if self._answer.is_silent_by_choice:
            self.keep_alive(USUAL_KEEP_ALIVE_SECONDS)
        if comments and self._is_wanted and not self._answer.is_complete:
            self._comments += comments
        return events

    async def _write(self, data: bytes, is_last: bool) -> None:
        if not self._sink.status:
            head = [*self._engines_headers, *_STREAM_HEADERS, *self._trace.headers()]
            await self._sink.start(200, head)
        await self._sink.write(data, is_last)

    async def _keep_alive(self, seconds: float) -> None:
        answer, silent_checks, last_sent = self._answer, 0, b""
        while True:
            await asyncio.sleep(seconds / CHECKS_PER_KEEP_ALIVE)
            silent_checks = silent_checks + 1 if answer.last_sent is last_sent else 0
            last_sent = answer.last_sent
            async with self._writing:
                if silent_checks == CHECKS_PER_KEEP_ALIVE and not answer.is_complete:
                    silent_checks = 0
                    await self._write(sse.KEEP_ALIVE, is_last=False)
