"""One request's life: reserve, prefill, decode, go on elsewhere if need be, and release."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Awaitable, Callable

from proxy.core.aliases import Json
from proxy.protocol.attempt import Attempt, Handoff
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Route
from proxy.protocol.routes.completions import Completions
from proxy.protocol.routes.messages import Messages
from proxy.protocol.routes.responses import Responses
from proxy.relay.answer import Answer, Ask, Recovery
from proxy.relay.client import Sink
from proxy.relay.continuation.completions import CompletionAnswer
from proxy.relay.continuation.messages import MessagesAnswer
from proxy.relay.continuation.responses import ResponsesAnswer
from proxy.relay.evictions import CheckedResponse
from proxy.relay.legs import Legs, Relay
from proxy.relay.placer import Placer
from proxy.relay.retries import RetryState
from proxy.relay.stream import EventStream
from proxy.scheduler.account import Account, Tokens
from proxy.telemetry.trace import Trace

MAX_RETRY_DELAY_SECONDS = 30
# These are no fault of the request's or of an engine's, and take an operator's command each time.
_ORDERED = (Fault.MOVED, Fault.PARKED)
_ADAPTERS: dict[type[Route], Callable[[Request, str, bool], Answer]] = {
    Completions: CompletionAnswer,
    Messages: MessagesAnswer,
    Responses: ResponsesAnswer,
}


def answer_for(request: Request, relay: Relay) -> Answer:
    counted = request.route.with_usage(request.body) if request.hints.tenant else request.body
    is_usage_ours, continuation = counted is not request.body, relay.config.continuation
    request = request.with_body(counted) if is_usage_ours else request
    tenant = relay.config.tenant_named(request.hints.tenant or "")
    holds_calls = relay.config.hold_tool_calls
    if tenant and tenant.hold_tool_calls is not None:
        holds_calls = tenant.hold_tool_calls
    adapter = _ADAPTERS.get(type(request.route))
    answer: Answer
    if request.route.hides_evictions and relay.connector.decoders_evict:
        answer = CheckedResponse(request, continuation, holds_calls, relay.end_tokens)
    elif adapter and (holds_calls or continuation != "never") and _has_one_sequence(request):
        answer = adapter(request, continuation, holds_calls)
    else:
        answer = Answer(request)
    answer.is_usage_ours = is_usage_ours
    return answer


def _has_one_sequence(request: Request) -> bool:
    return not (isinstance(request.route, Completions) and request.route.obstacle(request.body))


class Exchange:
    def __init__(
        self,
        relay: Relay,
        answer: Answer,
        sink: Sink,
        trace: Trace,
        account: Account | None = None,
        parent: Placer | None = None,
    ) -> None:
        self._relay = relay
        self._answer = answer
        self._sink = sink
        self._trace = trace
        self._is_subrequest = parent is not None  # asked on behalf of a request that will go on
        self.placer = placer = Placer(
            relay.scheduler, relay.connector, relay.watchdog, answer.request, account, parent
        )
        trace.forecast, trace.base_model = placer.forecast, placer.base_model
        self._retry_state = RetryState(relay.scheduler, placer.avoidance, answer.request)
        self._stream = EventStream(answer, sink, trace)
        self._handoff: Handoff | None = None
        self._fruitless_attempts = 0
        self._asides: list[asyncio.Future[None]] = []
        answer.start_aside = self._start_aside
        answer.may_be_aborted = lambda: relay.scheduler.view.gate.is_aborting

    async def run(self) -> None:
        """Answers the client, or raises the Failure of the last attempt."""
        self._relay.budget.count_request()
        self._stream.keep_alive(self._relay.config.keep_alive)
        try:
            while not self._answer.is_complete:
                attempt = await self._attempt()
                if attempt.failure and not await self._recover(attempt, attempt.failure):
                    # The original's traceback would hold the request in a cycle.
                    raise copy.copy(self._answer.reported(attempt.failure))
            self.placer.answered(*self._answer.counts_in_usage())
        finally:
            self._stream.close()
            self._answer.start_aside = lambda _: None  # or it would hold the request in a cycle
            for each in self._asides:
                each.cancel()
            self._release(will_return=self._is_subrequest)
            if self.placer.account and self._trace.placed and not self._is_subrequest:
                self._bill(self.placer.account, self._trace.placed)
        if not self._sink.is_answered:
            await self._stream.flush()

    async def _attempt(self) -> Attempt:
        placer, answer, trace = self.placer, self._answer, self._trace
        legs = Legs(self._relay, placer, self._retry_state, answer, self._stream, trace)
        try:
            try:
                await legs.run(await self._place())
            except Failure:
                if not (answer.is_complete or answer.awaits_check):  # or only the end was lost
                    raise
            if answer.awaits_check:
                self._retry_state.ended(legs.end(), is_answered=True)
                self._release(will_return=True)  # the check may need the slot
                await answer.check(self._ask, may_be_evicted=placer.decoder.role == "decode")
        except Failure as failure:
            legs.fail(failure)
        finally:  # also when the client has left
            trace.add(attempt := legs.end())
            if attempt.decoder:
                self._handoff = attempt.handoff
                if placer.is_placed:
                    self._retry_state.ended(attempt, answer.is_complete)
        return attempt

    async def _place(self) -> Handoff | None:
        """Hands over an earlier attempt's prefill, if only its decoder had to be replaced."""
        placer, trace = self.placer, self._trace
        is_last = self._fruitless_attempts == self._relay.config.max_retries - 1
        if self._has_fresh_prefill() and await placer.swap_decoder(is_last):
            handoff, self._handoff = self._handoff, None
            return handoff
        self._release(will_return=True)
        with trace.spans.queue() if trace.spans else contextlib.nullcontext():
            await placer.reserve(self._answer.request, is_last)
        if not self._answer.has_output:
            if not self._sink.status:  # or the client has the id already
                trace.tag(placer.tags)
            trace.prompt_tokens = placer.cost.tokens
            trace.cached_share = (placer.prefiller or placer.decoder).cached
        return None

    def _has_fresh_prefill(self) -> bool:
        handoff, request = self._handoff, self._answer.request
        return bool(handoff and handoff.request is request and time.monotonic() < handoff.expires)

    def _bill(self, account: Account, last: Attempt) -> None:
        answer, asked = self._answer, self._answer.asked
        prompt, cached = answer.count_prompt()
        prompt = prompt or asked.body.prompt.tokens
        paid_for = (0, 0) if asked.hints.repeats_prompt else (prompt, cached)
        unseen = last.unseen_seconds * asked.route.count_sequences(asked.body)
        account.add(Tokens(*paid_for, answer.count_tokens()), unseen)

    async def _recover(self, attempt: Attempt, failure: Failure) -> bool:
        """Prepares for another attempt, if there is to be one."""
        if attempt.may_refuse_ids:
            return True
        placer, backend = self.placer, attempt.failed_backend
        may_move = backend and not placer.is_pinned(failure.leg)
        is_early = attempt.decoder and not attempt.first_token_at
        if (is_early and placer.keep_roles_after(failure)) or (
            may_move and placer.avoidance.needs_longer_context(backend, failure)
        ):
            failure = Failure(Fault.MOVED, failure.status, failure.message)  # to another backend
            self._release(will_return=True)
        elif failure.fault is Fault.PARKED or not self._has_fresh_prefill():
            self._release(will_return=failure.can_retry)
        await self._stream.flush()

        if self._is_poison():
            return False
        recovery = await self._answer.recover(failure, self._ask)
        if recovery is Recovery.GIVE_UP or self._is_poison():  # side requests can fell engines
            return False
        if recovery is Recovery.START_AGAIN and failure.fault not in _ORDERED:
            self._fruitless_attempts += 1
            if not self._may_retry(failure):
                return False
            await asyncio.sleep(self._retry_delay())
        if failure.fault is not Fault.PARKED:
            self._trace.retries += recovery is Recovery.START_AGAIN
            self._trace.continuations += recovery is Recovery.GO_ON
        return True

    def _may_retry(self, failure: Failure) -> bool:
        placer, avoidance, leg = self.placer, self.placer.avoidance, failure.leg
        if self._fruitless_attempts == self._relay.config.max_retries:
            return False
        is_refused = failure.fault is Fault.REFUSED
        if is_refused and (placer.is_pinned(leg) or avoidance.refusers >= {*avoidance.peers(leg)}):
            return False
        return placer.is_retry_free(failure) or self._relay.budget.spend()

    def _is_poison(self) -> bool:
        return len(self.placer.avoidance.fallen) >= self._relay.config.max_engine_failures

    def _start_aside(self, work: Callable[[Ask], Awaitable[None]]) -> None:
        self._asides.append(asyncio.ensure_future(work(self._ask)))

    async def _ask(self, request: Request) -> Json | None:
        if self._is_poison():
            return None
        answer = Answer(request)
        trace, placer = self._trace.for_part(self._trace.request_id), self.placer
        try:
            await Exchange(self._relay, answer, Sink(), trace, placer.account, placer).run()
        except Failure:
            return None
        return decode_or(None, answer.whole.body, Json) if answer.whole else None

    def _retry_delay(self) -> float:
        config = self._relay.config
        if config.retry_interval is not None:
            return config.retry_interval
        delay = config.retry_delay * 2.0 ** (self._fruitless_attempts - 1)
        return min(delay, MAX_RETRY_DELAY_SECONDS)

    def _release(self, will_return: bool) -> None:
        """Gives back all that the request holds. It never waits, so it cannot be cancelled."""
        self.placer.release(will_return)
        handoff, self._handoff = self._handoff, None
        if handoff and handoff.params:
            self._relay.releaser.release(handoff.params, self.placer.model, handoff.request.headers)
