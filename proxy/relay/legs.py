"""An attempt's two legs, the prefill and the decode. The connector says in which order."""

import asyncio
import copy
import dataclasses
import functools
import secrets
import time
from collections.abc import Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec
from msgspec.structs import replace

from proxy.config.fleet import FleetConfig
from proxy.config.settings import Settings
from proxy.connectors.base import Connector, Params
from proxy.core.aliases import Headers, Json
from proxy.core.placement import Charge, Leg
from proxy.core.tasks import Tasks
from proxy.fleet.progress import Progress
from proxy.protocol import sse
from proxy.protocol.attempt import Attempt, Handoff
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.headers import RANK, find
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Route
from proxy.protocol.token_ids import split_off_prompt_ids
from proxy.relay.answer import Answer
from proxy.relay.dialects import in_dialect_of
from proxy.relay.engines import BlockReleaser, Call, Engines
from proxy.relay.evictions import EndTokens
from proxy.relay.hints import NO_TAG
from proxy.relay.orphans import prefill_anywhere
from proxy.relay.placer import Placer
from proxy.relay.retries import RetryBudget, RetryState
from proxy.relay.stored import new_id, not_found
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
# Tokenizing this many takes an engine about 10 ms.
LONG_PROMPT_TOKENS = 4096
MAX_LASTING_PREFILLS = 1000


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


class _PrefillAnswer(msgspec.Struct):
    usage: Json | None = None
    kv_transfer_params: Fields | None = None

    def cached_tokens(self, route: Route) -> int | None:
        """NIXL's own count needs no flag on the engine, and that in the usage does."""
        told = (self.kv_transfer_params or {}).get("remote_prefill_cached_tokens")
        cached = route.cached_tokens(self.usage or {})
        return decode_or(None, told, int) if cached is None else cached


@dataclasses.dataclass(eq=False)
class Legs:
    """Of one attempt. Others are told only what cannot wait for its result."""

    _relay: Relay
    _placer: Placer
    _retry_state: RetryState
    _answer: Answer
    _stream: EventStream
    _trace: Trace

    def __post_init__(self) -> None:
        self._view = self._relay.scheduler.view
        self._decoders_params: Params = {}  # where the decode does not wait for the prefill
        self._asks_for_own_ids = self._is_prefill_orphaned = self.has_prefilled = False
        self._attempt = self._trace.latest = Attempt(time.monotonic())

    async def run(self, handoff: Handoff | None) -> None:
        """On the backends that the placer has now."""
        prefiller, self.decoder = self._placer.prefiller, self._placer.decoder
        self._sent_at = now = time.monotonic()
        self._note(
            prefiller=prefiller,
            decoder=self.decoder,
            route_reason=self._placer.route_reason,
            placed_at=now,
            decoder_awaited_at=now if handoff or not prefiller else 0,
            handoff=handoff,
        )
        self._trace.placed = self._attempt
        self._retry_state.placed(self._attempt)
        trace = self._trace
        self._request = self._request_for_engines()
        self._request_id = trace.id_prefix + trace.request_id
        may_be_known = trace.attempts or not trace.is_id_ours  # to an engine
        if self._relay.connector.pairs_by_request_id and may_be_known:
            self._request_id += b"-%s" % secrets.token_hex(8).encode()
        if prefiller and not handoff:
            await self._relay.connector.handshake(self, self._request, prefiller)
        else:
            await self.decode(handoff.params if handoff else {})

    def fail(self, failure: Failure) -> None:
        failure, request = copy.copy(failure), self._answer.request  # without its traceback
        if failure.fault is Fault.REFUSED and request.route.needs_one_engine(request.body):
            failure.fault, previous = (
                Fault.REJECTED,
                request.body.get("previous_response_id", "", str),
            )
            is_quoted = failure.engines_reply and previous.encode() in failure.engines_reply.body
            failure = not_found(previous) if failure.status == 404 and is_quoted else failure
        elif failure.fault is Fault.REFUSED and self._attempt.prefilled_at:
            failure.is_fleets_fault |= not failure.is_prefillers
        reply = failure.engines_reply if self._asks_for_own_ids and failure.status == 400 else None
        is_quoted = bool(reply and b"return_token_ids" in reply.body)
        self._note(failure=failure, may_refuse_ids=is_quoted)

    def end(self) -> Attempt:
        return replace(self._attempt, ended_at=time.monotonic())

    async def prefill(self, body: Body, headers: Headers, params: Params | None = None) -> Params:
        if self._view.gate.state != "awake" and not self._is_prefill_orphaned:
            await self._check_gate()
        if self._may_tokenize_once():
            body = body.changed(return_token_ids=True)
        self._sent_at = time.monotonic()
        try:
            data = await self._send_prefill(body, headers)
            self.has_prefilled = True
            return {} if self._is_prefill_orphaned else self._take_prefill(data, params)
        except Failure as failure:
            if self._is_prefill_orphaned:
                return {}
            raise failure.of_prefiller() from None

    def prefill_anywhere(self, body: Body, headers: Headers) -> None:
        relay, headers = self._relay, [*headers, (b"x-request-id", self._request_id)]
        if len(relay.lasting_prefills) < MAX_LASTING_PREFILLS:
            leg = replace(self._request, body=body, headers=headers)
            relay.lasting_prefills.start(
                prefill_anywhere(leg, relay.engines, self._view, self._placer.avoidance)
            )

    async def decode(
        self, params: Params, prefilling: Coroutine[Any, Any, object] | None = None
    ) -> None:
        span = self._span("decode", self.decoder, self._request.headers)
        with span as headers, self._watch_decoder() as watch:
            if not prefilling:
                self._await_decoder()
                return await self._send_decode(params, headers, watch)

            self._decoders_params = params
            task = asyncio.create_task(prefilling)
            task.add_done_callback(functools.partial(self._on_prefill_done, watch))
            try:
                await self._send_decode(params, headers, watch)
            except asyncio.CancelledError:  # it is we who leave a decoder that may be pulling
                if self._attempt.decode_sent_at and not task.done():
                    self._is_prefill_orphaned = not self._relay.connector.survives_cancelled_prefill
                raise
            finally:
                if self._is_prefill_orphaned:
                    self._placer.keep_prefiller_until(self._relay.lasting_prefills.adopt(task))
                else:
                    task.cancel()

    def _note(self, **changes: Any) -> Attempt:
        self._attempt = self._trace.latest = replace(self._attempt, **changes)
        return self._attempt

    def _span(self, leg: Leg, charge: Charge, given: Headers) -> AbstractContextManager[Headers]:
        """Gives the headers to send."""
        headers, spans = [*given, (b"x-request-id", self._request_id)], self._trace.spans
        if charge.rank is not None and not find(given, RANK):
            headers.append((RANK, b"%d" % charge.rank))
        return spans.leg(leg, charge, headers) if spans else nullcontext(headers)

    def _request_for_engines(self) -> Request:
        request, decoder = self._answer.request, self.decoder
        if backend := self._view.backends.get(decoder.backend):
            request = in_dialect_of(backend, request, self._placer.model, self._trace.attempts)
        if self._placer.awaits_counts:
            request = self._answer.asking_for_usage(request)
        if request.route.stores_answers and not request.body.is_set("request_id"):
            response_id = new_id(self._view.tags.get(decoder.backend, NO_TAG), request.hints)
            return request.with_body(request.body.changed(request_id=response_id))
        # SGLang refuses a streamed chat that asks for token ids.
        is_streamed_chat = "messages" in request.body.fields and request.body.is_streamed
        self._asks_for_own_ids = self._answer.are_ids_ours and is_streamed_chat
        if self._asks_for_own_ids and (
            (backend and not backend.capabilities.streams_chat_ids)
            or decoder.backend in self._retry_state.refusers_of_ids
            or decoder.backend in self._relay.scheduler.passive_health.refuse_ids
            or not (decoder.role == "mixed" or self._relay.connector.streams_chat_ids)
        ):
            self._asks_for_own_ids = False
            return request.with_body(request.body.changed(without=("return_token_ids",)))
        return request

    def _await_decoder(self) -> None:
        if not self._attempt.decoder_awaited_at:
            self._note(decoder_awaited_at=time.monotonic())

    def _on_prefill_done(self, decoders_watch: Watch, task: asyncio.Task[object]) -> None:
        """Without its prefill, a decoder would wait for minutes."""
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or self._answer.has_token or not decoders_watch.is_open:
            return
        if isinstance(error, Exception):
            decoders_watch.trip(error)
        else:
            self._await_decoder()
            decoders_watch.seconds_left = self._view.config.first_token_timeout

    async def _send_prefill(self, body: Body, headers: Headers) -> bytes:
        relay, request, prefiller = self._relay, self._request, self._attempt.prefiller
        assert prefiller
        watch = relay.watchdog.watch(prefiller, self._view.config.prefill_timeout, "the prefill")
        span = self._span("prefill", prefiller, headers)
        with span as headers, watch, Call(relay.engines, prefiller.url) as call:
            await call.post(request.target, headers, body)
            data, is_stream = (await call.read()).body, call.is_stream
        return _usage_event(request, data) if is_stream else data

    def _take_prefill(self, data: bytes, given: Params | None) -> Params:
        bare, ids = split_off_prompt_ids(data) if self._may_tokenize_once() else (data, b"")
        answer: _PrefillAnswer | None = decode_or(None, bare, _PrefillAnswer)
        if answer is None:
            raise Failure(Fault.ERROR, 502, "the prefiller's answer is not JSON")
        route, connector, attempt = self._request.route, self._relay.connector, self._attempt
        assert attempt.prefiller
        now, handoff = time.monotonic(), None
        # Copies, or they would keep the whole answer with its ids for as long as the stream lasts.
        own: Params = {name: raw.copy() for name, raw in (answer.kv_transfer_params or {}).items()}
        params = self._decoders_params or own
        has_dropped_kv = not params and route.has_ended_early(bare)
        if has_dropped_kv and not (connector.decoders_can_prefill or attempt.decode_sent_at):
            self.decoder = attempt.prefiller  # the answer is most likely empty again
        elif not attempt.decode_sent_at:
            params = params if has_dropped_kv else params or given or {}
            connector.check_params(params)
            handoff = Handoff(self._answer.request, params, now + HANDOFF_SECONDS, ids)

        tokens, cached = route.prompt_tokens(answer.usage or {}), answer.cached_tokens(route)
        attempt = self._note(prompt_tokens=tokens, cached_tokens=cached, handoff=handoff)
        self._placer.prefilled(now - self._sent_at, tokens, cached)
        self._answer.check_prefill(data, attempt)
        self._retry_state.prefilled(self._note(prefilled_at=now))
        return params

    async def _send_decode(self, params: Params, headers: Headers, watch: Watch) -> None:
        if self._view.gate.state != "awake":
            await self._check_gate()
        request = self._request
        try:
            with Call(self._relay.engines, self.decoder.url) as call:
                await call.post(request.target, headers, self._decode_body(params), self._on_sent)
                if call.is_stream:
                    timeout = self._view.config.stall_timeout
                    await self._stream.relay(call.connection, watch, timeout, self._got_first_token)
                else:
                    self._stream.take_reply(await call.read(self._answer.note_arriving))
        except asyncio.CancelledError:
            if self._may_hold_output_back() or not request.body.is_streamed:
                self._note(unseen_seconds=watch.silence)
            raise

    def _may_tokenize_once(self) -> bool:
        """Whether the prefiller's ids could spare the decoder a long tokenization."""
        request = self._request
        return (
            self._relay.connector.hands_over_ids
            and request.body.prompt.tokens >= LONG_PROMPT_TOKENS
            and not request.prompt_ids
            and self._context_of_decoder() > 0
            and request.route.takes_prompt_ids(request.body)
        )

    def _context_of_decoder(self) -> int:
        decoder = self._view.backends.get(self.decoder.backend)
        return decoder.context if decoder else 0

    def _decode_body(self, params: Params) -> Body:
        request, handoff = self._request, self._attempt.handoff
        if handoff and (ids := handoff.prompt_ids):
            # An engine that is given ids skips its own check of the length.
            needed = ids.count(b",") + 1 + request.route.output_limit(request.body)
            if needed < self._context_of_decoder():
                request = replace(request, prompt_ids=ids)
        return self._relay.connector.decode_body(request, params)

    async def _check_gate(self) -> None:
        """A sleeping engine would keep a leg until it wakes, when its prefiller's KV is gone."""
        if not await self._relay.scheduler.heartbeat.lets_admitted_requests_in():
            raise Failure(Fault.PARKED, 503, "the fleet is going to sleep")

    def _watch_decoder(self) -> Watch:
        config, body = self._view.config, self._answer.request.body
        # With its reasoning hidden, a model may be silent for as long as for a whole answer.
        is_heard = body.is_streamed and not body.hides_reasoning
        has_kv = self._attempt.handoff is not None
        seconds = config.first_token_timeout if has_kv or not is_heard else config.prefill_timeout
        watch = self._relay.watchdog.watch(self.decoder, seconds, "the first token")
        watch.can_move = lambda: self._answer.can_move() and self._placer.has_somewhere_to_go()
        watch.renewal = 0 if is_heard else seconds
        watch.extension = self._extension_of_silence
        self._stream.has_events = False
        return watch

    def _may_hold_output_back(self) -> bool:
        """A parser may keep a tool's whole argument, or reasoning, while the model goes on."""
        body = self._answer.request.body
        return body.hides_reasoning or body.is_set("tools", besides=b"[]")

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

    def _on_sent(self) -> None:
        self._retry_state.decode_sent(self._note(handoff=None, decode_sent_at=time.monotonic()))

    def _got_first_token(self) -> None:
        attempt = self._note(first_token_at=time.monotonic())
        if not self._placer.prefiller:
            self._placer.prefilled(attempt.first_token_at - self._sent_at)
        self._placer.got_first_token()
        self._retry_state.got_first_token(attempt)


def _usage_event(request: Request, events: bytes) -> bytes:
    """Of a prefiller that streams, as SGLang's does. An error among its events is raised."""
    payloads = [data for data in map(sse.data_of, sse.split_events(events)) if data]
    for data in payloads:
        request.route.kind_of(data, request.body)
    return next((data for data in reversed(payloads) if b'"usage"' in data), b"{}")
