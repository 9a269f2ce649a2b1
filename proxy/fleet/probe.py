"""Asks one engine how it is."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from typing import NamedTuple

import httpx
import msgspec
from msgspec.structs import replace

from proxy.core.backend import Backend, Reading, Setup
from proxy.fleet import setup
from proxy.fleet.cards import MAX_OWNER_CHARACTERS, read_cards
from proxy.fleet.metrics import read_loads, read_page, read_rank, read_ranks
from proxy.protocol.body import decode_or
from proxy.protocol.headers import RANK
from proxy.store.view import View

WEDGED = "answers /health but does not generate"
MAX_MODELS = 1000
MAX_RANKS = 64  # each is scored for each request; an engine with more chooses by itself
READINGS_PER_WAIT = 4  # of an engine's counters, while it is waited for

# A new connection each time, because an old one can outlive the engine's port.
_CLOSE = ((b"connection", b"close"),)

_Asking = Awaitable[httpx.Response | None]


class Verdict(NamedTuple):
    problem: str | None  # one of a few fixed texts, since it is shared through Redis
    models: tuple[str, ...] | None = None  # None if the engine would not say
    owned_by: str | None = None
    context: int | None = None
    wants_key: bool = False


class _Version(msgspec.Struct):
    version: str = ""


class _Sleep(msgspec.Struct):
    is_sleeping: bool


class Prober:
    def __init__(
        self,
        client: httpx.AsyncClient,
        view: View,
        last_alive: Mapping[str, float],
        may_test_decoders: bool = True,
    ) -> None:
        self._client = client
        self._view = view
        self._last_alive = last_alive
        self._may_test_decoders = may_test_decoders

    async def probe(
        self, backend: Backend, must_generate: bool, rank: int | None = None
    ) -> Verdict:
        """An engine that must generate does so on `rank`, or else on one of its own choice."""
        if problem := await self._check_health(backend):
            return Verdict(problem)
        cards, refusal = await read_cards(
            self._client, backend, self._view.config.probe_timeout, _CLOSE
        )
        verdict = Verdict(None, wants_key=refusal is not None and refusal.status_code in (401, 403))
        if cards is not None:
            models = tuple(dict.fromkeys(card.id for card in cards[:MAX_MODELS]))
            kind = (cards[0].owned_by, cards[0].max_model_len) if cards else (None, None)
            verdict = Verdict(None, models, *kind)
        listed = replace(backend, models=verdict.models or backend.models)
        if must_generate and not await self._generates(listed, rank, watched=None):
            return Verdict(WEDGED)
        return verdict

    async def generates(self, backend: Backend, rank: int) -> bool:
        """For one rank, whatever the others do."""
        return await self._generates(backend, rank, watched=rank)

    async def count_requests(self, backend: Backend) -> int | None:
        """How many requests the engine itself says it has, from anyone; None if it does not say."""
        reading = await self.read(backend)
        return None if reading.running is None else reading.running + (reading.waiting or 0)

    async def read(self, backend: Backend, rank: int | None = None) -> Reading:
        page = await self._text_at(backend, "/metrics")
        return read_page(page) if rank is None else read_rank(page, rank)

    async def read_with_ranks(self, backend: Backend) -> tuple[Reading, list[Reading] | None]:
        page = await self._text_at(backend, "/metrics")
        if path := backend.capabilities.ranks_path:
            ranks = read_loads(await self._text_at(backend, path))
        else:
            ranks = read_ranks(page)
        return read_page(page), ranks if 1 < len(ranks) <= MAX_RANKS else None

    async def read_setup(self, backend: Backend) -> Setup:
        found = setup.read_setup(await self._text_at(backend, setup.PATH))
        return replace(found, release=await self._read_version(backend))

    async def _read_version(self, backend: Backend) -> str:
        page = await self._text_at(backend, backend.capabilities.paths.get("/version", "/version"))
        return decode_or(_Version(), page.encode(), _Version).version[:MAX_OWNER_CHARACTERS]

    async def is_sleeping(self, backend: Backend) -> bool | None:
        try:
            page = await self._get(backend, "/is_sleeping")
            return msgspec.json.decode(page.content, type=_Sleep).is_sleeping
        except (TimeoutError, httpx.HTTPError, msgspec.DecodeError):
            return None

    async def _text_at(self, backend: Backend, path: str) -> str:
        try:
            return (await self._get(backend, path)).text
        except (TimeoutError, httpx.HTTPError):
            return ""

    async def _get(self, backend: Backend, path: str) -> httpx.Response:
        async with asyncio.timeout(self._view.config.probe_timeout):
            return await self._client.get(backend.url + path, headers=_CLOSE)

    async def _check_health(self, backend: Backend) -> str | None:
        try:
            # Not /v1/models, which stays 200 when the engine behind the server has died.
            asking = self._client.get(f"{backend.url}/health", headers=_CLOSE)
            answer = await self._unless_busy(backend, asking, self._view.config.probe_timeout)
        except (TimeoutError, httpx.TimeoutException):
            return "does not answer"
        except httpx.HTTPError:
            return "cannot be reached"
        if answer is None or answer.status_code == 200:
            return None
        return f"/health answers {answer.status_code}"

    async def _generates(self, backend: Backend, rank: int | None, watched: int | None) -> bool:
        asking: _Asking
        if backend.role == "decode" and not self._may_test_decoders:
            asking = self._until_idle(backend, watched)
        else:
            model = {"model": backend.base_model} if backend.models else {}
            asking = self._client.post(
                f"{backend.url}/v1/completions",
                json={"prompt": "Hi", "max_tokens": 1, **model},
                headers=[] if rank is None else [(RANK, b"%d" % rank)],
            )
        try:
            answer = await self._unless_busy(
                backend, asking, self._view.config.stall_timeout, watched
            )
        except (TimeoutError, httpx.HTTPError):
            return False
        # A refusal, for a missing key or for lack of room, says nothing against the engine.
        return answer is None or answer.status_code < 500 or answer.status_code == 503

    async def _until_idle(self, backend: Backend, rank: int | None) -> None:
        while (await self.read(backend, rank)).running:
            await asyncio.sleep(self._view.config.stall_timeout / READINGS_PER_WAIT)

    async def _unless_busy(
        self, backend: Backend, asking: _Asking, seconds: float, rank: int | None = None
    ) -> httpx.Response | None:
        """The answer; or None if it takes too long on an engine or rank that works meanwhile."""
        began, counts = time.monotonic(), set()

        async def read_counters() -> None:
            while True:
                await asyncio.sleep(seconds / READINGS_PER_WAIT)
                counts.add((await self.read(backend, rank)).tokens_seen)

        reading = asyncio.create_task(read_counters())
        try:
            async with asyncio.timeout(seconds):
                return await asking
        except TimeoutError:
            has_answered = rank is None and self._last_alive.get(backend.address, 0) > began
            if len(counts - {None}) > 1 or has_answered:
                return None
            raise
        finally:
            reading.cancel()
