"""The one rule for what a request costs its tenant, on every route and however it ends."""

import asyncio
import contextlib
import functools
import math
import time
from collections import Counter

import httpx
import msgspec

from proxy.config.tenants import Tenant
from proxy.core.aliases import Json
from proxy.core.tasks import Tasks
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Route
from proxy.relay.answer import Answer
from proxy.relay.hints import model_of
from proxy.relay.stored import path_of
from proxy.scheduler.account import Account, Tokens
from proxy.scheduler.scheduler import Scheduler
from proxy.store.usage import UsageBook
from proxy.telemetry.trace import ANSWERS, Trace
from proxy.upstream.transport import get_within

ASSUMED_TOKEN_SECONDS = 0.01  # until a model's pace is learned
# A background response is asked for its usage after 1 s, and then ever less often.
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 1, 30
MAX_BACKGROUND_SECONDS = 6 * 3600
MAX_BACKGROUND_RESPONSES = 10_000
DAY_SECONDS = 24 * 3600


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
        self._expected = Counter[str]()  # tokens of the open requests, by tenant

    def open(self, request: Request, tenant: Tenant) -> Account:
        """Raises Failure for an unknown model, a spent quota, or too many in the background."""
        if _goes_on_alone(request) and len(self.background) >= MAX_BACKGROUND_RESPONSES:
            raise Failure(Fault.NO_ROOM, 429, "too many background responses are under way")
        base_model = self._view.base_models.get(model_of(request.body, self._view), "")
        account = Account(tenant, base_model, request)
        if request.route.runs_model and (refusal := self._over_quota(tenant)):
            self._add(account, self._model_of(request, account), Tokens(), refusals=1)
            refusal.is_fleets_fault = False
            raise refusal
        self._expected[tenant.name] += account.guess.prompt + account.guess.output
        return account

    def close(self, account: Account, answer: Answer | None, trace: Trace) -> None:
        """Corrects the tenant's rate and share, and adds to its usage."""
        self._expected[account.tenant.name] -= account.guess.prompt + account.guess.output
        if not self._expected[account.tenant.name]:
            del self._expected[account.tenant.name]
        if not answer:
            return
        request, model = answer.asked, self._model_of(answer.asked, account)
        # An error in place of an answer costs nothing, whichever engine gave it.
        is_due = trace.outcome in (*ANSWERS, "disconnected") or answer.has_output
        used = charged = account.used if is_due and request.route.runs_model else Tokens()
        if used.prompt and trace.outcome == "disconnected":
            curve = self._scheduler.speeds.of(account.base_model).decode
            pace = curve and curve.pace(used.prompt)
            charged = account.with_unseen_output(pace or ASSUMED_TOKEN_SECONDS)
        if goes_on := _goes_on_alone(request) and bool(used.prompt) and not answer.usage:
            used = Tokens()  # it is billed when it has ended
        if settlement := account.settlement(charged):
            self._scheduler.ledger.settle(settlement)
        trace.used_prompt = used.prompt, used.cached
        if trace.placed:
            self._add(account, model, used, requests=1)
        elif trace.is_turned_away:
            self._add(account, model, used, refusals=1)
        if goes_on:
            following = self._usage_in_the_end(request, trace)
            bill = functools.partial(self._bill_the_end, account, model, request.route)
            self.background.start(following).add_done_callback(bill)

    def _over_quota(self, tenant: Tenant) -> Failure | None:
        if not (quota := tenant.tokens_per_day):
            return None
        left = quota - self._book.tokens_today(tenant.name)
        # The other replicas are taken to have as much under way as this one.
        if left > self._expected[tenant.name] * max(1, len(self._view.replicas)):
            return None
        text = f"tenant `{tenant.name}` is over its tokens-per-day of {quota}"
        if left > 0:
            return Failure(Fault.NO_ROOM, 429, f"{text}, if its open requests use what is expected")
        failure = Failure(Fault.NO_ROOM, 429, f"{text}, until midnight UTC")
        wait = math.ceil(DAY_SECONDS - time.time() % DAY_SECONDS)
        failure.headers = [(b"retry-after", b"%d" % wait), (b"x-should-retry", b"false")]
        return failure

    def _model_of(self, request: Request, account: Account) -> str:
        """Always one of the fleet's own names, so that no client can add rows."""
        with contextlib.suppress(Failure):
            if model := model_of(request.body, self._view):
                return model
        return "" if request.body.is_set("model") else account.base_model

    def _add(self, account: Account, model: str, used: Tokens, **counts: int) -> None:
        tokens = ("prompt_tokens", "cached_tokens", "completion_tokens")
        self._book.add(account.tenant.name, model, **dict(zip(tokens, used, strict=True)), **counts)

    def _bill_the_end(
        self, account: Account, model: str, route: Route, following: asyncio.Task[Json]
    ) -> None:
        """vLLM gives no usage for a cancelled response, and a stopping replica cannot wait."""
        usage = {} if following.cancelled() else following.result()
        counted = route.prompt_tokens(usage), route.cached_tokens(usage) or 0
        used = Tokens(*counted, route.output_tokens(usage)) if usage else account.used
        self._add(account, model, used)

    async def _usage_in_the_end(self, request: Request, trace: Trace) -> Json:
        backend = self._view.backends.get(trace.decoder or "")
        if not (backend and trace.reply_id):
            return {}
        url, headers = backend.url + path_of(trace.reply_id), request.headers
        del request  # or its body would be kept for hours
        pause, deadline = FIRST_POLL_SECONDS, time.monotonic() + MAX_BACKGROUND_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(pause)
            pause = min(2 * pause, LAST_POLL_SECONDS)
            timeout = self._view.config.probe_timeout
            if reply := await get_within(timeout, self._client, url, headers):
                stored = decode_or(_Stored(), reply.content, _Stored)
                if reply.is_client_error or stored.status not in ("queued", "in_progress"):
                    return stored.usage or {}
        return {}


def _goes_on_alone(request: Request) -> bool:
    return request.route.stores_answers and request.body.is_on("background")
