import asyncio
from typing import Self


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
