"""Sends one command to every engine at once."""

import asyncio
import logging
from collections.abc import Iterable

import httpx

from proxy.core.backend import Backend
from proxy.protocol.errors import JSON_TYPE

logger = logging.getLogger(__name__)


async def broadcast(
    client: httpx.AsyncClient,
    backends: Iterable[Backend],
    path: str,
    query: bytes,
    timeout: float,
    body: bytes = b"",
) -> list[str]:
    """Returns the URLs of the engines that did not carry it out."""

    async def problem_of(backend: Backend) -> str | None:
        its_path = backend.capabilities.paths.get(path, path)
        url = httpx.URL(backend.url + its_path, query=query or None)
        try:
            async with asyncio.timeout(timeout):
                answer = await client.post(url, content=body, headers=[JSON_TYPE] if body else [])
        except (TimeoutError, httpx.HTTPError) as error:
            return str(error) or f"no answer within {timeout:g} s"
        if not answer.is_success:
            return f"status {answer.status_code}: {answer.text[:200]!r}"
        return "success: false" if _says_it_failed(answer) else None

    backends = list(backends)
    failed = []
    problems = await asyncio.gather(*map(problem_of, backends))
    for backend, problem in zip(backends, problems, strict=True):
        if problem:
            logger.warning("%s failed on %s: %s", path, backend.address, problem)
            failed.append(backend.url)
    return sorted(failed)


def _says_it_failed(answer: httpx.Response) -> bool:
    try:
        return answer.json()["success"] is False
    except (ValueError, KeyError, TypeError):
        return False  # older engines answer with no body
