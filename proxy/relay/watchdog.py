"""Ends waits on engines that last too long or have become pointless.

One sweep serves all requests, so an event costs an assignment rather than a new timer.
"""

import math
import time
from collections import Counter
from collections.abc import Callable

from proxy.core.placement import Charge
from proxy.core.tasks import Interruption, ticks
from proxy.protocol.errors import Failure, Fault
from proxy.scheduler.scheduler import Scheduler

SWEEP_SECONDS = 0.1
NO_LIMIT = math.inf
# An engine that has closed its port to shut down may still finish its streams.
SILENCE_WHILE_UNREACHABLE_SECONDS = 5


class Watch(Interruption):
    """A block that raises Failure once it is tripped."""

    def __init__(
        self, watches: dict["Watch", None], charge: Charge | None, seconds: float, awaited: str
    ) -> None:
        self.charge = charge
        self.backend = charge.backend if charge else ""
        self.seconds_left = seconds
        self.awaited = awaited
        # If set, running out of time only has the engine tested, and this much time added.
        self.renewal = 0.0
        self.silence = 0.0  # seconds since the last token
        # When the time is up, it is told the silence, and gives the seconds to add, if any.
        self.extension: Callable[[float], float] | None = None
        self.can_move: Callable[[], bool] | None = None
        self.is_in_queue = False
        self.expiry = (Fault.STALLED, 504)
        self.began = time.monotonic()
        self._trusted_above = self._left_at_sweep = NO_LIMIT
        self._watches = watches

    @property
    def has_fresh_tokens(self) -> bool:
        return self.seconds_left > self._trusted_above

    def count_down(self, elapsed: float) -> bool:
        """Returns whether a token has come since the last call."""
        has_token = self.seconds_left > self._left_at_sweep and self._trusted_above < NO_LIMIT
        self.seconds_left = self._left_at_sweep = self.seconds_left - elapsed
        self.silence = 0 if has_token else self.silence + elapsed
        return has_token

    def extend(self) -> bool:
        if seconds := self.extension(self.silence) if self.extension else 0:
            self.seconds_left = self._left_at_sweep = seconds
        return bool(seconds)

    def expect_tokens(self, seconds: float) -> None:
        """From here on, whoever gets an event sets `seconds_left` back to `seconds`."""
        self.awaited, self.renewal = "the next token", 0
        self._trusted_above = seconds - SILENCE_WHILE_UNREACHABLE_SECONDS

    def __enter__(self) -> "Watch":
        self._watches[self] = None
        return super().__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        del self._watches[self]
        super().__exit__(kind, error, traceback)


class Watchdog:
    def __init__(self, scheduler: Scheduler) -> None:
        self._view = scheduler.view
        self._passive_health = scheduler.passive_health
        self._rank_health = scheduler.rank_health
        self._watches: dict[Watch, None] = {}  # oldest first
        self._is_cutting_off = False

    def watch(self, charge: Charge | None, seconds: float, awaited: str) -> Watch:
        return Watch(self._watches, charge, seconds, awaited)

    def watch_queue(self, awaited: str = "a free backend") -> Watch:
        watch = self.watch(None, self._view.config.queue_timeout, awaited)
        watch.is_in_queue, watch.expiry = True, (Fault.NO_ROOM, 503)
        return watch

    def count_silent(self, seconds: float, unstreamed: bool) -> Counter[str]:
        """By backend, the requests that have waited this long while it sent nobody anything."""
        since, last_alive = time.monotonic() - seconds, self._passive_health.last_alive
        return Counter(
            watch.backend
            for watch in self._watches
            if watch.backend
            and watch.seconds_left < NO_LIMIT
            and bool(watch.renewal) == unstreamed
            and max(watch.began, last_alive.get(watch.backend, 0)) < since
        )

    def cut_off(self) -> None:
        """Fails every request, so that none is cut silently when the process ends."""
        self._is_cutting_off = True

    async def run(self) -> None:
        async for elapsed in ticks(SWEEP_SECONDS):
            self._sweep(elapsed)

    def _sweep(self, elapsed: float) -> None:
        sleep = self._view.gate.state
        # Without Redis, nobody will finish a sleep that has only begun.
        is_awake = sleep == "awake" or (sleep == "falling_asleep" and not self._view.is_live)
        now = time.monotonic()
        for watch in self._watches:
            is_timed = is_awake or (sleep == "falling_asleep" and not watch.is_in_queue)
            if watch.count_down(elapsed if is_timed else 0):
                self._passive_health.last_alive[watch.backend] = now
            try:
                if failure := self._check(watch):
                    watch.trip(failure)
            except Exception as error:  # of one request, which must not end everybody's timeouts
                watch.trip(error)

    def _check(self, watch: Watch) -> Failure | None:
        if self._is_cutting_off:
            return Failure(Fault.SHUTDOWN, 503, "the proxy is shutting down")
        # The first sweep takes too much off.
        if watch.seconds_left < -SWEEP_SECONDS and not watch.extend():
            if not watch.renewal:
                return Failure(*watch.expiry, f"timed out waiting for {watch.awaited}")
            watch.seconds_left = watch.renewal
            self._passive_health.test(watch.backend)
            if watch.charge:
                self._rank_health.doubt(watch.charge, avoid=False)
        if watch.backend in self._passive_health.unreachable and not watch.has_fresh_tokens:
            return Failure(Fault.DISCONNECTED, 503, "the engine stopped passing its probes")
        ranks = self._rank_health
        is_hung = ranks.doubts and watch.charge and ranks.is_hung(watch.charge)
        if is_hung and not watch.has_fresh_tokens:
            return Failure(Fault.STALLED, 504, "the engine's rank does not generate")
        if watch.backend in self._view.overdue and watch.can_move and watch.can_move():
            return Failure(Fault.MOVED, 503, "the backend's drain timed out")
        return None
