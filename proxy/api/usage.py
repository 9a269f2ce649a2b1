"""What each tenant has used: GET /usage, and the same as metrics."""

import contextlib
from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.auth import Auth
from proxy.api.errors import AdminError
from proxy.store.endpoint import RedisUnavailable
from proxy.store.usage import COUNTERS, UsageBook


class UsageRoutes:
    def __init__(self, book: UsageBook, auth: Auth) -> None:
        self._book = book
        self._auth = auth

    async def usage(self, request: Request) -> Response:
        self._auth.check_status(request)
        try:
            since, tenants = await self._book.read()
        except RedisUnavailable:
            raise AdminError(503, "usage is kept in Redis, which is unavailable") from None
        described = {
            name: {
                **{
                    each: sum(counts[each] for counts in tenant.models.values())
                    for each in COUNTERS
                },
                "inflight": tenant.inflight,
                "queued": tenant.queued,
                "models": tenant.models,
            }
            for name, tenant in tenants.items()
        }
        return JSONResponse({"since": since, "tenants": described})


async def usage_families(book: UsageBook) -> Iterable[Metric]:
    families = {
        counter: CounterMetricFamily(f"pd_fleet_tenant_{counter}", text, labels=("tenant", "model"))
        for counter, text in COUNTERS.items()
    }
    with contextlib.suppress(RedisUnavailable):
        for name, tenant in (await book.read())[1].items():
            for model, counts in tenant.models.items():
                for counter, family in families.items():
                    family.add_metric([name, model], counts[counter])
    return families.values()
