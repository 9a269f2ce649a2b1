"""vLLM's own admin routes, which here command the whole fleet."""

from dataclasses import dataclass
from typing import Literal

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.admin import apply_change, log_change
from proxy.api.errors import AdminError
from proxy.api.intake import read_admin_body
from proxy.config.flags import switch
from proxy.core.backend import Backend
from proxy.fleet.broadcast import broadcast
from proxy.fleet.health import HealthMonitor
from proxy.fleet.membership import Membership
from proxy.fleet.sleep import Sleeper
from proxy.protocol.body import Body
from proxy.store.view import SleepMode, View

_TAGS = ("weights", "kv_cache", "scheduling")


class _SleepOptions(msgspec.Struct):
    """Checked here, as a value that the engines refuse would leave the gate closed."""

    mode: SleepMode = "wait"
    level: Literal["0", "1", "2"] = "1"
    clear_cache: str = "true"


@dataclass
class Commands:
    view: View
    membership: Membership
    monitor: HealthMonitor
    sleeper: Sleeper
    client: httpx.AsyncClient

    async def reset_prefix_cache(self, request: Request) -> Response:
        await self.membership.refresh()
        engines = self.view.engines()
        log_change(request, [engine.address for engine in engines])
        path, query = request.scope["path"], request.scope["query_string"]
        failed = await broadcast(self.client, engines, path, query, self.view.config.probe_timeout)
        self.membership.forget_caches({each.address for each in engines if each.url not in failed})
        return JSONResponse({"failed": failed}, 500) if failed else Response()

    async def sleep(self, request: Request) -> Response:
        path, is_pause = request.scope["path"], request.scope["path"] == "/pause"
        try:
            options = msgspec.convert(dict(request.query_params), _SleepOptions)
            clears_cache = switch(options.clear_cache) if is_pause else options.level != "0"
        except (msgspec.ValidationError, ValueError) as problem:
            hint = "mode is wait, abort or keep, and level 0, 1 or 2"
            raise AdminError(400, f"{str(problem)[:200]}; {hint}") from None
        # The engines' own default is to abort.
        query = request.url.include_query_params(mode=options.mode).query.encode()
        sleeping = self.sleeper.sleep(path, query, options.mode, clears_cache)
        failed, is_idle = await apply_change(request, (), sleeping, refusal_status=409)
        if failed:
            return JSONResponse({"failed": failed}, 500)
        if is_pause:
            return JSONResponse({"status": "paused", "confirmed": is_idle})
        level = int(options.level)
        return JSONResponse({"status": "sleeping", "level": level, "confirmed": is_idle})

    async def wake(self, request: Request) -> Response:
        path, tags = request.scope["path"], request.query_params.getlist("tags")
        if not set(tags) <= set(_TAGS):
            raise AdminError(400, f"each of the tags must be one of {', '.join(_TAGS)}")
        waking = self.sleeper.wake(path, request.scope["query_string"])
        failed, is_awake = await apply_change(request, (), waking, refusal_status=409)
        if failed:
            return JSONResponse({"failed": failed}, 500)
        if path == "/resume":
            return JSONResponse({"status": "resumed" if is_awake else "sleeping"})
        return JSONResponse({"status": "awake" if is_awake else "sleeping", "tags": tags or None})

    async def is_sleeping(self, request: Request) -> Response:
        return JSONResponse({"is_sleeping": await self.sleeper.is_sleeping()})

    async def load_adapter(self, request: Request) -> Response:
        name, body = await self._read_adapter(request, "lora_name", "lora_path")
        bases = sorted({each.base_model for each in self.view.engines()} - {""})
        base = request.query_params.get("model") or (bases[0] if len(bases) == 1 else "")
        if base not in bases:
            raise AdminError(400, f"give the base model as ?model=, one of: {', '.join(bases)}")
        if name in bases:
            raise AdminError(400, "lora_name is the name of a base model")
        engines = [each for each in self.view.engines() if each.base_model == base]
        # An engine refuses one that it has, so the command can be repeated after a failure.
        replaces = body.is_on("load_inplace")
        lacking = [each for each in engines if replaces or name not in each.models]
        if not lacking:
            raise AdminError(409, "every engine has that adapter; set load_inplace to replace it")
        return await self._send_adapter(request, body, lacking, prefillers_first=True)

    async def unload_adapter(self, request: Request) -> Response:
        name, body = await self._read_adapter(request, "lora_name")
        engines = [each for each in self.view.engines() if name in each.models[1:]]
        if not engines:
            raise AdminError(404, f"no engine has the adapter `{name[:200]}`")
        return await self._send_adapter(request, body, engines, prefillers_first=False)

    async def _read_adapter(self, request: Request, *needed: str) -> tuple[str, Body]:
        body = await read_admin_body(request)
        if missing := [name for name in needed if not body.get(name, "", str)]:
            raise AdminError(400, f"the body needs {' and '.join(missing)}, as text")
        await self.monitor.probe_now(self.view.backends, self.view.config.probe_timeout)
        return body.get("lora_name", "", str), body

    async def _send_adapter(
        self, request: Request, body: Body, engines: list[Backend], prefillers_first: bool
    ) -> Response:
        """Clients can name an adapter once a decoder lists it, so it never lacks a prefiller."""
        names, config = [each.address for each in engines], self.view.config
        log_change(request, names)
        for is_prefiller in (prefillers_first, not prefillers_first):
            side = [each for each in engines if (each.role == "prefill") == is_prefiller]
            failed = await broadcast(
                self.client, side, request.scope["path"], b"", config.sleep_timeout, body.encode()
            )
            await self.monitor.probe_now((each.address for each in side), config.probe_timeout)
            if failed:
                hint = "the replica's log has why; vLLM needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                error = f"it failed on {', '.join(failed)}: {hint}"
                return JSONResponse({"error": error, "failed": failed}, 500)
        return JSONResponse({"changed": sorted(each.url for each in engines)})
