"""One attempt's two legs: the prefill and the decode, one after the other or at once."""

import asyncio
import dataclasses
import time
from typing import NamedTuple

import msgspec

from proxy.aliases import Headers, Json
from proxy.config.fleet import FleetConfig
from proxy.relay import sse
from proxy.relay.answer import Answer
from proxy.relay.blame import Blame
from proxy.relay.blocks import BlockReleaser
from proxy.relay.body import Fields, decode_or
from proxy.relay.budget import RetryBudget
from proxy.relay.dialects.base import Dialect, Params, Prefill
from proxy.relay.engines import Call, Engines
from proxy.relay.failure import Failure, Fault
from proxy.relay.placer import Placer
from proxy.relay.request import Request
from proxy.relay.stream import EventStream
from proxy.relay.watchdog import Watch, Watchdog
from proxy.scheduler.placement import Charge
from proxy.scheduler.scheduler import Scheduler
from proxy.settings import Settings
from proxy.tasks import Tasks
from proxy.telemetry.trace import Trace

# A prefiller reuses its blocks after 30 s, and a decoder would read them without complaint.
HANDOFF_SECONDS = 15


@dataclasses.dataclass(frozen=True)
class Relay:
    """What the requests of one replica share."""

    settings: Settings
    scheduler: Scheduler
    dialect: Dialect
    engines: Engines
    watchdog: Watchdog
    releaser: BlockReleaser
    budget: RetryBudget
    lasting_prefills: Tasks  # those that outlive their attempt, for at most --prefill-timeout

    @property
    def config(self) -> FleetConfig:
        return self.scheduler.view.config


class Handoff(NamedTuple):
    """A finished prefill whose parameters no decoder has seen. They work only once."""

    request: Request
    params: Params
    expires: float


class _PrefillAnswer(msgspec.Struct):
    usage: Json | None = None
    kv_transfer_params: Fields | None = None


class Legs:
    def __init__(
        self,
        relay: Relay,
        placer: Placer,
        blame: Blame,
        answer: Answer,
        stream: EventStream,
        trace: Trace,
    ) -> None:
        self._relay = relay
        self._view = relay.scheduler.view
        self._placer = placer
        self._blame = blame
        self._answer = answer
        self._stream = stream
        self._trace = trace
        self._handoff: Handoff | None = None
        self._is_decode_sent = self._asks_for_own_ids = False

    @property
    def has_fresh_prefill(self) -> bool:
        handoff = self._handoff
        is_ours = handoff and handoff.request is self._answer.request
        return bool(handoff and is_ours and time.monotonic() < handoff.expires)

    async def run(self) -> None:
        prefiller, self._is_decode_sent = self._placer.prefiller, False
        request = self._request_for_engines()
        if prefiller and not self._handoff:
            self._trace.enter("prefill")
            with _BlamingThePrefiller():
                prefill = await self._relay.dialect.prefill(request, prefiller)
            if prefill.params:
                return await self._run_at_once(request, prefiller, prefill, prefill.params)
            self._take_prefill(await self._prefill(prefiller, prefill), prefill)
        self._trace.enter("decoder_wait")
        with self._watch_decoder(has_kv=bool(self._handoff)) as watch:
            return await self._decode(request, self._handoff.params if self._handoff else {}, watch)

    def free_blocks(self) -> None:
        if self._handoff and self._handoff.params:
            request = self._handoff.request
            self._relay.releaser.release(self._handoff.params, self._placer.model, request.headers)
        self._handoff = None

    def is_refusal_of_our_ids(self, failure: Failure) -> bool:
        """An engine that keeps its model cards from the probes shows its kind only this way."""
        if not (self._asks_for_own_ids and failure.status == 400 and failure.engines_reply):
            return False
        return b"return_token_ids" in failure.engines_reply.body

    def _request_for_engines(self) -> Request:
        """SGLang refuses a streamed chat that asks for token ids."""
        request, decoder = self._answer.request, self._placer.decoder
        self._asks_for_own_ids = self._answer.are_ids_ours and _is_streamed_chat(request)
        if self._asks_for_own_ids and (
            self._view.is_sglang(decoder.backend)
            or decoder.backend in self._relay.scheduler.suspicions.refuse_ids
            or not (decoder.role == "mixed" or self._relay.dialect.streams_chat_ids)
        ):
            self._asks_for_own_ids = False
            return request._replace(body=request.body.changed(without=("return_token_ids",)))
        return request

    async def _run_at_once(
        self, request: Request, prefiller: Charge, prefill: Prefill, params: Params
    ) -> None:
        """When either leg fails, the other is cancelled: it would wait for minutes."""
        is_abandoned = False

        async def prefill_beside(watch: Watch) -> None:
            try:
                data = await self._prefill(prefiller, prefill)
                if is_abandoned:
                    return
                self._take_prefill(data, prefill)
            except Failure as failure:
                if not self._answer.has_token:
                    watch.trip(failure)
                return
            if not self._answer.has_token:
                self._trace.enter("decoder_wait")
                watch.seconds_left = self._view.config.first_token_timeout

        with self._watch_decoder(has_kv=False) as watch:
            prefilling = asyncio.create_task(prefill_beside(watch))
            try:
                await self._decode(request, params, watch)
            except asyncio.CancelledError:  # it is we who leave a decoder that may be pulling
                is_pulling = self._is_decode_sent and not prefilling.done()
                is_abandoned = is_pulling and not self._relay.dialect.survives_cancelled_prefill
                raise
            finally:
                if is_abandoned:
                    self._relay.lasting_prefills.adopt(prefilling)
                    self._placer.keep_prefiller_until(prefilling)
                else:
                    prefilling.cancel()

    async def _prefill(self, prefiller: Charge, prefill: Prefill) -> bytes:
        if self._view.gate.state != "awake":
            await self._check_gate()
        relay, request = self._relay, self._answer.request
        headers = self._with_id(prefill.headers)
        watch = relay.watchdog.watch(
            prefiller.backend, self._view.config.prefill_timeout, "the prefill"
        )
        with _BlamingThePrefiller():
            with watch, Call(relay.engines, prefiller.url) as call:
                await call.post(request.target, headers, prefill.body)
                data, is_stream = (await call.read()).body, call.is_stream
            return _usage_event(request, data) if is_stream else data

    def _take_prefill(self, data: bytes, prefill: Prefill) -> None:
        with _BlamingThePrefiller():
            answer: _PrefillAnswer | None = decode_or(None, data, _PrefillAnswer)
            if answer is None:
                raise Failure(Fault.ERROR, 502, "the prefiller's answer is not JSON")
            if not self._is_decode_sent:
                params = prefill.params or answer.kv_transfer_params or {}
                self._relay.dialect.check_params(params)
                expires = time.monotonic() + HANDOFF_SECONDS
                self._handoff = Handoff(self._answer.request, params, expires)
            self._placer.prefilled()
            self._answer.check_prefill(data, answer.usage or {})
            self._blame.prefilled()

    async def _decode(self, request: Request, params: Params, watch: Watch) -> None:
        if self._view.gate.state != "awake":
            await self._check_gate()
        relay = self._relay
        with Call(relay.engines, self._placer.decoder.url) as call:
            await call.post(
                request.target,
                self._with_id(request.headers),
                relay.dialect.decode_body(request, params),
                on_sent=self._spend_handoff,
            )
            if call.is_stream:
                await self._stream.relay(
                    call.connection, watch, self._view.config.stall_timeout, self._got_first_token
                )
            else:
                self._stream.take_reply(await call.read())

    async def _check_gate(self) -> None:
        """A sleeping engine would keep a leg until it wakes, when its prefiller's KV is gone."""
        if not await self._relay.scheduler.membership.lets_admitted_requests_in():
            self.free_blocks()
            raise Failure(Fault.PARKED, 503, "the fleet is going to sleep")

    def _with_id(self, headers: Headers) -> Headers:
        return [*headers, (b"x-request-id", self._trace.request_id)]

    def _watch_decoder(self, has_kv: bool) -> Watch:
        config, body = self._view.config, self._answer.request.body
        seconds = config.first_token_timeout if has_kv else config.prefill_timeout
        watch = self._relay.watchdog.watch(self._placer.decoder.backend, seconds, "the first token")
        watch.can_move = lambda: self._answer.can_move() and self._placer.has_somewhere_to_go()
        # With its reasoning hidden, a model may be silent for as long as for a whole answer.
        if not (body.get("stream", False, bool) and body.get("include_reasoning", True, bool)):
            watch.seconds_left = watch.renewal = config.first_token_timeout
        return watch

    def _spend_handoff(self) -> None:
        self._handoff, self._is_decode_sent = None, True
        self._blame.decode_sent()

    def _got_first_token(self) -> None:
        self._trace.got_first_token()
        self._placer.got_first_token()
        self._blame.got_first_token()


class _BlamingThePrefiller:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Failure):
            error.is_prefillers = True


def _is_streamed_chat(request: Request) -> bool:
    return "messages" in request.body.fields and request.body.is_set("stream")


def _usage_event(request: Request, events: bytes) -> bytes:
    """Of a prefiller that streams, as SGLang's does. An error among its events is raised."""
    payloads = [data for data in map(sse.data_of, sse.split_events(events)) if data]
    for data in payloads:
        request.route.kind_of(data, request.body)
    return next((data for data in reversed(payloads) if b'"usage"' in data), b"{}")
