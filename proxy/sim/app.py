"""The simulated engine's routes: vLLM's, and a few under /sim/ of its own."""

import contextlib
import json
import time
from collections.abc import AsyncIterator

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from proxy.address import join_host_port
from proxy.aliases import Json
from proxy.sim.cache import BLOCK_TOKENS
from proxy.sim.engine import Engine
from proxy.sim.errors import EngineError, rejecting_bad_input
from proxy.sim.faults import Fault
from proxy.sim.generation import Generation
from proxy.sim.routes.answer import Answer
from proxy.sim.routes.chat import ChatAnswer
from proxy.sim.routes.completions import CompletionAnswer
from proxy.sim.routes.generate import GenerateAnswer
from proxy.sim.routes.messages import MessagesAnswer
from proxy.sim.routes.responses import ResponsesAnswer
from proxy.sim.routes.single import SINGLE_ROUTES
from proxy.sim.transfers import Claim

GENERATING_ROUTES: dict[str, type[Answer]] = {
    "/v1/chat/completions": ChatAnswer,
    "/v1/completions": CompletionAnswer,
    "/v1/responses": ResponsesAnswer,
    "/v1/messages": MessagesAnswer,
    "/inference/v1/generate": GenerateAnswer,
}


class SimApp:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._routes = Starlette(
            routes=[
                *(
                    Route(path, Generation(engine, route), methods=["POST"])
                    for path, route in GENERATING_ROUTES.items()
                ),
                *(Route(path, self._single, methods=["POST"]) for path in SINGLE_ROUTES),
                Route("/v1/models", self._models),
                Route("/health", self._health),
                Route("/metrics", self._metrics),
                Route("/reset_prefix_cache", self._reset_prefix_cache, methods=["POST"]),
                *(
                    Route(f"/{name}", getattr(engine.sleep, name), methods=["POST"])
                    for name in ("sleep", "wake_up", "pause", "resume")
                ),
                Route("/is_sleeping", engine.sleep.is_sleeping),
                Route("/query", self._bootstrap),
                Route("/sim/kv", self._give_out_kv, methods=["POST"]),
                Route("/sim/faults", self._add_fault, methods=["POST"]),
                Route("/sim/faults", self._heal, methods=["DELETE"]),
            ],
            lifespan=self._running,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, key = scope.get("path", ""), self._engine.settings.api_key
        if path and path != "/sim/faults":
            await self._engine.stay_frozen()
        is_guarded = key and path.startswith(("/v1", "/v2", "/inference"))
        if is_guarded and Request(scope).headers.get("authorization") != f"Bearer {key}":
            await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        else:
            await self._routes(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _running(self, app: Starlette) -> AsyncIterator[None]:
        async with self._engine.client:
            yield

    async def _single(self, request: Request) -> Response:
        route = SINGLE_ROUTES[request.scope["path"]]
        try:
            with rejecting_bad_input():
                body = msgspec.json.decode(await request.body(), type=Json)
                self._engine.check_model(body.get("model"))
                return JSONResponse(route(body, self._engine.settings))
        except EngineError as error:
            is_anthropic = request.scope["path"].startswith("/v1/messages")
            content = MessagesAnswer.error_body(error) if is_anthropic else error.body
            return JSONResponse(content, error.status)

    async def _health(self, request: Request) -> Response:
        return Response(status_code=503 if self._engine.is_dead else 200)

    async def _models(self, request: Request) -> Response:
        settings = self._engine.settings
        card = {
            "id": settings.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "pd-proxy-sim",
            "root": settings.model,
            "parent": None,
            "max_model_len": settings.max_model_len,
            "permission": [],
        }
        adapters = (card | {"id": name, "parent": settings.model} for name in settings.adapters)
        return JSONResponse({"object": "list", "data": [card, *adapters]})

    async def _metrics(self, request: Request) -> Response:
        engine = self._engine
        values = {
            "vllm:num_requests_running": engine.running,
            "vllm:num_requests_waiting": 0,
            "vllm:kv_cache_usage_perc": min(1, engine.running / 256),
            "vllm:prompt_tokens_total": engine.prompt_tokens,
            "sim:requests_while_asleep_total": engine.sleep.requests_while_asleep,
            "vllm:prefix_cache_queries_total": engine.cache.queried_tokens,
            "vllm:prefix_cache_hits_total": engine.cache.hit_tokens,
            "vllm:external_prefix_cache_hits_total": engine.transfers.pulled_tokens,
            "sim:held_transfers": engine.transfers.count_held(),
        }
        labels = f'engine="0",model_name={json.dumps(engine.settings.model, ensure_ascii=False)}'
        sizes = f'block_size="{BLOCK_TOKENS}",num_gpu_blocks="{engine.settings.cache_blocks}"'
        return PlainTextResponse(
            f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{sizes}}} 1.0\n"
            + "".join(
                f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
                f"{name}{{{labels}}} {float(value)}\n"
                for name, value in values.items()
            )
        )

    async def _reset_prefix_cache(self, request: Request) -> Response:
        is_free = not self._engine.running and not self._engine.transfers.count_held()
        if is_free:
            self._engine.cache.clear()
        return JSONResponse({"success": is_free})

    async def _bootstrap(self, request: Request) -> Response:
        if self._engine.settings.connector != "mooncake":
            return Response(status_code=404)
        workers = {"0": {"0": f"tcp://{join_host_port(*request.scope['server'])}"}}
        rank = {"engine_id": self._engine.transfers.engine_id, "worker_addr": workers}
        return JSONResponse({"0": rank})

    async def _give_out_kv(self, request: Request) -> Response:
        if self._engine.is_dead:
            return Response(status_code=503)
        try:
            with rejecting_bad_input():
                claim = msgspec.json.decode(await request.body(), type=Claim)
            blocks = await self._engine.transfers.give_out(claim, request.is_disconnected)
        except EngineError as error:
            return JSONResponse(error.body, error.status)
        return JSONResponse(msgspec.to_builtins(blocks))

    async def _add_fault(self, request: Request) -> Response:
        try:
            self._engine.faults.add(msgspec.json.decode(await request.body(), type=Fault))
        except msgspec.DecodeError as problem:
            return JSONResponse({"error": str(problem)}, 400)
        return Response()

    async def _heal(self, request: Request) -> Response:
        self._engine.faults.clear()
        self._engine.is_dead = False
        return Response()
