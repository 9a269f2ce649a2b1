"""The doctor's tiny requests: whether each pair's KV moves, and whether caches keep to a salt."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import httpx
import msgspec

from proxy.connectors import connector_named
from proxy.core.aliases import Headers, Json
from proxy.core.backend import NO_CONNECTOR, Backend
from proxy.core.placement import Leg
from proxy.fleet.probe import Prober
from proxy.protocol.body import Body, decode_or
from proxy.protocol.errors import JSON_TYPE, Failure
from proxy.protocol.request import Hints, Request
from proxy.protocol.routes import COMPLETIONS, ROUTES
from proxy.protocol.routes.base import Route
from proxy.relay.answer import Answer
from proxy.relay.client import Sink
from proxy.relay.exchange import Exchange
from proxy.relay.legs import Relay
from proxy.telemetry.trace import Trace

PROMPT_WORDS = 300  # over two of the largest blocks, since only whole ones may move
TRIAL_SECONDS = 20
COUNTER_SECONDS, POLL_SECONDS = 2, 0.1  # an engine's counters lag behind its answers
DECODERS_AT_ONCE = 16


def _chat(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 2}


_ASKING: dict[str, Callable[[str], Json]] = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 2},
    "/v1/chat/completions": _chat,
    "/v1/messages": _chat,
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 2, "store": False},
}


class Pair(NamedTuple):
    prefiller: Backend | None
    decoder: Backend  # or a mixed backend


class Trial(msgspec.Struct):
    prefill: str | None
    decode: str
    problem: str | None = None
    kv_moved: bool | None = None  # None if there was none to move, or the decoder does not say
    skipped: str | None = None  # why it says nothing of its engines
    ms: int | None = None

    @property
    def name(self) -> str:
        return " > ".join(filter(None, (self.prefill, self.decode)))


class _Error(msgspec.Struct):
    message: str = ""
    error: "_Error | None" = None


class Trials:
    """They take leases like any request, so caps and the sleep gate hold."""

    def __init__(
        self, relay: Relay, prober: Prober, client: httpx.AsyncClient, headers: Headers
    ) -> None:
        self._relay = relay
        self._prober = prober
        self._client = client
        self._headers = [*headers, JSON_TYPE]
        self._permits = asyncio.Semaphore(DECODERS_AT_ONCE)

    async def run(self, pairs: list[Pair], connector: str) -> list[Trial]:
        # One at a time on each decoder, or its counter would not tell whose KV has come.
        locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        relay = self._relay

        async def try_alone(pair: Pair) -> Trial:
            async with locks[pair.decoder.address], self._permits:
                return await self._try(pair, relay)

        async with contextlib.AsyncExitStack() as stack:
            if connector != relay.settings.connector:
                other = connector_named(connector)(relay.settings, self._client)
                await stack.enter_async_context(other.running())
                relay = dataclasses.replace(relay, connector=other)
            return await asyncio.gather(*map(try_alone, pairs))

    async def find_unsalted(self, pair: Pair) -> list[str]:
        """The routes on which a prompt is found in the cache under another salt."""
        found = []
        for route in (each for each in ROUTES if each.path in _ASKING):
            fields, cached = _ASKING[route.path](_new_prompt(pair)), 0
            with contextlib.suppress(Failure, TimeoutError):  # as for a route that it lacks
                for _ in range(2):
                    salt = secrets.token_hex(8)
                    answer = self._answer_to(pair, route, cache_salt=salt, **fields)
                    await _exchange(answer, self._relay, _new_trace())
                    cached = answer.count_prompt()[1]
            if cached:
                found.append(route.path)
        return found

    async def _try(self, pair: Pair, relay: Relay) -> Trial:
        prefiller, decoder = pair
        trial = Trial(prefiller.address if prefiller else None, decoder.address)
        before, began = (await self._prober.read(decoder)).tokens_pulled, time.monotonic()
        await self._send(pair, relay, trial)
        trial.ms = round((time.monotonic() - began) * 1000)
        if trial.problem or trial.skipped or not prefiller:
            return trial
        if before is not None:
            trial.kv_moved = await self._has_pulled_since(decoder, before)
        elif not relay.connector.decoders_can_prefill:
            trial.kv_moved = decoder.kv_connector != NO_CONNECTOR
        return trial

    async def _send(self, pair: Pair, relay: Relay, trial: Trial) -> None:
        answer = self._answer_to(pair, COMPLETIONS, prompt=_new_prompt(pair), max_tokens=2)
        try:
            await _exchange(answer, relay, trace := _new_trace())
        except TimeoutError:
            trial.problem = f"no answer within {TRIAL_SECONDS} s"
        except Failure as failure:
            reply = failure.engines_reply
            said = decode_or(_Error(), reply.body if reply else None, _Error)
            first = next((each.cause for each in trace.attempts if each.cause), failure.cause)
            trial.problem = ": ".join(filter(None, (first, (said.error or said).message[:200])))
            if not pair.prefiller and failure.status in (400, 404, 405, 501):
                trial.problem, trial.skipped = None, "it takes no completions"  # as for embeddings
        if trial.problem and not trace.placed:
            trial.problem, trial.skipped = None, "it had no room"

    def _answer_to(self, pair: Pair, route: Route, **fields: object) -> Answer:
        legs: dict[Leg, Backend | None] = {"prefill": pair.prefiller, "decode": pair.decoder}
        hints = Hints(pinned={leg: each.address for leg, each in legs.items() if each})
        body = Body({}).changed(without=(), model=pair.decoder.base_model, **fields)
        return Answer(Request(route, b"", self._headers, body, hints=hints))

    async def _has_pulled_since(self, decoder: Backend, before: int) -> bool:
        deadline = time.monotonic() + COUNTER_SECONDS
        while ((await self._prober.read(decoder)).tokens_pulled or 0) <= before:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True


async def _exchange(answer: Answer, relay: Relay, trace: Trace) -> None:
    async with asyncio.timeout(TRIAL_SECONDS):
        await Exchange(relay, answer, Sink(), trace).run()


def _new_prompt(pair: Pair) -> str:
    """Which no cache has."""
    words = min(PROMPT_WORDS, (pair.decoder.context or 2 * PROMPT_WORDS) // 2)
    return secrets.token_hex(4) + " the" * words


def _new_trace() -> Trace:
    return Trace(b"doctor-%s" % secrets.token_hex(8).encode(), "/doctor", is_id_ours=True)
