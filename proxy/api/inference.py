"""The routes that reach engines, as plain ASGI endpoints."""

import asyncio
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from starlette.types import Receive, Scope, Send

from proxy.api.auth import Auth
from proxy.api.intake import Intake
from proxy.api.stored import StoredResponses
from proxy.config.tenants import Tenant
from proxy.core.memory import Room
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Route
from proxy.protocol.shortcut import EXTENSION
from proxy.relay.answer import Answer
from proxy.relay.billing import Billing
from proxy.relay.choices import MAX_CHOICES, Choices, must_fan_out
from proxy.relay.client import Client, ClientGone
from proxy.relay.exchange import Exchange, answer_for
from proxy.relay.hints import id_prefix, own_request_id, read_hints
from proxy.relay.legs import Relay
from proxy.scheduler.account import Account
from proxy.telemetry.recorder import Recorder
from proxy.telemetry.shape import Shape, Terms
from proxy.telemetry.trace import Trace
from proxy.telemetry.tracing import describe, end_span
from proxy.tenancy import isolated, with_allowed_model, with_model

if TYPE_CHECKING:
    from proxy.telemetry.otel import Tracer


class Parts(NamedTuple):
    """What the routes share."""

    relay: Relay
    auth: Auth
    intake: Intake
    billing: Billing
    recorder: Recorder
    stored: StoredResponses
    tracer: "Tracer | None"


AnswerFor = Callable[[Request], Answer]


class Inference:
    def __init__(self, route: Route, parts: Parts) -> None:
        self._route = route
        self._relay, self._auth, self._intake, self._billing = parts[:4]
        self._recorder, self._stored, self._tracer = parts[4:]
        self._is_trusted = not parts.relay.settings.untrusted_clients
        self._has_backend_key = bool(parts.relay.settings.backend_api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given_id = headers.get(b"x-request-id", b"")
        own_id = own_request_id(given_id)
        trace = Trace(own_id or given_id, scope["path"], bool(own_id), self._is_trusted)
        # Left in the scope, the shortcut would be in a cycle, and wait for the collector.
        client = Client(receive, send, scope.get("extensions", {}).pop(EXTENSION, None))
        answer: Answer | None = None
        account: Account | None = None
        room = Room()
        trace.traceparent = headers.get(b"traceparent", b"")
        if self._tracer:
            trace.spans = self._tracer.begin(headers)
            trace.traceparent = trace.spans.traceparent
        try:
            tenant = self._auth.check_inference(scope["headers"])
            request = await self._read(scope, headers, tenant, client, room, trace)
            request, answer_for = await self._prepare(request)
            if tenant:
                request = self._as_tenants(request, tenant, trace)
                account = self._billing.open(request, tenant)
            if must_fan_out(request, self._relay, account):
                at_once = (tenant and tenant.max_inflight) or MAX_CHOICES
                count = request.route.count_sequences(request.body)
                self._intake.add_choices(room, min(count, at_once))
                answer = choices = Choices(request, answer_for)
                serving = choices.run(self._relay, client, trace, account)
            else:
                answer = answer_for(request)
                serving = Exchange(self._relay, answer, client, trace, account).run()
            self._intake.follow(room, client, answer)
            await client.while_connected(serving)
            trace.finish("degraded" if trace.is_degraded else "ok")
        except ClientGone:
            trace.finish("disconnected")
        except Failure as failure:
            await self._report(failure, answer, client, trace)
        finally:
            self._intake.leave(room, client)
            trace.end(answer.count_tokens() if answer else 0, bool(answer and answer.whole))
            if account:
                self._billing.close(account, answer, trace)
                self._note_terms(account, trace)
            # After the last bytes have been written, so that the client does not wait for it.
            loop = asyncio.get_running_loop()
            loop.call_soon(self._record, trace, client.status, answer, account)

    def _record(
        self, trace: Trace, status: int, answer: Answer | None, account: Account | None
    ) -> None:
        if answer and self._route.generates and trace.attempts and trace.outcome != "rejected":
            trace.shape = self._shape_of(answer, account, trace)
        trace.log(status)
        self._recorder.record(trace, status)
        if trace.spans:
            view = self._relay.scheduler.view
            asked = answer and describe(answer.asked, *answer.count_prompt(), trace, view)
            end_span(trace, status, asked or {})

    def _note_terms(self, account: Account, trace: Trace) -> None:
        tenant = account.tenant
        trace.gives_way = account.was_capped or tenant.priority > self._relay.config.usual_priority
        has_targets = bool(tenant.first_token_target or tenant.token_target)
        trace.is_judged = has_targets or not trace.gives_way

    def _shape_of(self, answer: Answer, account: Account | None, trace: Trace) -> Shape:
        config, targets = self._relay.config, answer.asked.hints.targets
        (tokens, cached), use = answer.count_prompt(), trace.forecast and trace.forecast.cache_use
        shape = Shape.of(answer.asked, trace.base_model, tokens, cached)
        if use and not cached:  # most engines do not say, but the index knows
            shape.cached = min(use.cached, shape.tokens)
        if targets != (config.first_token_target, config.token_target):
            shape.targets = targets
        if account:
            shape.terms, shape.is_judged = Terms.of(account.tenant), trace.is_judged
        if (placed := trace.placed) and placed.decoder:
            ranks = placed.prefiller.rank if placed.prefiller else None, placed.decoder.rank
            shape.ranks = None if ranks == (None, None) else ranks
        return shape

    async def _read(
        self,
        scope: Scope,
        headers: dict[bytes, bytes],
        tenant: Tenant | None,
        client: Client,
        room: Room,
        trace: Trace,
    ) -> Request:
        from_client, view = scope["headers"], self._relay.scheduler.view
        trace.tenant = tenant.name if tenant else None
        # Before the upload, during which a key could be revoked, and so no longer be known as ours.
        for_engine = self._auth.for_engine(from_client)
        body = await self._intake.read(client, headers, self._route, room, trace.tenant)
        trace.model = trace.served_model = body.get("model", None, str)
        if tenant:
            # First, or another refusal could give a model away.
            body = with_allowed_model(body, tenant, view)
        hints = read_hints(headers, body, view, self._is_trusted, tenant)
        if self._route.stores_answers:
            body = await self._stored.finder.prepare(body, hints, for_engine)
        for_engine.append((b"content-type", body.content_type))
        if tenant or view.config.aliases or hints.model:
            body = with_model(body, tenant, hints, view)
            trace.served_model = body.get("model", None, str)
        if tenant or not self._is_trusted:  # or the engines would put it before other people's
            body = body.changed(without=("priority",))
            for_engine = [each for each in for_engine if each[0] != b"x-vllm-priority"]
        return Request(self._route, scope["query_string"], for_engine, body, hints=hints)

    def _as_tenants(self, request: Request, tenant: Tenant, trace: Trace) -> Request:
        view, route = self._relay.scheduler.view, self._route
        trace.id_prefix = b"" if trace.is_id_ours else id_prefix(tenant.name)
        if tenant.isolate_cache and route.runs_model and not route.generates:
            trace.unsalted_on = view.ignoring_salt(route.path)
        return isolated(request, tenant, view)

    async def _prepare(self, request: Request) -> tuple[Request, AnswerFor]:
        """The request as engines know it, and what makes an answer to it or to one choice."""
        return request, functools.partial(answer_for, relay=self._relay)

    async def _report(
        self, failure: Failure, answer: Answer | None, client: Client, trace: Trace
    ) -> None:
        if answer and client.status:
            trace.finish("broken", failure.cause)
            await client.write(
                self._route.error_events(failure, answer.opening, answer.last_sent), is_last=True
            )
        else:
            trace.is_turned_away = failure.fault is Fault.NO_ROOM
            trace.is_refused = failure.fault is Fault.REFUSED
            is_our_key = trace.is_refused and failure.status == 401 and self._has_backend_key
            is_failed = failure.is_fleets_fault or is_our_key
            trace.finish("failed" if is_failed else "rejected", failure.cause)
            await client.reply(self._route.error_reply(failure), trace.headers())
