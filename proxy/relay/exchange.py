"""One request's life: reserve, prefill, decode, go on elsewhere if need be, and release."""

import asyncio

from proxy.core.aliases import Json
from proxy.core.placement import Leg
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.relay.answer import Answer, Recovery
from proxy.relay.client import Sink
from proxy.relay.continuation.completions import ContinuableAnswer
from proxy.relay.continuation.options import can_continue
from proxy.relay.evictions import CheckedResponse
from proxy.relay.legs import Legs, Relay
from proxy.relay.placer import Placer
from proxy.relay.retries import RetryState
from proxy.relay.stream import EventStream
from proxy.scheduler.account import Account, Tokens
from proxy.telemetry.trace import Attempt, Trace

MAX_RETRY_DELAY_SECONDS = 30
# These are no fault of the request's or of an engine's, and take an operator's command each time.
_ORDERED = (Fault.MOVED, Fault.PARKED)


def answer_for(request: Request, relay: Relay) -> Answer:
    counted = request.route.with_usage(request.body) if request.hints.tenant else request.body
    is_usage_ours, continuation = counted is not request.body, relay.config.continuation
    request = request._replace(body=counted) if is_usage_ours else request
    answer: Answer
    if request.route.hides_evictions and relay.connector.decoders_evict:
        answer = CheckedResponse(request, relay.end_tokens)
    elif continuation == "never" or not can_continue(request):
        answer = Answer(request)
    else:
        answer = ContinuableAnswer(request, after_failures=continuation == "always")
        answer.are_ids_ours = not request.body.is_set("return_token_ids")
    answer.is_usage_ours = is_usage_ours
    return answer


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
        trace.forecast = placer.forecast
        self._retry_state = RetryState(relay.scheduler, placer.avoidance, answer.request)
        self._stream = EventStream(answer, sink, trace)
        self._legs = Legs(relay, placer, self._retry_state, answer, self._stream, trace)
        self._fruitless_attempts = 0
        answer.may_be_aborted = lambda: relay.scheduler.view.gate.is_aborting

    async def run(self) -> None:
        """Answers the client, or raises the Failure of the last attempt."""
        self._relay.budget.count_request()
        keeping_alive = self._stream.keep_alive(self._relay.config.keep_alive)
        try:
            while not self._answer.is_complete:
                try:
                    await self._attempt()
                except Failure as failure:
                    if not (self._answer.is_complete or await self._recover(failure)):
                        raise
            if self.placer.is_placed:
                self._retry_state.answered()
        except asyncio.CancelledError:
            if self.placer.is_placed:
                self._retry_state.abandoned()
            raise
        finally:
            if keeping_alive:
                keeping_alive.cancel()
            self._release(will_return=self._is_subrequest)
            if self.placer.account and not self._is_subrequest:
                self._bill(self.placer.account)
        if not self._sink.is_answered:
            await self._stream.flush()

    async def _attempt(self) -> None:
        placer, attempt = self.placer, Attempt()
        self._trace.attempts.append(attempt)

        self._trace.enter("queue")
        is_last = self._fruitless_attempts == self._relay.config.max_retries - 1
        if not (self._legs.has_fresh_prefill and await placer.swap_decoder(is_last)):
            self._release(will_return=True)
            with self._trace.queue():
                await placer.reserve(self._answer.request, is_last)
            self._note_placement()
        self._retry_state.placed(placer.prefiller, placer.decoder)
        attempt.prefill = placer.prefiller.backend if placer.prefiller else None
        attempt.decode = placer.decoder.backend
        self._trace.won_by = (
            placer.prefiller.why if placer.prefiller else None,
            placer.decoder.why,
        )
        self._trace.is_degraded = placer.is_degraded

        try:
            await self._legs.run()
        except Failure:
            if not self._answer.awaits_check:  # or only the end of the connection was lost
                raise
        if self._answer.awaits_check:
            self._retry_state.answered()
            self._release(will_return=True)  # the check may need the slot
            await self._answer.check(self._ask, may_be_evicted=placer.decoder.role == "decode")

    def _bill(self, account: Account) -> None:
        answer, asked = self._answer, self._answer.asked
        if self._trace.has_reached_an_engine:
            prompt, cached = answer.count_prompt()
            prompt = prompt or asked.body.prompt.tokens
            paid_for = (0, 0) if asked.hints.repeats_prompt else (prompt, cached)
            unseen = self._legs.unseen_seconds * asked.route.count_sequences(asked.body)
            account.add(Tokens(*paid_for, answer.count_tokens()), unseen)

    def _note_placement(self) -> None:
        placer, trace = self.placer, self._trace
        if not self._answer.has_output:
            if not self._sink.status:  # or the client has the id already
                trace.tag(placer.tags)
            trace.prompt_tokens = placer.cost.tokens
            trace.cached_share = (placer.prefiller or placer.decoder).cached

    async def _recover(self, failure: Failure) -> bool:
        attempt = self._trace.attempts[-1]
        attempt.cause = failure.cause
        backend = attempt.prefill if failure.is_prefillers else attempt.decode
        if backend and failure.can_retry and failure.fault not in (*_ORDERED, Fault.REFUSED):
            self._trace.erred.append(backend)
        self._trace.enter(None)
        request = self._answer.request
        if failure.fault is Fault.REFUSED and request.route.needs_one_engine(request.body):
            failure.fault = Fault.REJECTED
        if attempt.decode and self._legs.may_do_without_ids(failure):
            return True
        leg: Leg = "prefill" if failure.is_prefillers else "decode"
        is_free = backend and not self.placer.is_pinned(leg)
        if backend and is_free and self.placer.avoidance.needs_longer_context(backend, failure):
            self._release(will_return=True)
            failure.fault = Fault.MOVED  # another backend will do, and this one is not at fault
        if self.placer.is_placed:
            self._retry_state.failed(failure)
        if not self._legs.has_fresh_prefill:
            self._release(will_return=failure.can_retry)
        await self._stream.flush()

        recovery = (
            Recovery.GIVE_UP
            if self._is_poison()
            else await self._answer.recover(failure, self._ask)
        )
        if recovery is Recovery.GIVE_UP or self._is_poison():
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
        placer = self.placer
        if self._fruitless_attempts == self._relay.config.max_retries:
            return False
        if failure.fault is Fault.REFUSED:
            leg: Leg = "prefill" if failure.is_prefillers else "decode"
            if placer.is_pinned(leg) or placer.avoidance.refusers.issuperset(
                placer.avoidance.peers(leg)
            ):
                return False
        return placer.is_retry_free(failure) or self._relay.budget.spend()

    def _is_poison(self) -> bool:
        return len(self.placer.avoidance.fallen) >= self._relay.config.max_engine_failures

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
        self._retry_state.end_attempt()
        self.placer.release(will_return)
        self._legs.free_blocks()
