"""HTTP to the proxy: each call goes to the next replica, and to another if that one fails."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence

import httpx
import msgspec

from proxy.core.address import parse_address, split_list
from proxy.core.aliases import Json
from proxy.rollout.errors import RolloutError
from proxy.upstream.transport import Transport

CONNECT_SECONDS = 10
FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 8
MAX_QUOTED_CHARACTERS = 1000

# A replica or its balancer has no room or is going away. Engines' failures were retried already.
_WORTH_REPEATING = (429, 502, 503)


class Replicas:
    def __init__(self, urls: str | Sequence[str], timeout: float | None, retries: int) -> None:
        given = split_list(urls) if isinstance(urls, str) else urls
        self._urls = [parse_address(url).url for url in given]
        if not self._urls:
            raise ValueError("give the address of at least one replica")
        self._calls = itertools.count()
        self._retries = retries
        # httpx's own pool slows down with every open connection.
        self._http = httpx.AsyncClient(
            transport=Transport(),
            timeout=_limits(timeout),
            headers={"content-type": "application/json", "accept-encoding": "identity"},
            trust_env=False,
        )

    async def call(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes = b"",
        query: Json | None = None,
        timeout: float | None = None,
    ) -> httpx.Response:
        path = "/" + path.removeprefix("/")
        limits = self._http.timeout if timeout is None else _limits(timeout)
        first, count = next(self._calls), len(self._urls)
        for attempt in range(count * (1 + max(0, self._retries))):
            rounds, offset = divmod(attempt, count)
            if rounds and not offset:
                await asyncio.sleep(min(FIRST_DELAY_SECONDS * 2 ** (rounds - 1), MAX_DELAY_SECONDS))
            url = self._urls[(first + offset) % count] + path
            try:
                response = await self._http.request(
                    method, url, headers=headers, content=body, params=query, timeout=limits
                )
            except (httpx.ReadTimeout, httpx.LocalProtocolError) as problem:
                raise RolloutError(f"{url}: {problem}") from problem
            except httpx.TransportError as problem:
                error = RolloutError(f"cannot reach {url}: {problem}")
                continue
            if response.is_success:
                return response
            error = _refusal(path, response)
            if response.status_code not in _WORTH_REPEATING:
                break
        raise error

    async def aclose(self) -> None:
        await self._http.aclose()


def json_of(response: httpx.Response) -> Json:
    try:
        return msgspec.json.decode(response.content or b"{}", type=Json)
    except msgspec.DecodeError:
        quoted = response.text[:MAX_QUOTED_CHARACTERS]
        raise RolloutError(f"{response.url} did not answer as pd-proxy: {quoted}") from None


def _limits(timeout: float | None) -> httpx.Timeout:
    return httpx.Timeout(timeout, connect=CONNECT_SECONDS)


def _refusal(path: str, response: httpx.Response) -> RolloutError:
    try:
        reply = json_of(response)
    except RolloutError:
        reply = {}
    error = reply.get("error") or response.text
    reason = str(error.get("message", error) if isinstance(error, dict) else error)
    message = f"{path} answered {response.status_code}: {reason[:MAX_QUOTED_CHARACTERS]}"
    return RolloutError(message, response.status_code, tuple(reply.get("failed") or ()))
