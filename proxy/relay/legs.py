"""An attempt's two legs, the prefill and the decode. The connector says in which order."""

import asyncio
import dataclasses
import functools
import secrets
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple

import msgspec

from proxy.config.fleet import FleetConfig
from proxy.config.settings import Settings
from proxy.connectors.base import Connector, Params
from proxy.core.aliases import Headers, Json
from proxy.core.backend import Backend
from proxy.core.placement import Charge
from proxy.core.tasks import Tasks
from proxy.fleet.progress import Progress
from proxy.protocol import sse
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.headers import RANK, find
from proxy.protocol.request import Request
from proxy.relay.answer import Answer
from proxy.relay.engines import BlockReleaser, Call, Engines
from proxy.relay.evictions import EndTokens
from proxy.relay.hints import NO_TAG
from proxy.relay.placer import Placer
from proxy.relay.response_ids import new_id
from proxy.relay.retries import RetryBudget, RetryState
from proxy.relay.stream import EventStream
from proxy.relay.watchdog import SWEEP_SECONDS, Watch, Watchdog
from proxy.scheduler.scheduler import Scheduler
from proxy.telemetry.trace import Trace

# A prefiller reuses its blocks after 30 s, and a decoder would read them without complaint.
HANDOFF_SECONDS = 15
# A busy engine may have lost a silent request. It is given up once even so slow a model would
# have reached its limit.
SLOWEST_TOKEN_SECONDS = 0.1
USUAL_OUTPUT_LIMIT = 32_000


@dataclasses.dataclass(frozen=True)
class Relay:
    """What the requests of one replica share."""

    settings: Settings
    scheduler: Scheduler
    connector: Connector
    engines: Engines
    watchdog: Watchdog
    releaser: BlockReleaser
    budget: RetryBudget
    lasting_prefills: Tasks  # those that outlive their attempt, for at most --prefill-timeout
    progress: Progress
    end_tokens: EndTokens

    @property
    def config(self) -> FleetConfig:
        return self.scheduler.view.config


class Handoff(NamedTuple):
    """A finished prefill whose parameters no decoder has seen. They work only once."""

    request: Request
    params: Params
    expires: float


class _Sending(NamedTuple):
    """What the legs of one attempt need, kept together for a prefill that outlives it."""

    request: Request  # as the engines get it
    request_id: bytes
    prefiller: Charge | None


class _PrefillAnswer(msgspec.Struct):
    usage: Json | None = None
    kv_transfer_params: Fields | None = None


class Legs:
    def __init__(
        self,
        relay: Relay,
        placer: Placer,
        retry_state: RetryState,
        answer: Answer,
        stream: EventStream,
        trace: Trace,
    ) -> None:
        self.unseen_seconds = 0.0  # in which a decoder that was left may have generated in silence
        self._relay = relay
        self._view = relay.scheduler.view
        self._placer = placer
        self._retry_state = retry_state
        self._answer = answer
        self._stream = stream
        self._trace = trace
        self._handoff: Handoff | None = None
        self._sending = _Sending(answer.request, b"", None)
        self._lasting: dict[asyncio.Task[Any] | None, _Sending] = {}  # prefills, by their task
        self._decoders_params: Params = {}  # where the decode does not wait for the prefill
        self._sent_at = 0.0
        self._is_decode_sent = self._asks_for_own_ids = False
        self._refused_ids: set[str] = set()  # decoders, for this request
        self._stand_in: Charge | None = None  # a prefiller that answers in its decoder's place

    @property
    def has_fresh_prefill(self) -> bool:
        handoff = self._handoff
        is_ours = handoff and handoff.request is self._answer.request
        return bool(handoff and is_ours and time.monotonic() < handoff.expires)

    @property
    def decoder(self) -> Charge:
        return self._stand_in or self._placer.decoder

    async def run(self) -> None:
        request_id = self._trace.id_for_engines
        if self._relay.connector.pairs_by_request_id and not self._trace.is_id_new:
            request_id += b"-%s" % secrets.token_hex(8).encode()
        request, prefiller = self._request_for_engines(), self._placer.prefiller
        self._sending = _Sending(request, request_id, prefiller)
        self._decoders_params, self._is_decode_sent = {}, False
        self._stand_in, self._stream.has_events, self.unseen_seconds = None, False, 0
        if self._handoff:
            await self.decode(self._handoff.params)
        elif prefiller:
            self._trace.enter("prefill")
            await self._relay.connector.handshake(self, request, prefiller)
        else:
            self._sent_at = time.monotonic()
            await self.decode({})
        self._learn_of_refusal()

    async def prefill(self, body: Body, headers: Headers, params: Params | None = None) -> Params:
        if not self._has_outlived_its_attempt():
            if self._view.gate.state != "awake":
                await self._check_gate()
            self._sent_at = time.monotonic()
        try:
            data = await self._send_prefill(body, headers)
            return {} if self._has_outlived_its_attempt() else self._take_prefill(data, params)
        except Failure as failure:
            if self._has_outlived_its_attempt():
                return {}
            raise failure.of_prefiller() from None

    async def decode(
        self, params: Params, prefilling: Coroutine[Any, Any, object] | None = None
    ) -> None:
        request, request_id, _ = self._sending
        headers = _headers_for(self.decoder, request_id, request.headers)
        span = self._trace.leg("decode", self.decoder, headers)
        if not prefilling:
            self._trace.enter("decoder_wait")
            with span as headers, self._watch_decoder(has_kv=bool(self._handoff)) as watch:
                return await self._send_decode(params, headers, watch)

        self._decoders_params, is_abandoned = params, False
        with span as headers, self._watch_decoder(has_kv=False) as watch:
            task = asyncio.create_task(prefilling)
            task.add_done_callback(functools.partial(self._on_prefill_done, watch))
            try:
                await self._send_decode(params, headers, watch)
            except asyncio.CancelledError:  # it is we who leave a decoder that may be pulling
                is_pulling = self._is_decode_sent and not task.done()
                is_abandoned = is_pulling and not self._relay.connector.survives_cancelled_prefill
                raise
            finally:
                if is_abandoned:
                    self._lasting[task] = self._sending
                    task.add_done_callback(self._lasting.pop)
                    self._placer.keep_prefiller_until(self._relay.lasting_prefills.adopt(task))
                else:
                    task.cancel()

    def free_blocks(self) -> None:
        if self._handoff and self._handoff.params:
            request = self._handoff.request
            self._relay.releaser.release(self._handoff.params, self._placer.model, request.headers)
        self._handoff = None

    def may_do_without_ids(self, failure: Failure) -> bool:
        """Whether it may be our own `return_token_ids` that the decoder has refused."""
        reply = failure.engines_reply if self._asks_for_own_ids and failure.status == 400 else None
        if is_quoted := bool(reply and b"return_token_ids" in reply.body):
            self._refused_ids.add(self.decoder.backend)
        return is_quoted

    def _learn_of_refusal(self) -> None:
        """An engine that keeps its model cards from the probes shows its kind only this way.

        Any 400 may quote the request, so a refusal counts only once it is answered without ids.
        """
        backend = self._refused_ids and self._view.backends.get(self.decoder.backend)
        if backend and backend.address in self._refused_ids and not backend.owned_by:
            self._relay.scheduler.passive_health.refuse_ids.add(backend.address)

    def _request_for_engines(self) -> Request:
        request, decoder = self._answer.request, self._placer.decoder
        backend = self._view.backends.get(decoder.backend)
        if backend and backend.capabilities.takes_adapter_after_base:
            request = _with_base_before_adapter(request, backend, self._placer.model)
        if request.route.stores_answers and not request.body.is_set("request_id"):
            response_id = new_id(self._view.tags.get(decoder.backend, NO_TAG), request.hints)
            return request._replace(body=request.body.changed(request_id=response_id))
        # SGLang refuses a streamed chat that asks for token ids.
        self._asks_for_own_ids = self._answer.are_ids_ours and _is_streamed_chat(request)
        if self._asks_for_own_ids and (
            (backend and not backend.capabilities.streams_chat_ids)
            or decoder.backend in self._refused_ids
            or decoder.backend in self._relay.scheduler.passive_health.refuse_ids
            or not (decoder.role == "mixed" or self._relay.connector.streams_chat_ids)
        ):
            self._asks_for_own_ids = False
            return request._replace(body=request.body.changed(without=("return_token_ids",)))
        return request

    def _has_outlived_its_attempt(self) -> bool:
        return bool(self._lasting) and asyncio.current_task() in self._lasting

    def _on_prefill_done(self, decoders_watch: Watch, task: asyncio.Task[object]) -> None:
        """Without its prefill, a decoder would wait for minutes."""
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or self._answer.has_token or not decoders_watch.is_open:
            return
        if isinstance(error, Exception):
            decoders_watch.trip(error)
        else:
            self._trace.enter("decoder_wait")
            decoders_watch.seconds_left = self._view.config.first_token_timeout

    async def _send_prefill(self, body: Body, headers: Headers) -> bytes:
        is_lasting = self._has_outlived_its_attempt()
        sending = self._lasting[asyncio.current_task()] if is_lasting else self._sending
        relay, (request, request_id, prefiller) = self._relay, sending
        assert prefiller
        watch = relay.watchdog.watch(prefiller, relay.config.prefill_timeout, "the prefill")
        headers = _headers_for(prefiller, request_id, headers)
        span = self._trace.leg("prefill", prefiller, headers)
        with span as headers, watch, Call(relay.engines, prefiller.url) as call:
            await call.post(request.target, headers, body)
            data, is_stream = (await call.read()).body, call.is_stream
        return _usage_event(request, data) if is_stream else data

    def _take_prefill(self, data: bytes, given: Params | None) -> Params:
        answer: _PrefillAnswer | None = decode_or(None, data, _PrefillAnswer)
        if answer is None:
            raise Failure(Fault.ERROR, 502, "the prefiller's answer is not JSON")
        route, connector = self._sending.request.route, self._relay.connector
        params = self._decoders_params or answer.kv_transfer_params or {}
        has_dropped_kv = not params and route.has_ended_early(data)
        if has_dropped_kv and not (connector.decoders_can_prefill or self._is_decode_sent):
            self._stand_in = self._sending.prefiller  # the answer is most likely empty again
        elif not self._is_decode_sent:
            params = params if has_dropped_kv else params or given or {}
            connector.check_params(params)
            expires = time.monotonic() + HANDOFF_SECONDS
            self._handoff = Handoff(self._answer.request, params, expires)

        tokens, cached = route.prompt_tokens(answer.usage or {}), self._cached_tokens(answer)
        self._placer.prefilled(time.monotonic() - self._sent_at, tokens, cached)
        self._answer.check_prefill(data, tokens, cached)
        self._retry_state.prefilled()
        return params

    def _cached_tokens(self, answer: _PrefillAnswer) -> int | None:
        """NIXL's own count needs no flag on the engine, and that in the usage does."""
        told = (answer.kv_transfer_params or {}).get("remote_prefill_cached_tokens")
        cached = self._sending.request.route.cached_tokens(answer.usage or {})
        return decode_or(None, told, int) if cached is None else cached

    async def _send_decode(self, params: Params, headers: Headers, watch: Watch) -> None:
        if self._view.gate.state != "awake":
            await self._check_gate()
        relay, request = self._relay, self._sending.request
        try:
            with Call(relay.engines, self.decoder.url) as call:
                await call.post(
                    request.target,
                    headers,
                    relay.connector.decode_body(request, params),
                    on_sent=self._spend_handoff,
                )
                if call.is_stream:
                    timeout = self._view.config.stall_timeout
                    await self._stream.relay(call.connection, watch, timeout, self._got_first_token)
                else:
                    self._stream.take_reply(await call.read(self._answer.note_arriving))
        except asyncio.CancelledError:
            if self._may_hold_output_back() or not request.body.get("stream", False, bool):
                self.unseen_seconds = watch.silence
            raise

    async def _check_gate(self) -> None:
        """A sleeping engine would keep a leg until it wakes, when its prefiller's KV is gone."""
        if not await self._relay.scheduler.heartbeat.lets_admitted_requests_in():
            self.free_blocks()
            raise Failure(Fault.PARKED, 503, "the fleet is going to sleep")

    def _watch_decoder(self, has_kv: bool) -> Watch:
        config, body = self._view.config, self._answer.request.body
        seconds = config.first_token_timeout if has_kv else config.prefill_timeout
        watch = self._relay.watchdog.watch(self.decoder, seconds, "the first token")
        watch.can_move = lambda: self._answer.can_move() and self._placer.has_somewhere_to_go()
        # With its reasoning hidden, a model may be silent for as long as for a whole answer.
        if not (body.get("stream", False, bool) and body.get("include_reasoning", True, bool)):
            watch.seconds_left = watch.renewal = config.first_token_timeout
        watch.extension = self._extension_of_silence
        return watch

    def _may_hold_output_back(self) -> bool:
        """A parser may keep a tool's whole argument, or reasoning, while the model goes on."""
        body = self._answer.request.body
        return body.is_set("tools", besides=b"[]") or not body.get("include_reasoning", True, bool)

    def _extension_of_silence(self, silence: float) -> float:
        request, ranks = self._answer.request, self._relay.scheduler.rank_health
        limit = request.route.output_limit(request.body) or USUAL_OUTPUT_LIMIT
        is_plausible = self._stream.has_events and silence < limit * SLOWEST_TOKEN_SECONDS
        if not (is_plausible and self._may_hold_output_back()) or ranks.may_be_hung(self.decoder):
            return 0
        if self.decoder.rank is None:  # the counters that move may be another rank's
            ranks.doubt(self.decoder, avoid=False)
        is_generating = self._relay.progress.is_generating(self.decoder)
        if is_generating is None:
            return SWEEP_SECONDS
        return self._view.config.stall_timeout if is_generating else 0

    def _spend_handoff(self) -> None:
        self._handoff, self._is_decode_sent = None, True
        self._retry_state.decode_sent()

    def _got_first_token(self) -> None:
        self._trace.got_first_token()
        if self._placer.decoder.role == "mixed":
            self._placer.prefilled(time.monotonic() - self._sent_at)
        self._placer.got_first_token()
        self._retry_state.got_first_token()


def _headers_for(charge: Charge, request_id: bytes, given: Headers) -> Headers:
    headers = [*given, (b"x-request-id", request_id)]
    if charge.rank is not None and not find(given, RANK):
        headers.append((RANK, b"%d" % charge.rank))
    return headers


def _with_base_before_adapter(request: Request, backend: Backend, model: str | None) -> Request:
    """SGLang lists an adapter by its own name, but answers that name with the base model."""
    if model not in backend.models[1:]:
        return request
    if request.route.stores_answers:
        raise Failure(Fault.REJECTED, 400, "SGLang would answer /v1/responses without the adapter")
    return request._replace(body=request.body.changed(model=f"{backend.base_model}:{model}"))


def _is_streamed_chat(request: Request) -> bool:
    return "messages" in request.body.fields and request.body.is_set("stream")


def _usage_event(request: Request, events: bytes) -> bytes:
    """Of a prefiller that streams, as SGLang's does. An error among its events is raised."""
    payloads = [data for data in map(sse.data_of, sse.split_events(events)) if data]
    for data in payloads:
        request.route.kind_of(data, request.body)
    return next((data for data in reversed(payloads) if b'"usage"' in data), b"{}")
