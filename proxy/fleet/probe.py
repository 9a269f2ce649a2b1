"""Asks one engine how it is."""

import asyncio
from typing import NamedTuple

import httpx
import msgspec

from proxy.backend import Backend, Reading
from proxy.fleet.cards import read_cards
from proxy.fleet.reading import read_page
from proxy.settings import Settings

WEDGED = "answers /health but does not generate"
MAX_MODELS = 1000

# A new connection each time, because an old one can outlive the engine's port.
_CLOSE = ((b"connection", b"close"),)


class Verdict(NamedTuple):
    problem: str | None  # one of a few fixed texts, since it is shared through Redis
    models: tuple[str, ...] | None = None  # None if the engine would not say


class _Sleep(msgspec.Struct):
    is_sleeping: bool


class Prober:
    def __init__(self, client: httpx.AsyncClient, settings: Settings) -> None:
        self._client = client
        self._timeout = settings.probe_timeout
        self._generation_timeout = settings.stall_timeout

    async def probe(self, backend: Backend, must_generate: bool) -> Verdict:
        try:
            # Not /v1/models, which stays 200 when the engine behind the server has died.
            status = (await self._get(backend, "/health")).status_code
        except (TimeoutError, httpx.TimeoutException):
            return Verdict("does not answer")
        except httpx.HTTPError:
            return Verdict("cannot be reached")
        if status != 200:
            return Verdict(f"/health answers {status}")
        models = await self._models(backend)
        if must_generate and not await self._generates(backend, models or backend.models):
            return Verdict(WEDGED)
        return Verdict(None, models)

    async def count_requests(self, backend: Backend) -> int | None:
        """How many requests the engine itself says it has, from anyone; None if it does not say."""
        reading = await self.read(backend)
        return None if reading.running is None else reading.running + (reading.waiting or 0)

    async def read(self, backend: Backend) -> Reading:
        try:
            return read_page((await self._get(backend, "/metrics")).text)
        except (TimeoutError, httpx.HTTPError):
            return Reading()

    async def is_sleeping(self, backend: Backend) -> bool | None:
        try:
            page = await self._get(backend, "/is_sleeping")
            return msgspec.json.decode(page.content, type=_Sleep).is_sleeping
        except (TimeoutError, httpx.HTTPError, msgspec.DecodeError):
            return None

    async def _get(self, backend: Backend, path: str) -> httpx.Response:
        async with asyncio.timeout(self._timeout):
            return await self._client.get(backend.url + path, headers=_CLOSE)

    async def _models(self, backend: Backend) -> tuple[str, ...] | None:
        cards, _ = await read_cards(self._client, backend, self._timeout, _CLOSE)
        if cards is None:
            return None
        return tuple(dict.fromkeys(card.id for card in cards[:MAX_MODELS]))

    async def _generates(self, backend: Backend, models: tuple[str, ...]) -> bool:
        body = {"prompt": "Hi", "max_tokens": 1} | ({"model": models[0]} if models else {})
        tokens_before = (await self.read(backend)).tokens_seen
        try:
            async with asyncio.timeout(self._generation_timeout):
                answer = await self._client.post(f"{backend.url}/v1/completions", json=body)
        except TimeoutError:
            # Our token may just be far back in a queue that moves.
            return (await self.read(backend)).tokens_seen not in (None, tokens_before)
        except httpx.HTTPError:
            return False
        # A refusal, for a missing key or for lack of room, says nothing against the engine.
        return answer.status_code < 500 or answer.status_code == 503
