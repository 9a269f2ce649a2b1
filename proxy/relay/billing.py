"""The one rule for what a request costs its tenant, on every route and however it ends."""

import asyncio
import contextlib
import time

import httpx
import msgspec

from proxy.config.tenants import Tenant
from proxy.core.aliases import Json
from proxy.core.tasks import Tasks
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.relay import response_ids
from proxy.relay.answer import Answer
from proxy.relay.hints import model_of
from proxy.scheduler.account import Account, Tokens
from proxy.scheduler.scheduler import Scheduler
from proxy.store.usage import UsageBook
from proxy.telemetry.trace import ANSWERS, Trace

ASSUMED_TOKEN_SECONDS = 0.01  # until a model's pace is learned
# A background response is asked for its usage after 1 s, and then ever less often.
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 1, 30
MAX_BACKGROUND_SECONDS = 6 * 3600
MAX_BACKGROUND_RESPONSES = 10_000


class _Stored(msgspec.Struct):
    status: str = "queued"
    usage: Json | None = None


class Billing:
    def __init__(self, scheduler: Scheduler, book: UsageBook, client: httpx.AsyncClient) -> None:
        self.background = Tasks()
        self._scheduler = scheduler
        self._view = scheduler.view
        self._book = book
        self._client = client

    def open(self, request: Request, tenant: Tenant) -> Account:
        """Raises Failure for a model that the fleet lacks, or an answer that cannot be followed."""
        if _goes_on_alone(request) and len(self.background) >= MAX_BACKGROUND_RESPONSES:
            raise Failure(Fault.NO_ROOM, 429, "too many background responses are under way")
        base_model = self._view.base_models.get(model_of(request.body, self._view), "")
        return Account(tenant, base_model, request)

    def close(self, account: Account, answer: Answer, trace: Trace) -> None:
        """Corrects the tenant's rate and share, and adds to its usage."""
        request, model = answer.asked, self._model_of(answer.asked, account)
        used = charged = self._used(account, answer, trace)
        if used.prompt and not (used.output or answer.is_complete or request.body.is_set("stream")):
            steps = self._steps_of(account, trace)
            charged = used._replace(output=account.unseen_output(steps))
        if settlement := account.settlement(charged):
            self._scheduler.ledger.settle(settlement)
        trace.used_prompt = used.prompt, used.cached
        if trace.has_reached_an_engine:
            self._add(account, model, used, requests=1)
        elif trace.is_turned_away:
            self._add(account, model, used, refusals=1)
        if _goes_on_alone(request) and not answer.usage:
            self._follow(account, model, request, trace, used)

    def _used(self, account: Account, answer: Answer, trace: Trace) -> Tokens:
        """An error in place of an answer costs nothing, whichever engine gave it."""
        has_answer = trace.outcome in ANSWERS or answer.has_output
        is_given_up = trace.outcome == "disconnected" and trace.has_reached_an_engine
        if not (answer.asked.route.runs_model and (has_answer or is_given_up)):
            return Tokens()
        prompt, cached = answer.count_prompt()
        if _goes_on_alone(answer.asked) and not answer.usage:
            return Tokens(prompt, cached, trace.output_tokens)  # the rest follows
        return Tokens(prompt or account.guess.prompt, cached, trace.output_tokens)

    def _steps_of(self, account: Account, trace: Trace) -> float:
        """An engine tells nobody how far an unstreamed answer had got when its client left."""
        curve = self._scheduler.speeds.of(account.base_model).decode
        seconds = trace.total - trace.seconds["queue"] - trace.seconds["prefill"]
        return seconds / ((curve and curve.pace(account.guess.prompt)) or ASSUMED_TOKEN_SECONDS)

    def _model_of(self, request: Request, account: Account) -> str:
        """Always one of the fleet's own names, so that no client can add rows."""
        with contextlib.suppress(Failure):
            if model := model_of(request.body, self._view):
                return model
        return "" if request.body.is_set("model") else account.base_model

    def _add(self, account: Account, model: str, used: Tokens, **counts: int) -> None:
        tokens = ("prompt_tokens", "cached_tokens", "completion_tokens")
        self._book.add(account.tenant.name, model, **dict(zip(tokens, used, strict=True)), **counts)

    def _follow(
        self, account: Account, model: str, request: Request, trace: Trace, billed: Tokens
    ) -> None:
        """Bills the rest of a response that goes on without its client."""
        backend, route = self._view.backends.get(trace.decoder or ""), request.route
        if not (backend and trace.reply_id):
            return
        url, headers = backend.url + response_ids.path_of(trace.reply_id), request.headers

        async def bill_the_rest() -> None:
            usage = await self._usage_at(url, httpx.Headers(headers))
            whole = route.prompt_tokens(usage), route.cached_tokens(usage) or 0
            rest = zip((*whole, route.output_tokens(usage)), billed, strict=True)
            self._add(account, model, Tokens(*(max(0, now - paid) for now, paid in rest)))

        self.background.start(bill_the_rest())

    async def _usage_at(self, url: str, headers: httpx.Headers) -> Json:
        pause, deadline = FIRST_POLL_SECONDS, time.monotonic() + MAX_BACKGROUND_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(pause)
            pause = min(2 * pause, LAST_POLL_SECONDS)
            with contextlib.suppress(httpx.HTTPError):
                timeout = self._view.config.probe_timeout
                reply = await self._client.get(url, headers=headers, timeout=timeout)
                stored = decode_or(_Stored(), reply.content, _Stored)
                if reply.is_client_error or stored.status not in ("queued", "in_progress"):
                    return stored.usage or {}
        return {}


def _goes_on_alone(request: Request) -> bool:
    return request.route.stores_answers and request.body.is_set("background")
