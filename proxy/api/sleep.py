"""vLLM's routes for sleeping and pausing, for the whole fleet."""

from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.auth import Auth
from proxy.api.changes import apply_change
from proxy.api.errors import AdminError
from proxy.config.flags import switch
from proxy.fleet.sleep import Sleeper
from proxy.store.view import SleepMode

_TAGS = ("weights", "kv_cache", "scheduling")


class _Options(msgspec.Struct):
    """Checked here, as a value that the engines refuse would leave the gate closed."""

    mode: SleepMode = "wait"
    level: Literal["0", "1", "2"] = "1"
    clear_cache: str = "true"


class SleepRoutes:
    def __init__(self, sleeper: Sleeper, auth: Auth) -> None:
        self._sleeper = sleeper
        self._auth = auth

    async def sleep(self, request: Request) -> Response:
        self._auth.check_admin(request)
        path, is_pause = request.scope["path"], request.scope["path"] == "/pause"
        try:
            options = msgspec.convert(dict(request.query_params), _Options)
            clears_cache = switch(options.clear_cache) if is_pause else options.level != "0"
        except (msgspec.ValidationError, ValueError) as problem:
            hint = "mode is wait, abort or keep, and level 0, 1 or 2"
            raise AdminError(400, f"{str(problem)[:200]}; {hint}") from None
        # The engines' own default is to abort.
        query = request.url.include_query_params(mode=options.mode).query.encode()
        sleeping = self._sleeper.sleep(path, query, options.mode, clears_cache)
        failed, is_idle = await apply_change(request, (), sleeping, refusal_status=409)
        if failed:
            return JSONResponse({"failed": failed}, 500)
        reply = (
            {"status": "paused"}
            if is_pause
            else {"status": "sleeping", "level": int(options.level)}
        )
        return JSONResponse({**reply, "confirmed": is_idle})

    async def wake(self, request: Request) -> Response:
        self._auth.check_admin(request)
        path, tags = request.scope["path"], request.query_params.getlist("tags")
        if not set(tags) <= set(_TAGS):
            raise AdminError(400, f"each of the tags must be one of {', '.join(_TAGS)}")
        waking = self._sleeper.wake(path, request.scope["query_string"])
        failed, is_awake = await apply_change(request, (), waking, refusal_status=409)
        if failed:
            return JSONResponse({"failed": failed}, 500)
        if path == "/resume":
            return JSONResponse({"status": "resumed" if is_awake else "sleeping"})
        return JSONResponse({"status": "awake" if is_awake else "sleeping", "tags": tags or None})

    async def is_sleeping(self, request: Request) -> Response:
        self._auth.check_status(request)
        return JSONResponse({"is_sleeping": await self._sleeper.is_sleeping()})
