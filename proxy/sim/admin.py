"""What a simulated engine says of itself, and the adapters that it can be told to load."""

import time

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from proxy.core.aliases import Json
from proxy.sim.engine import Engine
from proxy.sim.errors import EngineError, rejecting_bad_input

_KV_CONNECTORS = {
    "nixl": "NixlConnector",
    "mooncake": "MooncakeConnector",
    "ascend": "MooncakeConnectorV1",
    "ascend-layerwise": "MooncakeLayerwiseConnector",
}


class Admin:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._settings = engine.settings

    def routes(self) -> list[Route]:
        prefix = "" if self._settings.is_sglang else "/v1"
        return [
            Route("/v1/models", self._models),
            *([] if self._settings.is_sglang else [Route("/version", self._version)]),
            *([] if self._settings.no_server_info else [Route("/server_info", self._info)]),
            Route(f"{prefix}/load_lora_adapter", self._change_adapters, methods=["POST"]),
            Route(f"{prefix}/unload_lora_adapter", self._change_adapters, methods=["POST"]),
        ]

    async def _models(self, request: Request) -> Response:
        settings = self._settings
        card = {
            "id": settings.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "sglang" if settings.is_sglang else "pd-proxy-sim",
            "root": settings.model,
            "parent": None,
            "max_model_len": settings.max_model_len,
            "permission": [],
        }
        adapters = (card | {"id": name, "parent": settings.model} for name in self._engine.adapters)
        return JSONResponse({"object": "list", "data": [card, *adapters]})

    async def _version(self, request: Request) -> Response:
        return JSONResponse({"version": self._settings.version})

    async def _info(self, request: Request) -> Response:
        connector, role = self._settings.connector, self._settings.role
        if self._settings.is_sglang:
            mode = "null" if role == "mixed" else role
            return JSONResponse({"disaggregation_mode": mode, "version": "1.0.1"})
        if request.query_params.get("config_format") != "json":
            return JSONResponse({"vllm_config": "as text"})
        roles = {} if connector == "nixl" else {"prefill": "kv_producer", "decode": "kv_consumer"}
        name = _KV_CONNECTORS.get(connector)
        transfer = name and {"kv_connector": name, "kv_role": roles.get(role, "kv_both")}
        return JSONResponse({"vllm_config": {"kv_transfer_config": transfer}})

    async def _change_adapters(self, request: Request) -> Response:
        adapters = self._engine.adapters
        try:
            with rejecting_bad_input():
                body = msgspec.json.decode(await request.body(), type=Json)
                name = body["lora_name"]
                if "unload" in request.scope["path"]:
                    adapters.remove(name)
                elif not body["lora_path"] or (name in adapters and not body.get("load_inplace")):
                    raise EngineError(400, f"the adapter {name} is loaded already")
                elif name not in adapters:
                    adapters.append(name)
        except EngineError as error:
            return JSONResponse(error.body, error.status)
        return PlainTextResponse("Success")
