"""A simulated engine's sleep, and vLLM's routes for it."""

import asyncio
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

POLL_SECONDS = 0.01
_MEMORY = frozenset(("weights", "kv_cache"))


class Sleep:
    def __init__(self, count_running: Callable[[], int], clear_cache: Callable[[], None]) -> None:
        self.is_paused = False
        self.is_aborting = False
        self.requests_while_asleep = 0
        self._offloaded: frozenset[str] = frozenset()
        self._count_running = count_running
        self._clear_cache = clear_cache

    async def until_awake(self) -> None:
        while self.is_paused:
            await asyncio.sleep(POLL_SECONDS)

    async def sleep(self, request: Request) -> Response:
        level = int(request.query_params.get("level", "1"))
        await self._pause(request, clears_cache=level > 0)
        self._offloaded = _MEMORY if level else self._offloaded
        return JSONResponse({"status": "sleeping", "level": level})

    async def pause(self, request: Request) -> Response:
        await self._pause(request, request.query_params.get("clear_cache") != "false")
        return JSONResponse({"status": "paused"})

    async def wake_up(self, request: Request) -> Response:
        tags = request.query_params.getlist("tags")
        self._offloaded -= frozenset(tags or _MEMORY)
        self.is_paused = bool(self._offloaded)
        status = "sleeping" if self.is_paused else "awake"
        return JSONResponse({"status": status, "tags": tags or None})

    async def resume(self, request: Request) -> Response:
        self.is_paused = bool(self._offloaded)
        return JSONResponse({"status": "resumed"})

    async def is_sleeping(self, request: Request) -> Response:
        return JSONResponse({"is_sleeping": self.is_paused})

    async def _pause(self, request: Request, clears_cache: bool) -> None:
        mode = request.query_params.get("mode", "abort")
        self.is_aborting = mode == "abort"
        while mode != "keep" and not self.is_paused and self._count_running():
            await asyncio.sleep(POLL_SECONDS)
        self.is_paused, self.is_aborting = True, False
        if clears_cache and mode != "keep":
            self._clear_cache()
