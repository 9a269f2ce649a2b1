"""GET /v1/models: the engines' own model cards, each model once."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.auth import Auth
from proxy.api.errors import response_of
from proxy.core.aliases import Headers
from proxy.core.backend import Backend
from proxy.core.tasks import Tasks
from proxy.fleet.probe import Listing, Prober
from proxy.protocol.errors import Failure, error_reply
from proxy.scheduler.outliers import Target
from proxy.scheduler.scheduler import Scheduler

# Engines are asked in rounds, each twice as large as the last, so that dead ones delay little.
ROUND_SECONDS = 0.25
# One engine may want another key. If this many refuse, it is the client's key that is wrong.
MAX_REFUSALS = 7


class Models:
    def __init__(self, scheduler: Scheduler, prober: Prober, auth: Auth) -> None:
        self._view = scheduler.view
        self._passive_health = scheduler.passive_health
        self._outliers = scheduler.outliers
        self._prober = prober
        self._auth = auth

    async def list_models(self, request: Request) -> Response:
        """Or gives the one that the path names."""
        try:
            tenant = self._auth.check_inference(request.headers.raw)
        except Failure as failure:
            return response_of(failure.reply)
        # Asked afresh, because the engines may want this client's key.
        headers = self._auth.for_engine(request.headers.raw)
        ready = [each for each in self._view.engines() if _can_answer(each)]
        answers = await self._ask_all(ready, headers)
        if all(answer.cards is None for answer in answers):
            others = [each for each in self._view.engines() if not _can_answer(each)]
            answers += await self._ask_all(others, headers)
        if answers and all(answer.cards is None for answer in answers):
            silence = error_reply(503, "no engine listed its models")
            return response_of(answers[0].refusal or silence)
        cards = {name: card for answer in answers for name, card in (answer.cards or {}).items()}
        for alias, members in self._view.config.aliases.items():
            if served := [cards[model] for model in members if members[model] and model in cards]:
                cards[alias] = served[0] | {"id": alias}
        allowed = tenant.models if tenant and tenant.models else cards
        cards = {name: card for name, card in cards.items() if name in allowed}
        if not (name := request.path_params.get("name")):
            return JSONResponse({"object": "list", "data": list(cards.values())})
        if name not in cards:
            return response_of(error_reply(404, f"the model `{name[:200]}` does not exist"))
        return JSONResponse(cards[name])

    async def _ask_all(self, backends: list[Backend], headers: Headers) -> list[Listing]:
        """One answer for each group of backends that serve the same models."""
        groups: dict[tuple[str, ...], list[Backend]] = {}
        for backend in sorted(backends, key=self._is_doubted):
            groups.setdefault(backend.models, []).append(backend)
        return await asyncio.gather(*(self._ask(groups[key], headers) for key in sorted(groups)))

    def _is_doubted(self, backend: Backend) -> bool:
        is_ejected = Target(backend.address) in self._outliers.ejections
        return (
            is_ejected or backend.health != "up" or backend.address in self._passive_health.avoided
        )

    async def _ask(self, backends: list[Backend], headers: Headers) -> Listing:
        refusals: list[Listing] = []
        asking: set[asyncio.Task[Listing]] = set()
        asked = 0
        async with Tasks() as tasks:
            while (asking or asked < len(backends)) and len(refusals) < MAX_REFUSALS:
                for backend in backends[asked : 2 * asked + 1]:
                    asking.add(tasks.start(self._prober.list_models(backend, headers)))
                asked = min(2 * asked + 1, len(backends))
                done, asking = await asyncio.wait(asking, timeout=ROUND_SECONDS)
                for listing in (each.result() for each in done):
                    if listing.cards is not None:
                        return listing
                    refusals += [listing] if listing.refusal else []
        return refusals[0] if refusals else Listing()


def _can_answer(backend: Backend) -> bool:
    return backend.role != "prefill" and backend.state in ("serving", "asleep")
