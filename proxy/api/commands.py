"""vLLM's own admin routes, which here command the whole fleet."""

from typing import Literal

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.admin import apply_change, log_change
from proxy.api.auth import Auth
from proxy.api.errors import AdminError
from proxy.api.intake import read_admin_body
from proxy.config.flags import switch
from proxy.core.backend import Backend
from proxy.fleet.broadcast import broadcast
from proxy.fleet.health import HealthMonitor
from proxy.fleet.sleep import Sleeper
from proxy.protocol.body import Body
from proxy.store.view import SleepMode, View

_TAGS = ("weights", "kv_cache", "scheduling")


class AdapterRoutes:
    def __init__(
        self, view: View, monitor: HealthMonitor, client: httpx.AsyncClient, auth: Auth
    ) -> None:
        self._view = view
        self._monitor = monitor
        self._client = client
        self._auth = auth

    async def load(self, request: Request) -> Response:
        name, body = await self._read(request, "lora_name", "lora_path")
        bases = sorted({each.base_model for each in self._view.engines()} - {""})
        base = request.query_params.get("model") or (bases[0] if len(bases) == 1 else "")
        if base not in bases:
            raise AdminError(400, f"give the base model as ?model=, one of: {', '.join(bases)}")
        if name in bases:
            raise AdminError(400, "lora_name is the name of a base model")
        engines = [each for each in self._view.engines() if each.base_model == base]
        # An engine refuses one that it has, so the command can be repeated after a failure.
        replaces = body.get("load_inplace", False, bool)
        lacking = [each for each in engines if replaces or name not in each.models]
        if not lacking:
            raise AdminError(409, "every engine has that adapter; set load_inplace to replace it")
        return await self._send(request, body, lacking, prefillers_first=True)

    async def unload(self, request: Request) -> Response:
        name, body = await self._read(request, "lora_name")
        engines = [each for each in self._view.engines() if name in each.models[1:]]
        if not engines:
            raise AdminError(404, f"no engine has the adapter `{name[:200]}`")
        return await self._send(request, body, engines, prefillers_first=False)

    async def _read(self, request: Request, *needed: str) -> tuple[str, Body]:
        self._auth.check_admin(request)
        body = await read_admin_body(request)
        if missing := [name for name in needed if not body.get(name, "", str)]:
            raise AdminError(400, f"the body needs {' and '.join(missing)}, as text")
        await self._monitor.probe_now(self._view.backends, self._view.config.probe_timeout)
        return body.get("lora_name", "", str), body

    async def _send(
        self, request: Request, body: Body, engines: list[Backend], prefillers_first: bool
    ) -> Response:
        """Clients can name an adapter once a decoder lists it, so it never lacks a prefiller."""
        names, config = [each.address for each in engines], self._view.config
        log_change(request, names)
        for is_prefiller in (prefillers_first, not prefillers_first):
            side = [each for each in engines if (each.role == "prefill") == is_prefiller]
            failed = await broadcast(
                self._client, side, request.scope["path"], b"", config.sleep_timeout, body.encode()
            )
            await self._monitor.probe_now((each.address for each in side), config.probe_timeout)
            if failed:
                hint = "the replica's log has why; vLLM needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                error = f"it failed on {', '.join(failed)}: {hint}"
                return JSONResponse({"error": error, "failed": failed}, 500)
        return JSONResponse({"changed": sorted(each.url for each in engines)})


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
