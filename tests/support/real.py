"""Real engines, behind nginx and two replicas."""

import asyncio
import contextlib
import os
import re
import secrets

import openai
import pytest

from tests.support.basics import until

# Read at import, since other tests must not see it.
KEY = os.environ.get("OPENAI_API_KEY") or "unused"


class RealFleet:
    async def start(self, cluster, urls, more_flags):
        self.cluster, self.urls, self.redis = cluster, urls, cluster.redis()
        self.flags = ["--prefill", *urls["prefill"], "--decode", *urls["decode"], *more_flags]
        self.flags += ["--probe-timeout", "30"]
        self.env = {"OPENAI_API_KEY": KEY}
        # A decoder that prefills by itself would give the same text, and prove nothing.
        flags = [*self.flags, "--redis-url", self.redis.url, "--require-prefiller"]
        self.replicas = await asyncio.gather(
            *(cluster.replica(*flags, env=self.env) for _ in range(2))
        )
        self.url = (await cluster.nginx()).url
        await cluster.answers(f"{self.url}/health")
        self.proxy, self.plain = (
            openai.AsyncOpenAI(
                base_url=f"{url}/v1",
                api_key=KEY,
                max_retries=0,
                timeout=600,
                http_client=cluster.http,
            )
            for url in (self.url, urls["plain"][0])
        )
        card = (await self.proxy.models.list()).data[0]
        self.model, self.is_sglang, self.more_flags = card.id, card.owned_by == "sglang", more_flags
        return self

    def needs_vllm(self, feature):
        if self.is_sglang:
            pytest.skip(f"SGLang's prefillers and decoders lack {feature}")

    @contextlib.asynccontextmanager
    async def transferring(self):
        """The decoders' own metrics must show that the block made them pull KV.

        SGLang's do not count that, but they cannot answer without it.
        """

        async def has_transferred_more():
            return self.is_sglang or await self._transferred_tokens() > before

        before = await self._transferred_tokens()
        yield
        await until(has_transferred_more, 30)

    async def _transferred_tokens(self):
        pattern = r"^vllm:external_prefix_cache_hits_total\{.*\} (\S+)"
        pages = [
            (await self.cluster.http.get(f"{url}/metrics")).text for url in self.urls["decode"]
        ]
        return sum(map(float, re.findall(pattern, "".join(pages), re.MULTILINE)))


def fresh_prompt(topic="France"):
    """New to every cache, so that the decoder has to fetch its KV."""
    return f"Note {secrets.token_hex(4)}. " + "Read with care. " * 12 + f"Some facts about {topic}:"
