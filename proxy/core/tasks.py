"""Background work, and a clock for timeouts that survives a frozen process."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

logger = logging.getLogger(__name__)


class Tasks:
    """Tasks that nobody awaits. A crash is logged, and leaving the block cancels the rest."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def __contains__(self, task: object) -> bool:
        return task in self._running

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        return self.adopt(asyncio.create_task(work))

    def adopt(self, task: asyncio.Task[Any]) -> asyncio.Task[Any]:
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("a background task crashed", exc_info=task.exception())

    async def __aenter__(self) -> "Tasks":
        return self

    async def __aexit__(self, *_: object) -> None:
        # Repeated, because a library may swallow a cancellation that meets its own timeout.
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running, timeout=0.1)


async def ticks(interval: float) -> AsyncIterator[float]:
    """Yields the seconds since the last tick, less the time that this process stood still.

    After a freeze, timers fire before the sockets are read. A timeout by the wall clock
    would then blame a peer whose answer has long been waiting.
    """
    while True:
        before = time.monotonic()
        await asyncio.sleep(interval)
        yield min(time.monotonic() - before, 2 * interval)


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
