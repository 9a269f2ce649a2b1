"""One data-parallel rank: its cache, its batch, and the time that its prefills take."""

import asyncio
import time

from proxy.sim.batching import Batch, Hardware
from proxy.sim.cache import PrefixCache
from proxy.sim.model import Kv, kv_of
from proxy.sim.routes.answer import Answer
from proxy.sim.settings import SimSettings


class Rank:
    def __init__(self, settings: SimSettings) -> None:
        self.cache = PrefixCache(settings.cache_blocks)
        self.batch = Batch(
            Hardware.plain(settings.kv_tokens, settings.token_time, settings.prefill_token_time)
        )
        self.running = 0
        self.prompt_tokens = 0  # counted with a request's first token, as by vLLM
        self.generated_tokens = 0
        self._settings = settings
        self._queue_ends = 0.0

    async def prefill(self, answer: Answer) -> list[Kv]:
        """Prefills queue for the GPU's time, but not for their fixed part."""
        salt = None if self._settings.ignore_salt else answer.ask.cache_salt
        now = time.monotonic()
        answer.cached_tokens = sum(self.cache.admit(ids, salt) for ids in answer.prompts)
        if self._settings.kv_tokens:
            answer.uncomputed_tokens = answer.prompt_tokens - answer.cached_tokens
            return [kv_of(ids) for ids in answer.prompts]
        work = (answer.prompt_tokens - answer.cached_tokens) * self._settings.prefill_token_time
        self._queue_ends = max(self._queue_ends, now) + work
        await asyncio.sleep(self._queue_ends - now + self._settings.prefill_time)
        return [kv_of(ids) for ids in answer.prompts]
