"""A simulated engine's stored responses, and vLLM's routes for them."""

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.core.aliases import Json
from proxy.core.tasks import Tasks
from proxy.sim.errors import EngineError
from proxy.sim.routes.responses import ResponsesAnswer

MAX_RESPONSES = 10_000  # vLLM never evicts one


class Store:
    def __init__(self, is_on: bool) -> None:
        self.tasks = Tasks()
        self._is_on = is_on
        self._answers: dict[str, ResponsesAnswer] = {}
        self._running: dict[str, asyncio.Task[None]] = {}

    def with_history(self, body: Json) -> Json:
        if body.get("background") and not (self._is_on and body.get("store", True)):
            raise EngineError(400, "background needs store", "background")
        if (previous := body.get("previous_response_id")) is None:
            return body
        given = body["input"]
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return body | {"input": self._find(previous).history() + turns}

    def keep(self, answer: ResponsesAnswer) -> None:
        if self._is_on and answer.is_stored:
            self._answers[answer.id] = answer
            if len(self._answers) > MAX_RESPONSES:
                del self._answers[next(iter(self._answers))]

    def finish_later(self, answer: ResponsesAnswer, steps: AsyncIterator[object]) -> None:
        async def run() -> None:
            try:
                async for _ in steps:
                    pass
            finally:
                self._running.pop(answer.id, None)

        self._running[answer.id] = self.tasks.start(run())

    async def retrieve_or_cancel(self, request: Request) -> Response:
        try:
            answer = self._find(request.path_params["id"])
            if request.method == "POST":
                if answer.id not in self._running:
                    raise EngineError(400, "only a running background response can be cancelled")
                self._running.pop(answer.id).cancel()
                answer.choices[0].finish("abort")
        except EngineError as error:
            return JSONResponse(error.body, error.status)
        return JSONResponse(answer.as_it_stands())

    def _find(self, response_id: str) -> ResponsesAnswer:
        if response_id not in self._answers:
            raise EngineError(404, f"Response with id '{response_id}' not found.", "response_id")
        return self._answers[response_id]
