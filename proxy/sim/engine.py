"""A simulated engine's state, and what it does with one request."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator

import httpx

from proxy.sim import model
from proxy.sim.ask import Ask
from proxy.sim.cache import PrefixCache
from proxy.sim.choice import Choice
from proxy.sim.errors import Cut, EndedEarly, EngineError
from proxy.sim.faults import Fault, Faults
from proxy.sim.routes.answer import Answer
from proxy.sim.settings import SimSettings
from proxy.sim.transfers import Transfers
from proxy.upstream.transport import Transport

__all__ = ["Engine", "SimSettings"]

# Each running request makes a decoding step this much longer.
BATCH_SLOWDOWN = 0.01
MAX_CHOICES = 128


class Engine:
    def __init__(self, settings: SimSettings) -> None:
        self.settings = settings
        self.client = httpx.AsyncClient(transport=Transport(), trust_env=False)
        self.cache = PrefixCache(settings.cache_blocks)
        self.transfers = Transfers(self.client)
        self.faults = Faults()
        self.is_dead = False
        self.running = 0
        self._prefills_end = 0.0

    async def admit(self, answer: Answer, fault: Fault | None) -> None:
        """Raises what vLLM's handler would, and then frees the prefiller's blocks as it does."""
        ask, params = answer.ask, answer.ask.params
        needed = {"remote_block_ids", "remote_request_id", "remote_host", "remote_port"}
        if params.get("do_remote_prefill") and not needed <= params.keys():
            self.is_dead = True
        self._check_alive()
        try:
            self._validate(ask, max(map(len, answer.prompts)))
            if fault and fault.kind == "status":
                raise EngineError(fault.status, "a simulated fault")
        except EngineError:
            if params.get("do_remote_prefill"):
                with contextlib.suppress(EngineError):
                    await self.transfers.pull(params)
            raise
        copies = (prompt for prompt in answer.prompts for _ in range(ask.n or 1))
        answer.choices = [Choice(index, prompt, ask) for index, prompt in enumerate(copies)]

    async def generate(
        self, answer: Answer, fault: Fault | None, address: tuple[str, int]
    ) -> AsyncIterator[Choice]:
        """Yields a choice whenever it has enough for an event."""
        ask = answer.ask
        kvs = await self._load_kvs(ask, answer, address)
        least = math.inf if ask.ignore_eos else ask.min_tokens
        models = [model.generate(kv, least, ask.tool_use(self.settings)) for kv in kvs]
        for choice, kv in zip(answer.choices, kvs, strict=True):
            choice.is_thinking = kv.is_thinking and ask.messages is not None
        for step in itertools.count():
            unfinished = [choice for choice in answer.choices if not choice.finish_reason]
            if not unfinished:
                return
            if step:
                await asyncio.sleep(self.settings.token_time * (1 + BATCH_SLOWDOWN * self.running))
            await self.stay_frozen()
            is_evicted = fault and fault.after == step and await self._strike(fault)
            abort_at = fault.after if fault and fault.kind == "abort" else None
            self._check_alive()
            for choice in unfinished:
                if is_evicted:
                    choice.finish("stop", "recomputed")
                elif abort_at != 0:
                    choice.add(next(models[choice.index]))
                room = ask.limit or self.settings.max_model_len - len(choice.prompt)
                if choice.generated == room:
                    choice.finish("length")
                if choice.generated == abort_at:
                    choice.finish("abort")
                if choice.finish_reason or choice.untaken_tokens >= self.settings.tokens_per_event:
                    yield choice

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.settings.model):
            raise EngineError(404, f"The model `{name}` does not exist.", "model")

    async def stay_frozen(self) -> None:
        while self.faults.is_frozen:
            await asyncio.sleep(0.02)

    async def _load_kvs(self, ask: Ask, answer: Answer, address: tuple[str, int]) -> list[model.Kv]:
        params, copies = ask.kv_transfer_params or {}, ask.n or 1
        if params.get("do_remote_prefill"):
            # One transfer serves every prompt of the request, rightly or not.
            kv = await self.transfers.pull(params)
            self.transfers.pulled_tokens += answer.prompt_tokens
            answer.cached_tokens = params.get("remote_prefill_cached_tokens", answer.prompt_tokens)
            return [kv] * len(answer.choices)
        prompts = [choice.prompt for choice in answer.choices[::copies]]
        answer.cached_tokens = sum(self.cache.admit(ids, ask.cache_salt) for ids in prompts)
        await self._compute(answer.prompt_tokens - answer.cached_tokens)
        kvs = [model.kv_of(choice.prompt) for choice in answer.choices]
        if params.get("do_remote_decode"):
            # Every choice holds blocks, but the answer names only the first one's.
            answer.transfer_params, *_ = [
                self.transfers.hold(
                    answer.id, kv, len(choice.prompt), answer.cached_tokens, address
                )
                for kv, choice in zip(kvs, answer.choices, strict=True)
            ]
            if self.settings.no_cached_param:
                del answer.transfer_params["remote_prefill_cached_tokens"]
        return kvs

    async def _compute(self, tokens: int) -> None:
        """Prefills queue for the GPU's time, but not for their fixed part."""
        now = time.monotonic()
        self._prefills_end = (
            max(self._prefills_end, now) + tokens * self.settings.prefill_token_time
        )
        await asyncio.sleep(self._prefills_end - now + self.settings.prefill_time)

    async def _strike(self, fault: Fault) -> bool:
        """Returns whether the request is evicted."""
        if fault.kind == "cut":
            raise Cut
        if fault.kind == "end":
            raise EndedEarly
        if fault.kind == "error":
            raise EngineError(fault.status, "a simulated fault")
        if fault.kind == "stall":
            await asyncio.Event().wait()
        self.is_dead |= fault.kind == "die"
        return fault.kind == "evict"

    def _check_alive(self) -> None:
        if self.is_dead:
            raise EngineError(500, "the engine core is dead")

    def _validate(self, ask: Ask, longest_prompt: int) -> None:
        most, limit = self.settings.max_model_len, ask.limit
        self.check_model(ask.model)
        if limit is not None and not 1 <= limit <= most:
            raise EngineError(400, f"max_tokens must be from 1 to {most}", "max_tokens")
        if longest_prompt + (limit or 1) > most:
            raise EngineError(400, f"the context is limited to {most} tokens", "input_tokens")
        if limit and ask.min_tokens > limit:
            raise EngineError(400, "min_tokens is greater than max_tokens")
        if ask.n is not None and not 1 <= ask.n <= MAX_CHOICES:
            raise EngineError(400, f"n must be from 1 to {MAX_CHOICES}", "n")
