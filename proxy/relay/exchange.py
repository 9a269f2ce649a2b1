"""One request's life: reserve, prefill, decode, try again if need be, and release."""

import asyncio
import dataclasses
import time
from typing import NamedTuple

from proxy.relay import sse
from proxy.relay.blocks import BlockReleaser
from proxy.relay.body import Body
from proxy.relay.client import Client
from proxy.relay.cost import cost_of
from proxy.relay.dialect import Dialect, Params
from proxy.relay.engines import Answer, Engines
from proxy.relay.failure import Failure
from proxy.relay.placer import Placer
from proxy.relay.reply import Headers
from proxy.relay.stream import EventStream, evicted
from proxy.relay.watchdog import NO_LIMIT, Watch, Watchdog
from proxy.scheduler.placement import Charge
from proxy.scheduler.scheduler import Scheduler
from proxy.settings import Settings
from proxy.telemetry.trace import Attempt, Trace

# A prefiller reuses its blocks after 30 s, and a decoder would read them without complaint.
HANDOFF_SECONDS = 15
MAX_RETRY_DELAY_SECONDS = 30

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@dataclasses.dataclass(frozen=True)
class Relay:
    """What the requests of one replica share."""

    settings: Settings
    scheduler: Scheduler
    dialect: Dialect
    engines: Engines
    watchdog: Watchdog
    releaser: BlockReleaser


class Request(NamedTuple):
    path: str
    query: bytes
    headers: Headers
    body: Body


class Handoff(NamedTuple):
    """A finished prefill whose parameters no decoder has seen. They work only once."""

    params: Params
    expires: float


class Exchange:
    def __init__(self, relay: Relay, request: Request, client: Client, trace: Trace) -> None:
        self._relay = relay
        self._settings = relay.settings
        self._request = request
        self._client = client
        self._trace = trace
        cost = cost_of(request.body, relay.settings)
        self._placer = Placer(relay.scheduler, relay.settings, request.body, cost)
        self._handoff: Handoff | None = None

    async def run(self) -> None:
        """Answers the client, or raises the Failure of the last attempt."""
        try:
            for number in range(1, self._settings.max_retries + 1):
                is_last = number == self._settings.max_retries
                try:
                    return await self._attempt(is_last)
                except Failure as failure:
                    if self._client.is_answered:
                        return None
                    self._trace.attempts[-1].cause = failure.cause
                    self._placer.blame(failure.fault)
                    if is_last or self._client.status or not failure.can_retry:
                        raise
                self._trace.enter(None)
                if not self._handoff:
                    self._placer.release()
                await asyncio.sleep(self._retry_delay(number))
        finally:
            self._release()

    async def _attempt(self, is_last: bool) -> None:
        placer, attempt = self._placer, Attempt()
        self._trace.attempts.append(attempt)

        self._trace.enter("queue")
        is_fresh = self._handoff and time.monotonic() < self._handoff.expires
        if not (is_fresh and await placer.swap_decoder()):
            self._release()
            await placer.reserve(is_last)
        prefiller, decoder = placer.prefiller, placer.decoder
        attempt.prefill = prefiller.backend if prefiller else None
        attempt.decode = decoder.backend
        self._trace.is_degraded = placer.is_degraded

        if prefiller and not self._handoff:
            self._trace.enter("prefill")
            self._handoff = await self._prefill(prefiller)
            placer.prefilled()

        self._trace.enter("decoder_wait")
        await self._decode(decoder)

    async def _prefill(self, prefiller: Charge) -> Handoff:
        relay, (path, query, headers, body) = self._relay, self._request
        async with (
            relay.watchdog.watch(prefiller.backend, self._settings.prefill_timeout, "the prefill"),
            relay.engines.post(
                prefiller.url + path, query, headers, relay.dialect.prefill_body(body)
            ) as answer,
        ):
            params = relay.dialect.read_params((await answer.read()).body)
        return Handoff(params, time.monotonic() + HANDOFF_SECONDS)

    async def _decode(self, decoder: Charge) -> None:
        relay, (path, query, headers, body) = self._relay, self._request
        params = self._handoff.params if self._handoff else None
        async with (
            relay.watchdog.watch(decoder.backend, self._patience(), "the first token") as watch,
            relay.engines.post(
                decoder.url + path,
                query,
                headers,
                relay.dialect.decode_body(body, params),
                on_sent=self._spend_handoff,
            ) as answer,
        ):
            if answer.is_stream:
                return await self._stream(answer, watch)
            reply = await answer.read()
        if sse.is_eviction(reply.body) and body.can_be_evicted():
            raise evicted()
        self._placer.release()
        return await self._client.reply(reply, self._trace.headers())

    async def _stream(self, answer: Answer, watch: Watch) -> None:
        events = EventStream(answer.chunks, watch, self._request.body.can_be_evicted())
        await events.wait_for_output()
        self._placer.got_first_token()
        await self._client.start(200, [*answer.headers, *_STREAM_HEADERS, *self._trace.headers()])
        await events.relay_to(self._client, self._settings.stall_timeout)

    def _patience(self) -> float:
        if not self._request.body.wants_stream:
            return NO_LIMIT  # it ends when the engine fails its probes
        if self._handoff:
            return self._settings.first_token_timeout
        return self._settings.prefill_timeout

    def _retry_delay(self, attempts: int) -> float:
        if self._settings.retry_interval is not None:
            return self._settings.retry_interval
        return min(self._settings.retry_delay * 2.0 ** (attempts - 1), MAX_RETRY_DELAY_SECONDS)

    def _spend_handoff(self) -> None:
        self._handoff = None

    def _release(self) -> None:
        """Gives back all that the request holds. It never waits, so it cannot be cancelled."""
        self._placer.release()
        if self._handoff and self._handoff.params:
            model, headers = self._placer.model, self._request.headers
            self._relay.releaser.release(self._handoff.params, model, headers)
        self._handoff = None
