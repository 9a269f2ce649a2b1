"""Where one request went and where its time went: its log line and its reply headers."""

import dataclasses
import logging
import time
from collections import deque
from typing import Literal

logger = logging.getLogger("proxy.request")

MAX_LOGGED_CHARACTERS = 200  # of anything that a client chose
MAX_LOGGED_ATTEMPTS = 32

Phase = Literal["queue", "prefill", "decoder_wait"]
Outcome = Literal["ok", "degraded", "rejected", "failed", "broken", "disconnected"]


@dataclasses.dataclass
class Attempt:
    prefill: str | None = None
    decode: str | None = None
    cause: str | None = None  # why it ended


class Trace:
    def __init__(
        self, request_id: bytes, path: str, is_id_ours: bool = False, names_backends: bool = True
    ) -> None:
        self.request_id = request_id
        self.path = path
        self.model: str | None = None
        self.attempts: deque[Attempt] = deque(maxlen=MAX_LOGGED_ATTEMPTS)
        self.is_degraded = False
        self.prompt_tokens = 0
        self.cached_share: float | None = None  # as the scheduler predicted it
        self._untagged_id = request_id if is_id_ours else None
        self._names_backends = names_backends
        self._outcome: Outcome = "failed"
        self._cause: str | None = None
        self._started = self._phase_started = time.perf_counter()
        self._phase: Phase | None = None
        self._seconds: dict[Phase, float] = {"queue": 0, "prefill": 0, "decoder_wait": 0}

    def tag(self, tags: bytes) -> None:
        if self._untagged_id:
            self.request_id = b"%s-%s" % (self._untagged_id, tags)

    def enter(self, phase: Phase | None) -> None:
        """Ends the current phase. A phase's time adds up over the attempts."""
        now = time.perf_counter()
        if self._phase:
            self._seconds[self._phase] += now - self._phase_started
        self._phase, self._phase_started = phase, now

    def finish(self, outcome: Outcome, cause: str | None = None) -> None:
        self._outcome, self._cause = outcome, cause
        if self.attempts and not self.attempts[-1].cause:
            self.attempts[-1].cause = outcome

    def headers(self) -> list[tuple[bytes, bytes]]:
        self.enter(None)
        timings = (f"{phase};dur={spent * 1000:.1f}" for phase, spent in self._seconds.items())
        headers = [
            (b"x-request-id", self.request_id),
            (b"server-timing", ", ".join(timings).encode()),
        ]
        last = self.attempts[-1] if self.attempts else Attempt()
        if last.decode and self._names_backends:
            # Without a prefill leg, the one backend did both.
            headers.append((b"x-prefill-backend", (last.prefill or last.decode).encode()))
            headers.append((b"x-decode-backend", last.decode.encode()))
        if self.is_degraded:
            headers.append((b"x-degraded", b"no-prefiller"))
        return headers

    def log(self, status: int) -> None:
        level = logging.WARNING if self._outcome in ("failed", "broken") else logging.INFO
        if not logger.isEnabledFor(level):
            return
        self.enter(None)
        seconds = [*self._seconds.items(), ("total", time.perf_counter() - self._started)]
        fields = {
            "id": self.request_id[:MAX_LOGGED_CHARACTERS].decode(errors="replace"),
            "path": self.path,
            "model": self.model and self.model[:MAX_LOGGED_CHARACTERS],
            "outcome": self._outcome,
            **({"cause": self._cause} if self._cause else {}),
            "status": status or None,
            **{f"{phase}_ms": round(spent * 1000, 1) for phase, spent in seconds},
            "attempts": list(self.attempts),
        }
        logger.log(level, "request", extra={"fields": fields})
