"""Where one request went and where its time went: its log line and its reply headers."""

import logging
import re
import time
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from proxy.protocol.attempt import Attempt
from proxy.protocol.errors import Fault
from proxy.scheduler.forecast import Forecast
from proxy.telemetry.shape import Shape

if TYPE_CHECKING:
    from proxy.telemetry.otel import RequestSpans

logger = logging.getLogger("proxy.request")

MAX_LOGGED_CHARACTERS = 200  # of anything that a client chose
MAX_LOGGED_ATTEMPTS = 32

Outcome = Literal["ok", "degraded", "rejected", "failed", "broken", "disconnected"]
ANSWERS = ("ok", "degraded")
FAILURES = ("failed", "broken")

_REPLY_ID = re.compile(rb'"id": ?"([ -!#-~]{1,%d})"' % MAX_LOGGED_CHARACTERS)
_REPLY_ID_BYTES = 400  # it comes early
_TIMING = b"queue;dur=%.1f, prefill;dur=%.1f, decoder_wait;dur=%.1f"
_TIMES = ("queue_ms", "prefill_ms", "decoder_wait_ms", "streaming_ms", "total_ms")
_NO_ERRORS = (Fault.MOVED, Fault.PARKED, Fault.REFUSED)  # of a backend's, though they are retried


class Logged(msgspec.Struct):
    """What is kept of an attempt."""

    prefill: str | None = None
    decode: str | None = None
    cause: str | None = None  # why it ended


class Trace(msgspec.Struct, eq=False):
    request_id: bytes
    path: str
    is_id_ours: bool = False
    names_backends: bool = True
    id_prefix: bytes = b""  # keeps the ids that tenants choose apart on the engines
    model: str | None = None
    served_model: str | None = None  # another than `model`, for an alias
    base_model: str = ""  # one of the fleet's own names, unlike those two
    tenant: str | None = None
    unsalted_on: frozenset[str] = frozenset()  # backends that would not keep its cache apart
    used_prompt: tuple[int, int] = (0, 0)  # for a tenant: its tokens, and the cached ones
    is_turned_away: bool = False  # by a limit, or by the queue
    gives_way: bool = False  # its tenant's cap or priority is meant to make it wait
    is_judged: bool = True  # by whether it is in time: not if it gives way without a target
    attempts: list[Logged] = []  # the latest
    latest: Attempt | None = None  # which may be under way, as when a stream's headers are sent
    placed: Attempt | None = None  # the latest that left the queue
    is_refused: bool = False  # the client got an engine's 401, 403 or 404
    prompt_tokens: int = 0
    cached_share: float | None = None  # as the scheduler predicted it
    forecast: Forecast | None = None
    shape: Shape | None = None
    traceparent: bytes = b""
    spans: "RequestSpans | None" = None
    reply_id: str | None = None  # the `id` in the answer's body
    erred: list[str] = []  # a backend for each attempt that failed at one
    retries: int = 0
    continuations: int = 0
    output_tokens: int = 0
    first_token: tuple[float, Logged] | None = None  # of a stream: after how long
    seconds: tuple[float, float, float] = (0, 0, 0)  # see Attempt.seconds; of all attempts
    streaming: float = 0.0
    total: float = 0.0
    outcome: Outcome = "failed"
    cause: str | None = None

    _other_attempts: tuple[Logged, ...] = ()  # of later choices that were retried
    _untagged_id: bytes = b""
    _has_taught: bool = False
    _started: float = msgspec.field(default_factory=time.monotonic)
    _in_no_phase: float = 0.0

    @property
    def is_degraded(self) -> bool:
        return bool(self.placed and self.placed.is_degraded)

    @property
    def decoder(self) -> str | None:
        return self.attempts[-1].decode if self.attempts else None

    def for_part(self, request_id: bytes) -> "Trace":
        """For a request that is made on behalf of this one."""
        return Trace(request_id, self.path, id_prefix=self.id_prefix, spans=self.spans)

    def note_reply(self, start: bytes) -> None:
        if not self.reply_id and (found := _REPLY_ID.search(start, 0, _REPLY_ID_BYTES)):
            self.reply_id = found[1].decode()

    def take_in(self, choice: "Trace") -> None:
        """What went wrong for a later choice is part of its request's story."""
        if choice is not self and (choice.erred or choice.retries or choice.continuations):
            self._other_attempts += tuple(choice.attempts)
            self.erred += choice.erred
            self.retries += choice.retries
            self.continuations += choice.continuations

    def tag(self, tags: bytes) -> None:
        if self.is_id_ours:
            self._untagged_id = self._untagged_id or self.request_id
            self.request_id = b"%s-%s" % (self._untagged_id, tags)

    def add(self, attempt: Attempt) -> None:
        """One that has ended."""
        self.latest, self.placed = attempt, attempt if attempt.decoder else self.placed
        (prefill, decode), failure = attempt.backends, attempt.failure
        logged = Logged(prefill or None, decode or None, failure.cause if failure else None)
        self.attempts.append(logged)
        del self.attempts[:-MAX_LOGGED_ATTEMPTS]
        self.seconds = self._seconds_with(attempt)
        if failure and failure.can_retry and failure.fault not in _NO_ERRORS:
            self.erred += filter(None, [attempt.failed_backend])
        if attempt.first_token_at and not self.first_token:
            self.first_token = (attempt.first_token_at - self._started, logged)
            self._in_no_phase = self.first_token[0] - sum(self.seconds)

    def _seconds_with(self, attempt: Attempt) -> tuple[float, float, float]:
        (queue, prefill, decoder_wait), more = self.seconds, attempt.seconds
        return queue + more[0], prefill + more[1], decoder_wait + more[2]

    def finish(self, outcome: Outcome, cause: str | None = None) -> None:
        self.outcome, self.cause = outcome, cause
        if self.attempts and not self.attempts[-1].cause:
            self.attempts[-1].cause = outcome

    def end(self, output_tokens: int, is_whole: bool) -> None:
        """Stops the clock. The tokens are 0 if they are not known."""
        self.output_tokens, self.total = output_tokens, time.monotonic() - self._started
        if is_whole:
            self.first_token = None  # the client saw none, even if an engine streamed to us
        elif self.first_token:
            self.streaming = self.total - self._in_no_phase - sum(self.seconds)
        if self.forecast and self.outcome != "rejected" and not self._has_taught:
            self._has_taught = True  # as the first of several choices, whose pace is its own
            self._teach(self.forecast)

    def _teach(self, forecast: Forecast) -> None:
        queue, prefill, decoder_wait = self.seconds
        if self.outcome not in ANSWERS:
            forecast.unanswered(self.outcome in FAILURES, queue, self.total)
        elif self.first_token:
            waited = self.first_token[0]
            handoff = decoder_wait if prefill else 0
            forecast.answered(waited, self.total - waited, self.output_tokens, handoff)
        else:
            forecast.answered(queue + prefill, self.total - queue - prefill, self.output_tokens, 0)

    def headers(self) -> list[tuple[bytes, bytes]]:
        latest = self.latest
        prefill, decode = latest.backends if latest else ("", "")
        seconds = self._seconds_with(latest) if latest and not latest.ended_at else self.seconds
        timing = _TIMING % (seconds[0] * 1000, seconds[1] * 1000, seconds[2] * 1000)
        headers = [(b"x-request-id", self.request_id), (b"server-timing", timing)]
        if decode and self.names_backends:
            # Without a prefill leg, the one backend did both.
            headers.append((b"x-prefill-backend", (prefill or decode).encode()))
            headers.append((b"x-decode-backend", decode.encode()))
        if self.is_degraded:
            headers.append((b"x-degraded", b"no-prefiller"))
        return headers

    def log(self, status: int) -> None:
        level = logging.WARNING if self.outcome in FAILURES else logging.INFO
        if logger.isEnabledFor(level):
            # Most of the time of `logger.log` goes to finding out where it was called.
            record = logger.makeRecord(logger.name, level, "", 0, "request", (), None)
            record.fields = fields = self.fields(status)
            if self.shape:
                fields["shape"] = self.shape
            logger.handle(record)

    def fields(self, status: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"id": _cut(self.request_id)}
        if self.traceparent:
            fields["traceparent"] = _cut(self.traceparent)
        if self.reply_id:
            fields["reply_id"] = self.reply_id
        fields["path"] = self.path
        fields["model"] = self.model and self.model[:MAX_LOGGED_CHARACTERS]
        if self.served_model != self.model:
            fields["served_model"] = self.served_model
        if self.tenant:
            fields["tenant"] = self.tenant
            fields["prompt_tokens"], fields["cached_tokens"] = self.used_prompt
        fields["outcome"] = self.outcome
        if self.cause:
            fields["cause"] = self.cause
        fields["status"], fields["tokens"] = status or None, self.output_tokens or None
        for name, seconds in zip(_TIMES, (*self.seconds, self.streaming, self.total), strict=True):
            fields[name] = round(seconds * 10_000) / 10  # with digits, it goes by way of a string
        if self.forecast:
            fields |= self.forecast.fields()
        if placed := self.placed:
            prefiller, decoder = placed.prefiller, placed.decoder
            fields["route"], fields["route_reason"] = placed.route, placed.route_reason
            fields["won_by"] = prefiller and prefiller.why, decoder and decoder.why
        fields["attempts"] = [*self.attempts, *self._other_attempts][:MAX_LOGGED_ATTEMPTS]
        return fields


def _cut(header: bytes) -> str:
    return header[:MAX_LOGGED_CHARACTERS].decode(errors="replace")
