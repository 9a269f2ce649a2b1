"""Ends waits on engines that last too long or have become pointless.

One sweep serves all requests, so an event costs an assignment rather than a new timer.
"""

import asyncio
import math
from collections.abc import Container
from types import TracebackType

from proxy.relay.failure import Failure, Fault
from proxy.tasks import ticks

SWEEP_SECONDS = 0.1
NO_LIMIT = math.inf


class Watch:
    """A block that raises Failure once it is tripped."""

    def __init__(self, watches: set["Watch"], backend: str, seconds: float, awaited: str) -> None:
        self.backend = backend
        self.seconds_left = seconds
        self.awaited = awaited
        # Tokens show that an engine works, even one that has closed its port to shut down.
        self.is_streaming = False
        self._watches = watches
        self._scope = asyncio.timeout(None)
        self._failure: Failure | None = None

    def trip(self, failure: Failure) -> None:
        if not self._failure:
            self._failure = failure
            self._scope.reschedule(0)

    async def __aenter__(self) -> "Watch":
        await self._scope.__aenter__()
        self._watches.add(self)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._watches.remove(self)
        try:
            await self._scope.__aexit__(kind, error, traceback)
        except TimeoutError:
            assert self._failure
            raise self._failure from None


class Watchdog:
    def __init__(self, unreachable: Container[str]) -> None:
        self._unreachable = unreachable
        self._watches: set[Watch] = set()
        self._is_cutting_off = False

    def watch(self, backend: str, seconds: float, awaited: str) -> Watch:
        return Watch(self._watches, backend, seconds, awaited)

    def cut_off(self) -> None:
        """Fails every request, so that none is cut silently when the process ends."""
        self._is_cutting_off = True

    async def run(self) -> None:
        async for elapsed in ticks(SWEEP_SECONDS):
            for watch in self._watches:
                watch.seconds_left -= elapsed
                if self._is_cutting_off:
                    watch.trip(Failure.own(Fault.SHUTDOWN, 503, "the proxy is shutting down"))
                elif watch.seconds_left < -SWEEP_SECONDS:  # the first sweep takes too much off
                    cause = f"timed out waiting for {watch.awaited}"
                    watch.trip(Failure.own(Fault.STALLED, 504, cause))
                elif not watch.is_streaming and watch.backend in self._unreachable:
                    cause = "the engine stopped answering its probes"
                    watch.trip(Failure.own(Fault.DISCONNECTED, 503, cause))
