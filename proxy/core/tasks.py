"""Background work, blocks that others can end, and a clock that survives a frozen process."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, Self

logger = logging.getLogger(__name__)

RESTART_SECONDS = 1
CRASH_SHOWN_SECONDS = 300


class Tasks:
    """Tasks that nobody awaits. A crash is logged, and leaving the block cancels the rest."""

    def __init__(self, on_crash: Callable[[], None] | None = None) -> None:
        self._on_crash = on_crash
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
            if self._on_crash:
                self._on_crash()

    async def __aenter__(self) -> "Tasks":
        return self

    async def __aexit__(self, *_: object) -> None:
        # Repeated, because a library may swallow a cancellation that meets its own timeout.
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running, timeout=0.1)


class Loops:
    """A replica's background loops. One that crashes is started again, and the status says so."""

    def __init__(self) -> None:
        self._crashed: dict[str, float] = {}

    async def keep(self, loop: Callable[[], Awaitable[None]]) -> None:
        name = getattr(loop, "func", loop).__qualname__  # a partial has no name of its own
        while True:
            try:
                return await loop()
            except Exception:
                logger.exception("%s crashed, and is started again", name)
                self._crashed[name] = time.monotonic()
                await asyncio.sleep(RESTART_SECONDS)

    def crashed_lately(self) -> list[str]:
        since = time.monotonic() - CRASH_SHOWN_SECONDS
        return [name for name, when in self._crashed.items() if when > since]


async def ticks(interval: float) -> AsyncIterator[float]:
    """Yields the seconds since the last tick, less the time that this process stood still.

    After a freeze, timers fire before the sockets are read. A timeout by the wall clock
    would then blame a peer whose answer has long been waiting.
    """
    clock = asyncio.get_running_loop().time
    while True:
        before = clock()
        await asyncio.sleep(interval)
        yield min(clock() - before, 2 * interval)


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class Interruption:
    """A block that others can end with an error. It costs less than an asyncio.timeout."""

    _error: Exception | None = None
    _task: asyncio.Task[object] | None = None

    @property
    def is_open(self) -> bool:
        return self._task is not None

    def trip(self, error: Exception) -> None:
        """Not to be called from the block's own task."""
        if self._task and not self._error:
            self._error = error
            self._task.cancel()

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        task, self._task = self._task, None
        try:
            # If the task is also being cancelled from further out, that goes first.
            if task and self._error and not task.uncancel() and kind is asyncio.CancelledError:
                raise self._error from None
        finally:
            self._error = None  # or its traceback would hold the request in a cycle
