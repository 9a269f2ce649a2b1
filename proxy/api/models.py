"""GET /v1/models: the engines' own model cards, each model once."""

import asyncio
import itertools

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.aliases import Headers
from proxy.api.auth import Auth
from proxy.api.errors import response_of
from proxy.backend import Backend
from proxy.fleet.cards import Card, read_cards
from proxy.relay.failure import Failure
from proxy.relay.reply import JSON_TYPE, Reply, error_reply
from proxy.scheduler.scheduler import Scheduler

MAX_ENGINES_TRIED = 3


class Models:
    def __init__(
        self, scheduler: Scheduler, client: httpx.AsyncClient, auth: Auth, timeout: float
    ) -> None:
        self._view = scheduler.view
        self._suspicions = scheduler.suspicions
        self._client = client
        self._auth = auth
        self._timeout = timeout

    async def list_models(self, request: Request) -> Response:
        try:
            self._auth.check_inference(request.headers.raw)
        except Failure as failure:
            return response_of(failure.reply)
        # Asked afresh, because the engines may want this client's key.
        headers = self._auth.for_engine(request.headers.raw)
        answers = await asyncio.gather(*(self._ask(alike, headers) for alike in self._alike()))
        refusals = [answer for answer in answers if isinstance(answer, Reply)]
        if refusals and len(refusals) == len(answers):
            return response_of(refusals[0])
        listings = (answer for answer in answers if isinstance(answer, list))
        cards = {card.id: card.fields for card in itertools.chain(*listings)}
        return JSONResponse({"object": "list", "data": list(cards.values())})

    def _alike(self) -> list[list[Backend]]:
        """The backends that can answer requests, grouped by the models that they serve."""
        groups: dict[tuple[str, ...], list[Backend]] = {}
        serving = [
            each
            for each in self._view.backends.values()
            if each.role != "prefill" and each.state in ("serving", "asleep")
        ]
        for backend in sorted(serving, key=lambda each: each.address in self._suspicions.avoided):
            groups.setdefault(backend.models, []).append(backend)
        return [groups[models] for models in sorted(groups)]

    async def _ask(self, backends: list[Backend], headers: Headers) -> list[Card] | Reply:
        for backend in backends[:MAX_ENGINES_TRIED]:
            cards, refusal = await read_cards(self._client, backend, self._timeout, headers)
            if refusal:
                return reply_of(refusal)
            if cards is not None:
                return cards
        return error_reply(503, "no engine listed its models")


def reply_of(refusal: httpx.Response) -> Reply:
    return Reply(refusal.status_code, [JSON_TYPE], refusal.content)
