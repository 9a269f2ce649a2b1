"""Stored responses, each of which lives in the memory of one engine.

An id of ours says which backend has the response, whose it is, and for what model.
"""

import asyncio
import hashlib
import re
import secrets
import urllib.parse
from dataclasses import dataclass

import httpx
import msgspec

from proxy.config.tenants import DEFAULT_TENANT
from proxy.core.aliases import Headers, Json
from proxy.core.backend import Backend
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Hints
from proxy.store.view import View
from proxy.upstream.transport import get_within

# For an id that does not name its backend, as when its client chose it, or it was continued.
MAX_ENGINES_ASKED = 64
MAX_ID_CHARACTERS = 500
MIN_ID_CHARACTERS = 16  # among tenants, since SGLang aborts all ids that begin with a given one

# An engine stores only what it has generated itself. So the rest goes into the metadata.
BEGINNING = "pd_proxy_beginning"

_OURS = re.compile(r"resp_([0-9a-f]{32})-([0-9a-f]{8})-([0-9a-f]{16})")


class Beginning(msgspec.Struct):
    """What a response that was continued lacks on its engine."""

    attempt: int
    output: list[Json]
    ids: list[Json]  # of each item that the client had heard of
    opening: Json
    prompt_tokens: int  # 0 if the request was repeated
    generated: int
    reasoning_tokens: int
    is_spent: bool
    max_output_tokens: int | None
    metadata: Json | None


@dataclass
class Finder:
    view: View
    client: httpx.AsyncClient
    may_be_cut_short: bool  # an engine that evicts a response stores its start as if it were whole

    async def prepare(self, body: Body, hints: Hints, headers: Headers) -> Body:
        """Sends a request where its predecessor is, and keeps it off other tenants' responses."""
        if body.inner("metadata").is_set(BEGINNING):
            raise Failure(Fault.REJECTED, 400, f"the key `{BEGINNING}` in metadata is reserved")
        model = hints.asked_model = body.get("model", "", str)
        if (previous := body.get("previous_response_id", None, str)) is not None:
            engine, stored = await self.find(previous, hints.tenant, headers)
            is_alias = model in self.view.config.aliases
            was_alias = engine and model not in engine.models and was_for(previous, model)
            if engine and engine.models and (is_alias or was_alias):
                hints.model = _model_of(stored, engine)
            elif engine and model and engine.models and model not in engine.models:
                message = "previous_response_id names a response of another model"
                raise Failure(Fault.REJECTED, 400, message)
            if engine and "decode" not in hints.pinned:
                hints.pinned = {"decode": engine.address}
        tenant = self.view.config.tenant_named(hints.tenant or "")
        is_limited = tenant and (tenant.max_inflight or tenant.tokens_per_minute)
        if is_limited and body.is_on("background"):  # it would go on after its lease, uncounted
            message = "a tenant with max-inflight or tokens-per-minute cannot use background"
            raise Failure(Fault.REJECTED, 400, message)
        chosen = body.get("request_id", None, str)
        is_long_enough = chosen and (not tenant or len(chosen) >= MIN_ID_CHARACTERS)
        is_allowed = chosen and is_long_enough and belongs_to(chosen, hints.tenant)
        return body if is_allowed else body.changed(without=("request_id",))

    async def find(
        self, response_id: str, tenant: str | None, headers: Headers
    ) -> tuple[Backend | None, bytes | None]:
        """Its engine, and what that has stored. Its id names the one that began it."""
        if len(response_id) > MAX_ID_CHARACTERS or not belongs_to(response_id, tenant):
            raise not_found(response_id)
        backends = self.view.backends
        named = backends.get(self.view.tagged.get(tag_in(response_id) or b"", ""))
        others = [b for b in backends.values() if b.role != "prefill" and b is not named]
        first = [named] if named else []
        for engines in [first + others] if self.may_be_cut_short else [first, others]:
            asked = [each for each in engines if each.health == "up"][:MAX_ENGINES_ASKED]
            answers = await asyncio.gather(*(self._fetch(b, response_id, headers) for b in asked))
            if found := [each for each in zip(asked, answers, strict=True) if each[1]]:
                return max(found, key=lambda each: _attempt_of(each[1]))
        # A prefiller is given nothing that is to be stored.
        return named if named and named.role != "prefill" else None, None

    async def _fetch(self, backend: Backend, response_id: str, headers: Headers) -> bytes | None:
        url = backend.url + path_of(response_id)
        reply = await get_within(self.view.config.probe_timeout, self.client, url, headers)
        return reply.content if reply and reply.is_success else None


def whole_response(response: Json) -> Json:
    """As its client had it, from what the engine that ended it has."""
    if not (beginning := _beginning_in(response.get("metadata"))):
        return response
    first, rest = beginning.output, [] if beginning.is_spent else list(response.get("output") or [])
    if first and rest and first[-1].get("content") and first[-1]["type"] == rest[0].get("type"):
        more = rest.pop(0).get("content") or ()
        first[-1]["content"][0]["text"] += "".join(each["text"] for each in more)
    for item, ids in zip(first + rest, beginning.ids, strict=False):
        item.update(ids)
    whole = response | beginning.opening | {"output": first + rest, "metadata": beginning.metadata}
    if beginning.max_output_tokens:
        whole["max_output_tokens"] = beginning.max_output_tokens
    if beginning.is_spent:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if beginning.prompt_tokens and (usage := response.get("usage")):
        whole["usage"] = _whole_usage(usage, beginning)
    return whole


def _whole_usage(usage: Json, beginning: Beginning) -> Json:
    new = 0 if beginning.is_spent else usage.get("output_tokens") or 0
    counts = {"input_tokens": beginning.prompt_tokens, "output_tokens": beginning.generated + new}
    whole = usage | counts | {"total_tokens": sum(counts.values())}
    # What this engine had cached was mostly left there by the request itself.
    whole["input_tokens_details"] = (usage.get("input_tokens_details") or {}) | {"cached_tokens": 0}
    if details := usage.get("output_tokens_details"):
        thought = beginning.reasoning_tokens + (details.get("reasoning_tokens") or 0)
        whole["output_tokens_details"] = details | {"reasoning_tokens": thought}
    return whole


def _beginning_in(metadata: object) -> Beginning | None:
    text = metadata.get(BEGINNING) if isinstance(metadata, dict) else None
    return decode_or(None, str(text).encode(), Beginning)


def _attempt_of(stored: bytes | None) -> int:
    fields: Fields = decode_or({}, stored, Fields)
    beginning = _beginning_in(decode_or(None, fields.get("metadata"), Json))
    return beginning.attempt if beginning else 0


def _model_of(stored: bytes | None, engine: Backend) -> str:
    """A conversation stays on its model, also once its alias has changed or is gone."""
    if len(engine.models) == 1:
        return engine.base_model
    fields: Fields = decode_or({}, stored, Fields)
    model = decode_or("", fields.get("model"), str)
    return model if model in engine.models else ""


def not_found(response_id: str) -> Failure:
    message = (
        f"there is no response with the id `{response_id[:200]}`; vLLM stores responses only "
        "if it is started with VLLM_ENABLE_RESPONSES_API_STORE=1"
    )
    return Failure(Fault.REJECTED, 404, message, "unknown response")


def new_id(tag: bytes, hints: Hints) -> str:
    secret = secrets.token_hex(12) + _hash_of(hints.asked_model)
    return f"resp_{secret}-{tag.decode()}-{_mark(secret, hints.tenant)}"


def was_for(response_id: str, model: str) -> bool:
    """Whether its client had named that model, which may have been an alias then."""
    return bool(
        model and (ours := _OURS.fullmatch(response_id)) and ours[1].endswith(_hash_of(model))
    )


def tag_in(response_id: str) -> bytes | None:
    return ours[2].encode() if (ours := _OURS.fullmatch(response_id)) else None


def belongs_to(response_id: str, tenant: str | None) -> bool:
    """Another tenant can work out its own mark, but that makes it the id of another response."""
    if ours := _OURS.fullmatch(response_id):
        return ours[3] == _mark(ours[1], tenant)
    return tenant in (None, DEFAULT_TENANT)


def path_of(response_id: str) -> str:
    """Dots too, or the id `..` would lead to another route."""
    return "/v1/responses/" + urllib.parse.quote(response_id, safe="").replace(".", "%2E")


def _hash_of(model: str) -> str:
    return hashlib.sha256(model.encode()).hexdigest()[:8]


def _mark(secret: str, tenant: str | None) -> str:
    return hashlib.sha256(f"{secret} {tenant or DEFAULT_TENANT}".encode()).hexdigest()[:16]
