"""The client, for a training loop. Its event loop has a thread, so the caller may have one too."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

from proxy.core.aliases import Json
from proxy.rollout.batch import Hook
from proxy.rollout.client import MAX_CONCURRENCY, RETRIES, AsyncRolloutClient, Callback, Info
from proxy.rollout.results import Rollout

T = TypeVar("T")


class RolloutClient:
    """Has the methods of AsyncRolloutClient, for any thread. Async hooks use `aio` instead."""

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        model: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        max_concurrency: int = MAX_CONCURRENCY,
        timeout: float | None = None,
        retries: int = RETRIES,
    ) -> None:
        self.aio = AsyncRolloutClient(
            urls,
            model=model,
            api_key=api_key,
            admin_key=admin_key,
            max_concurrency=max_concurrency,
            timeout=timeout,
            retries=retries,
        )
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._is_closed = False
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="pd-proxy client", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels what other threads are waiting for."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def submit_chat_completions(
        self, callback: Callback[Info], callback_additional_info: Info, **request: Any
    ) -> None:
        """A plain callback runs in the caller's thread, and may call this again."""
        completion, error, context = self._run(lambda: self.aio.outcome_of(request))
        result = context.run(callback, completion, callback_additional_info, error)
        if inspect.isawaitable(result):
            context.run(self._run, lambda: result)

    def generate_sequences(
        self,
        conversations: Iterable[Iterable[Any]],
        *,
        on_turn: Hook | None = None,
        max_turns: int | None = None,
        concurrency: int | None = None,
        progress: bool = True,
        **request: Any,
    ) -> list[Rollout]:
        return self._run(
            lambda: self.aio.generate_sequences(
                conversations,
                on_turn=on_turn,
                max_turns=max_turns,
                concurrency=concurrency,
                progress=progress,
                **request,
            )
        )

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        self._run(lambda: self.aio.sleep(level, mode))

    def wake_up(self, tags: str | Iterable[str] = ()) -> None:
        self._run(lambda: self.aio.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._run(self.aio.is_sleeping)

    def admin(
        self, method: str, path: str, body: Json | None = None, query: Json | None = None
    ) -> Json:
        return self._run(lambda: self.aio.admin(method, path, body, query))

    def _serve(self) -> None:
        async def until_closed() -> None:
            async with self.aio:
                await self._closing.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await work()

        if threading.current_thread() is self._thread:
            raise RuntimeError("this would block its own event loop; await client.aio instead")
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the client is closed")
            future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, so that the engines stop too
