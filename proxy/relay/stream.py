"""Carries a decoder's events to the client: whole, in order, and with an honest end."""

from collections.abc import AsyncIterator

import msgspec

from proxy.relay import sse
from proxy.relay.body import decode_or
from proxy.relay.client import Client
from proxy.relay.failure import Failure, Fault
from proxy.relay.reply import JSON_TYPE, Reply
from proxy.relay.sse import Kind
from proxy.relay.watchdog import NO_LIMIT, Watch

# After [DONE], the end of the HTTP body is awaited only so that the connection can be reused.
LINGER_SECONDS = 0.5


class EventStream:
    def __init__(self, chunks: AsyncIterator[bytes], watch: Watch, can_be_evicted: bool) -> None:
        self._chunks = chunks
        self._watch = watch
        self._can_be_evicted = can_be_evicted
        self._framer = sse.Framer()
        self._first = b""

    async def wait_for_output(self) -> None:
        """Holds events back until one is more than a role.

        A decoder whose prefiller has died sends the role and then an error, and up to here
        the request can still be tried again.
        """
        held = bytearray()
        while len(held) <= sse.MAX_EVENT_BYTES:
            events = self._framer.feed(await self._read())
            held += events
            for event in sse.split_events(events):
                if self._kind_of(event) is not Kind.PREAMBLE:
                    self._first = bytes(held)
                    return
        raise Failure.own(Fault.ERROR, 502, "the engine sent too much before its first token")

    async def relay_to(self, client: Client, stall_timeout: float) -> None:
        watch = self._watch
        watch.is_streaming, watch.awaited = True, "the next token"
        events, self._first = self._first, b""
        while True:
            if events:
                watch.seconds_left = NO_LIMIT  # a slow client is not a stalled engine
                if sse.may_be_special(events):
                    await self._relay_with_care(events, client)
                    if client.is_answered:
                        break
                else:
                    await client.write(events)
                watch.seconds_left = stall_timeout
            events = self._framer.feed(await self._read())
        watch.seconds_left = LINGER_SECONDS
        await anext(self._chunks, None)

    async def _read(self) -> bytes:
        try:
            return await self._chunks.__anext__()
        except StopAsyncIteration:
            raise Failure.own(Fault.DISCONNECTED, 502, "the engine's stream ended early") from None

    async def _relay_with_care(self, events: bytes, client: Client) -> None:
        end = 0
        for event in sse.split_events(events):
            try:
                kind = self._kind_of(event)
            except Failure:
                await client.write(events[:end])
                raise
            end += len(event)
            if kind is Kind.DONE:
                await client.end(events[:end])
                return
        await client.write(events)

    def _kind_of(self, event: bytes) -> Kind:
        data = sse.data_of(event)
        kind = sse.kind_of(data)
        if kind is Kind.ERROR:
            raise _failure_of_event(data)
        if kind is Kind.EVICTED and self._can_be_evicted:
            raise evicted()
        return kind


def evicted() -> Failure:
    return Failure.own(Fault.OVERLOADED, 503, "the decoder ran out of room for this request")


class _Error(msgspec.Struct):
    code: int = 500


def _failure_of_event(data: bytes) -> Failure:
    fields: dict[str, msgspec.Raw] = decode_or({}, data, dict[str, msgspec.Raw])
    code = decode_or(_Error(), fields.get("error"), _Error).code
    status = code if 400 <= code <= 599 else 500
    return Failure.of_engine(Reply(status, [JSON_TYPE], data), f"error event {status}")
