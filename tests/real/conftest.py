"""Opt-in tests on real engines, through nginx and two replicas. docs/testing.md has the command."""

import asyncio
import os
import re

import openai
import pytest

from proxy.address import parse_address, split_list
from tests.support.cluster import Cluster

# Read at import, since other tests must not see it.
KEY = os.environ.get("OPENAI_API_KEY") or "unused"


class RealFleet:
    async def start(self, cluster, urls):
        self.cluster, self.urls, self.redis = cluster, urls, cluster.redis()
        flags = [
            "--redis-url",
            self.redis.url,
            "--prefill",
            *urls["prefill"],
            "--decode",
            *urls["decode"],
        ]
        # A decoder that prefills by itself would give the same text, and prove nothing.
        flags += ["--require-prefiller", "--probe-timeout", "30"]
        env = {"OPENAI_API_KEY": KEY}
        self.replicas = await asyncio.gather(*(cluster.replica(*flags, env=env) for _ in range(2)))
        self.url = (await cluster.nginx()).url
        await cluster.answers(f"{self.url}/health")
        self.proxy, self.plain = (
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
            for url in (self.url, urls["plain"][0])
        )
        self.model = (await self.proxy.models.list()).data[0].id
        return self

    async def transferred_tokens(self):
        pattern = r"^vllm:external_prefix_cache_hits_total\{.*\} (\S+)"
        pages = [
            (await self.cluster.http.get(f"{url}/metrics")).text for url in self.urls["decode"]
        ]
        return sum(map(float, re.findall(pattern, "".join(pages), re.MULTILINE)))


@pytest.fixture(scope="module")
async def real(pytestconfig, tmp_path_factory):
    given = {
        role: pytestconfig.getoption(f"--real-{role}") for role in ("prefill", "decode", "plain")
    }
    if not all(given.values()):
        pytest.skip("needs --real-prefill, --real-decode and --real-plain")
    urls = {
        role: [parse_address(each).url for each in split_list(text)] for role, text in given.items()
    }
    async with Cluster(tmp_path_factory.mktemp("real")) as cluster:
        fleet = await RealFleet().start(cluster, urls)
        async with fleet.proxy, fleet.plain:
            yield fleet
