"""What all replicas have seen lately: GET /requests, and GET /activity for the status page."""

import contextlib
from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.auth import Auth
from proxy.api.errors import AdminError, is_on
from proxy.core.aliases import Json
from proxy.store.endpoint import RedisUnavailable
from proxy.store.journal import STEP_SECONDS, Journal
from proxy.telemetry.tally import quantile
from proxy.telemetry.trace import MAX_LOGGED_CHARACTERS

ROWS_ON_THE_PAGE = 30


class Activity:
    def __init__(self, journal: Journal, auth: Auth) -> None:
        self._journal = journal
        self._auth = auth

    async def requests(self, request: Request) -> Response:
        self._auth.check_status(request)
        only_slow = is_on(request, "slow")
        wanted = request.query_params.get("id", "").encode()[:MAX_LOGGED_CHARACTERS]
        with _needing_redis():
            recent = await self._journal.requests()
        found = [
            each
            for each in recent
            if any(name.startswith(wanted.decode(errors="replace")) for name in _ids_of(each))
            and ("slow" in each["why"] or not only_slow)
        ]
        return JSONResponse({"requests": found})

    async def activity(self, request: Request) -> Response:
        self._auth.check_status(request)
        with _needing_redis():
            traffic, events, requests = await self._journal.latest(ROWS_ON_THE_PAGE)
        points = [
            {
                "time": step.time,
                "requests_per_second": step.requests / STEP_SECONDS,
                "failures_per_second": step.failures / STEP_SECONDS,
                "first_token_p50": quantile(0.5, step.first_token),
                "first_token_p95": quantile(0.95, step.first_token),
            }
            for step in traffic
        ]
        return JSONResponse({"traffic": points, "events": events, "requests": requests})


def _ids_of(request: Json) -> tuple[str, ...]:
    """Its own, its reply's, and its trace's, which follows the version in a traceparent."""
    return request["id"], request.get("reply_id", ""), request.get("traceparent", "")[3:]


@contextlib.contextmanager
def _needing_redis() -> Iterator[None]:
    try:
        yield
    except RedisUnavailable:
        raise AdminError(503, "this is kept in Redis, which is unavailable") from None
