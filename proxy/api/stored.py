"""Stored responses, each of which lives in the memory of one engine."""

import asyncio
import contextlib
import urllib.parse

import httpx
from starlette.requests import Request
from starlette.responses import Response

from proxy.api.auth import Auth
from proxy.api.direct import pass_through
from proxy.api.errors import response_of
from proxy.core.aliases import Headers
from proxy.core.backend import Backend
from proxy.protocol.body import Body
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Hints
from proxy.relay import response_ids
from proxy.store.view import View

# For an id that its client chose, or whose backend has been registered anew since.
MAX_ENGINES_ASKED = 64
MAX_ID_CHARACTERS = 500


class StoredResponses:
    def __init__(self, view: View, client: httpx.AsyncClient, auth: Auth) -> None:
        self._view = view
        self._client = client
        self._auth = auth

    async def retrieve_or_cancel(self, request: Request) -> Response:
        response_id = request.path_params["id"]
        try:
            tenant = self._auth.check_inference(request.headers.raw)
            headers = self._auth.for_engine(request.headers.raw)
            holder = await self._holder_of(response_id, tenant.name if tenant else None, headers)
            if not holder:
                raise _not_found(response_id)
            path = _path_of(response_id) + ("/cancel" if request.method == "POST" else "")
            return await pass_through(self._client, request, holder, path, headers, self._view)
        except Failure as failure:
            return response_of(failure.reply)

    async def prepare(self, body: Body, hints: Hints, headers: Headers) -> Body:
        """Sends a request where its predecessor is, and keeps it off other tenants' responses."""
        if (previous := body.get("previous_response_id", None, str)) is not None:
            holder = await self._holder_of(previous, hints.tenant, headers)
            model = body.get("model", None, str)
            names = self._view.config.aliases.get(model or "", [model])
            if holder and model and holder.models and set(names).isdisjoint(holder.models):
                message = "previous_response_id names a response of another model"
                raise Failure(Fault.REJECTED, 400, message)
            if holder and "decode" not in hints.pinned:
                hints.pinned = {"decode": holder.address}
        tenant = self._view.config.tenant_named(hints.tenant or "")
        is_limited = tenant and (tenant.max_inflight or tenant.tokens_per_minute)
        if is_limited and body.is_set("background"):  # it would go on after its lease, uncounted
            message = "a tenant with max-inflight or tokens-per-minute cannot use background"
            raise Failure(Fault.REJECTED, 400, message)
        chosen = body.get("request_id", None, str)
        is_allowed = chosen and response_ids.belongs_to(chosen, hints.tenant)
        return body if is_allowed else body.changed(without=("request_id",))

    async def _holder_of(
        self, response_id: str, tenant: str | None, headers: Headers
    ) -> Backend | None:
        if len(response_id) > MAX_ID_CHARACTERS or not response_ids.belongs_to(response_id, tenant):
            raise _not_found(response_id)
        backends = self._view.backends
        if address := self._view.tagged.get(response_ids.tag_in(response_id) or b""):
            return backends[address]
        engines = [b for b in backends.values() if b.role != "prefill" and b.health == "up"]
        asked = engines[:MAX_ENGINES_ASKED]
        answers = await asyncio.gather(*(self._has(b, response_id, headers) for b in asked))
        return next((each for each, has_it in zip(asked, answers, strict=True) if has_it), None)

    async def _has(self, backend: Backend, response_id: str, headers: Headers) -> bool:
        with contextlib.suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(self._view.config.probe_timeout):
                url = backend.url + _path_of(response_id)
                return (await self._client.get(url, headers=headers)).is_success
        return False


def _path_of(response_id: str) -> str:
    """Dots too, or the id `..` would lead to another route."""
    return "/v1/responses/" + urllib.parse.quote(response_id, safe="").replace(".", "%2E")


def _not_found(response_id: str) -> Failure:
    message = f"there is no response with the id `{response_id[:200]}`"
    return Failure(Fault.REJECTED, 404, message, "unknown response")
