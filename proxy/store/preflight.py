"""Stops a replica at its start if its Redis can never work. One that is merely down may come up."""

import asyncio
import contextlib

from proxy.config.settings import Settings
from proxy.core.errors import CommandError
from proxy.store.endpoint import Endpoint, RedisUnavailable, RedisUnusable
from proxy.store.heartbeat import FORMAT
from proxy.store.link import Link


def check_redis(settings: Settings) -> None:
    assert settings.redis_url
    endpoint = Endpoint(settings.redis_url, settings.redis_timeout)
    link = Link(endpoint, settings.redis_prefix, "preflight", settings.redis_timeout)
    with contextlib.suppress(RedisUnavailable):
        asyncio.run(_check(link))


async def _check(link: Link) -> None:
    try:
        async with link.opened():
            await link.call("check", format=FORMAT)
    except RedisUnusable as problem:
        raise CommandError(f"cannot use Redis at {link.endpoint}: {problem}") from None
    finally:
        await link.endpoint.aclose()
