"""Counts each request as it ends, and keeps the notable ones. It runs once a request, so it
only adds to numbers in memory."""

import time
from collections import Counter

import msgspec

from proxy.core.aliases import Json
from proxy.store.journal import fair_share
from proxy.store.view import View
from proxy.telemetry.tally import Histogram, Tally, add_counts
from proxy.telemetry.trace import ANSWERS, FAILURES, Trace

# Between two reports. In a storm of failures, the newest are as good as any.
MAX_UNREPORTED = 100


class Pulse(msgspec.Struct):
    """The traffic since the last report, for the status page and the verdict."""

    requests: int = 0
    answers: int = 0
    failures: int = 0
    refusals: int = 0
    abandoned: int = 0
    # By tenant, base model, and the name of a count in a Service.
    services: Counter[tuple[str, str, str]] = msgspec.field(default_factory=Counter)
    limits: dict[str, str] = {}
    cause: str = ""  # of the latest failure
    unsalted: str = ""  # the latest route on which a tenant's cache was not kept apart
    first_token: Histogram = msgspec.field(default_factory=Histogram)


class Recorder:
    def __init__(self, view: View, tally: Tally) -> None:
        self.tally = tally
        self.pulse = Pulse()
        self._notable: list[Json] = []
        self._view = view

    def take_notable(self) -> list[Json]:
        notable, self._notable = self._notable, []
        return fair_share(notable[::-1], MAX_UNREPORTED)[::-1]

    def record(self, trace: Trace, status: int) -> None:
        tally, outcome = self.tally, trace.outcome
        tally.outcomes[outcome] += 1
        self.pulse.requests += 1
        self.pulse.answers += outcome in ANSWERS
        self.pulse.refusals += trace.is_refused and outcome not in FAILURES
        if trace.attempts:
            self._count_times(trace)
            self.pulse.abandoned += outcome == "disconnected" and not trace.first_token
        if placed := trace.placed:
            add_counts(tally.routes, {f"{placed.route} {placed.route_reason}": 1})
        if trace.forecast and trace.forecast.cache_use:
            tally.cache_use.add(trace.forecast.cache_use)
        if trace.cached_share is not None:
            tally.predicted_tokens += trace.prompt_tokens
            tally.predicted_hits += trace.prompt_tokens * trace.cached_share
        if trace.unsalted_on and outcome in ANSWERS and trace.decoder in trace.unsalted_on:
            self.pulse.unsalted = trace.path
        for address in trace.erred:
            tally.of(address).errors += 1

        is_failed, is_retried = outcome in FAILURES, trace.retries or trace.continuations
        is_slow = trace.total > self._view.config.slow_first_token and self._is_slow(trace)
        is_in_time = trace.forecast.is_in_time if trace.forecast else None
        if is_in_time is not None:
            tally.in_time += is_in_time
            tally.late += not is_in_time
            is_slow |= not (is_in_time or is_failed)
        self._count_service(trace, is_slow if is_in_time is None else not is_in_time)
        if trace.tenant:
            tally.of_tenant(trace.tenant).add_request(trace, is_in_time)
        if is_failed or is_retried or is_slow:
            tally.retries += trace.retries
            tally.continuations += trace.continuations
            reasons = {"slow": is_slow, "retried": is_retried, "failed": is_failed}
            why = [reason for reason, applies in reasons.items() if applies]
            owner = {"tenant": trace.tenant} if trace.tenant else {}  # Lua looks for it first
            self._notable.append(
                owner | {"time": round(time.time(), 3), "why": why} | trace.fields(status)
            )
            if len(self._notable) > 2 * MAX_UNREPORTED:
                self._notable = self.take_notable()

    def _count_service(self, trace: Trace, is_late: bool) -> None:
        """What a tenant was set up to put up with is no trouble of the fleet's."""
        pulse, is_failed = self.pulse, trace.outcome in FAILURES
        counts, whose = pulse.services, (trace.tenant or "", trace.base_model)
        if trace.tenant and trace.is_turned_away and (trace.gives_way or not is_failed):
            counts[*whose, "limited"] += 1
            pulse.limits[trace.tenant] = trace.cause or ""
            return
        if is_failed:
            counts[*whose, "failed"] += 1
            pulse.failures += 1
            pulse.cause = trace.cause or trace.outcome
        elif trace.outcome in ANSWERS:
            counts[*whose, "answered"] += 1
            counts[*whose, "tokens"] += trace.used_prompt[0] + trace.output_tokens
        waited_in_vain = is_late and (trace.is_turned_away or not is_failed)
        if trace.is_judged and (trace.outcome in ANSWERS or waited_in_vain):
            counts[*whose, "late" if is_late else "in_time"] += 1

    def _count_times(self, trace: Trace) -> None:
        tally, (queue, prefill, decoder_wait) = self.tally, trace.seconds
        tally.queue.observe(queue)
        if trace.first_token:
            waited, attempt = trace.first_token
            self.pulse.first_token.observe(waited)
            for address in (attempt.prefill, attempt.decode):
                if address:
                    tally.of(address).first_token.observe(waited)
        if trace.outcome in ANSWERS:
            if prefill:
                tally.prefill.observe(prefill)
            tally.decode.observe(decoder_wait + trace.streaming)
            if trace.first_token and trace.output_tokens > 1:
                tally.between_tokens.observe((trace.total - waited) / (trace.output_tokens - 1))

    def _is_slow(self, trace: Trace) -> bool:
        """A long answer is not a slow one, so each of its tokens earns it more time."""
        if not trace.attempts:
            return False  # it is the client that took long, to send its body
        allowed = self._view.config.slow_first_token
        if trace.first_token:
            waited = trace.first_token[0]
            if waited > allowed or not trace.output_tokens:
                return waited > allowed
        elif sum(trace.seconds[:2]) > allowed:  # in the queue and the prefill
            return True
        return trace.total > allowed + trace.output_tokens * self._view.config.slow_token
