"""Stored responses, each of which lives in the memory of one engine."""

import asyncio
import contextlib
from dataclasses import dataclass

import httpx
from starlette.requests import Request
from starlette.responses import Response

from proxy.api.auth import Auth
from proxy.api.direct import pass_through
from proxy.core.aliases import Headers
from proxy.core.backend import Backend
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Hints
from proxy.protocol.routes import RESPONSES
from proxy.relay import response_ids
from proxy.store.view import View

# For an id that its client chose, or whose backend has been registered anew since.
MAX_ENGINES_ASKED = 64
MAX_ID_CHARACTERS = 500
MIN_ID_CHARACTERS = 16  # among tenants, since SGLang aborts all ids that begin with a given one


@dataclass
class StoredResponses:
    view: View
    client: httpx.AsyncClient
    auth: Auth

    async def retrieve_or_cancel(self, request: Request) -> Response:
        response_id = request.path_params["id"]
        tenant = self.auth.check_inference(request.headers.raw)
        headers = self.auth.for_engine(request.headers.raw)
        holder = await self._holder_of(response_id, tenant.name if tenant else None, headers)
        if not holder:
            raise _not_found(response_id)
        path = response_ids.path_of(response_id) + ("/cancel" if request.method == "POST" else "")
        return await pass_through(self.client, request, holder, path, headers, self.view, RESPONSES)

    async def prepare(self, body: Body, hints: Hints, headers: Headers) -> Body:
        """Sends a request where its predecessor is, and keeps it off other tenants' responses."""
        model = hints.asked_model = body.get("model", "", str)
        if (previous := body.get("previous_response_id", None, str)) is not None:
            holder = await self._holder_of(previous, hints.tenant, headers)
            is_alias = model in self.view.config.aliases
            was_alias = (
                holder and model not in holder.models and response_ids.was_for(previous, model)
            )
            if holder and holder.models and (is_alias or was_alias):
                hints.model = await self._model_of(previous, holder, headers)
            elif holder and model and holder.models and model not in holder.models:
                message = "previous_response_id names a response of another model"
                raise Failure(Fault.REJECTED, 400, message)
            if holder and "decode" not in hints.pinned:
                hints.pinned = {"decode": holder.address}
        tenant = self.view.config.tenant_named(hints.tenant or "")
        is_limited = tenant and (tenant.max_inflight or tenant.tokens_per_minute)
        if is_limited and body.is_set("background"):  # it would go on after its lease, uncounted
            message = "a tenant with max-inflight or tokens-per-minute cannot use background"
            raise Failure(Fault.REJECTED, 400, message)
        chosen = body.get("request_id", None, str)
        is_long_enough = chosen and (not tenant or len(chosen) >= MIN_ID_CHARACTERS)
        is_allowed = chosen and is_long_enough and response_ids.belongs_to(chosen, hints.tenant)
        return body if is_allowed else body.changed(without=("request_id",))

    async def _holder_of(
        self, response_id: str, tenant: str | None, headers: Headers
    ) -> Backend | None:
        if len(response_id) > MAX_ID_CHARACTERS or not response_ids.belongs_to(response_id, tenant):
            raise _not_found(response_id)
        backends = self.view.backends
        if address := self.view.tagged.get(response_ids.tag_in(response_id) or b""):
            return backends[address]
        engines = [b for b in backends.values() if b.role != "prefill" and b.health == "up"]
        asked = engines[:MAX_ENGINES_ASKED]
        answers = await asyncio.gather(*(self._fetch(b, response_id, headers) for b in asked))
        return next((each for each, found in zip(asked, answers, strict=True) if found), None)

    async def _model_of(self, response_id: str, holder: Backend, headers: Headers) -> str:
        """A conversation stays on its model, also once its alias has changed or is gone."""
        if len(holder.models) == 1:
            return holder.base_model
        fields: Fields = decode_or({}, await self._fetch(holder, response_id, headers), Fields)
        model = decode_or("", fields.get("model"), str)
        return model if model in holder.models else ""

    async def _fetch(self, backend: Backend, response_id: str, headers: Headers) -> bytes | None:
        with contextlib.suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(self.view.config.probe_timeout):
                url = backend.url + response_ids.path_of(response_id)
                reply = await self.client.get(url, headers=headers)
                return reply.content if reply.is_success else None
        return None


def _not_found(response_id: str) -> Failure:
    message = f"there is no response with the id `{response_id[:200]}`"
    return Failure(Fault.REJECTED, 404, message, "unknown response")
