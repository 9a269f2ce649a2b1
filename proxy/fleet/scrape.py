"""Fetches every engine's /metrics at once."""

import asyncio
from collections.abc import Iterable

import httpx

from proxy.core.backend import Backend

MAX_PAGE_BYTES = 8 * 1024**2


async def scrape(
    client: httpx.AsyncClient, backends: Iterable[Backend], timeout: float
) -> dict[str, bytes | str]:
    """Address -> its page, or as text why there is none."""
    fetches = {}
    async with asyncio.TaskGroup() as group:
        for backend in backends:
            fetches[backend.address] = group.create_task(_fetch(client, backend, timeout))
            await asyncio.sleep(0)  # a hundred requests in one turn would hold up the streams
    return {address: fetch.result() for address, fetch in fetches.items()}


async def _fetch(client: httpx.AsyncClient, backend: Backend, timeout: float) -> bytes | str:
    headers = {"accept": "text/plain; version=0.0.4", "accept-encoding": "identity"}
    page = bytearray()
    try:
        async with asyncio.timeout(timeout):
            # vLLM has redirected this path to the one with a slash. No other place is followed.
            for path in ("/metrics", "/metrics/"):
                async with client.stream("GET", backend.url + path, headers=headers) as answer:
                    if answer.status_code == 200:
                        async for chunk in answer.aiter_raw():
                            page += chunk
                            if len(page) > MAX_PAGE_BYTES:
                                return f"it is over {MAX_PAGE_BYTES} bytes"
                        return bytes(page)
                if not answer.is_redirect:
                    break
            return f"status {answer.status_code}"
    except (TimeoutError, httpx.HTTPError) as error:
        return str(error) or f"no answer within {timeout:g} s"
