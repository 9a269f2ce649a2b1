"""How many tokens the fleet's models take, by the engines' own model cards."""

import asyncio
import time

import httpx
import msgspec

from proxy.backend import Backend
from proxy.relay.failure import Failure, Fault
from proxy.relay.reply import JSON_TYPE, Headers, Reply
from proxy.scheduler.view import View

# An engine can come back with another length at the same address.
FRESH_SECONDS = 30


class _Card(msgspec.Struct):
    id: str
    max_model_len: int | None = None  # an adapter has none


class _Listing(msgspec.Struct):
    data: list[_Card]


class ContextLengths:
    def __init__(self, view: View, client: httpx.AsyncClient, timeout: float) -> None:
        self._view = view
        self._client = client
        self._timeout = timeout
        self._asking = asyncio.Lock()
        self._asked: list[Backend] = []
        self._listings: list[list[_Card]] = []
        self._expires = 0.0

    async def of(self, model: str | None, headers: Headers) -> int:
        """The shortest among its engines, since any of them may get the request."""
        async with self._asking:
            await self._refresh(headers)
        its_own = [cards for cards in self._listings if any(card.id == model for card in cards)]
        lengths = [card.max_model_len for cards in its_own or self._listings for card in cards]
        if not any(lengths):
            message = "set stop_conditions.max_tokens: the engines do not list a max_model_len"
            raise Failure(Fault.REJECTED, 400, message)
        return min(filter(None, lengths))

    async def _refresh(self, headers: Headers) -> None:
        # Sleeping engines list their models too, and the request is to wait for them.
        engines = [
            each
            for each in self._view.backends.values()
            if each.role != "prefill" and each.health == "up"
        ]
        if engines == self._asked and time.monotonic() < self._expires:
            return
        answers = await asyncio.gather(*(self._ask(engine, headers) for engine in engines))
        listings = [answer for answer in answers if isinstance(answer, list)]
        if listings:
            self._asked, self._listings = engines, listings
            self._expires = time.monotonic() + FRESH_SECONDS
        elif refusal := next((each for each in answers if isinstance(each, Reply)), None):
            raise Failure.of_engine(refusal)
        elif not self._listings:
            raise Failure(Fault.NO_BACKEND, 503, "no decode backend is available")

    async def _ask(self, engine: Backend, headers: Headers) -> list[_Card] | Reply | None:
        try:
            async with asyncio.timeout(self._timeout):
                answer = await self._client.get(f"{engine.url}/v1/models", headers=headers)
            if answer.is_client_error:
                return Reply(answer.status_code, [JSON_TYPE], answer.content)
            return msgspec.json.decode(answer.content, type=_Listing).data
        except (TimeoutError, httpx.HTTPError, msgspec.DecodeError):
            return None
