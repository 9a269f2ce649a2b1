"""What a tenant may ask for, and what keeps its requests apart from those of others.

Engines share their caches and their ids among all callers, so a request is changed on its way.
"""

import math
import os
from typing import TypeVar

import msgspec
import xxhash
from msgspec import Raw

from proxy.config.tenants import Tenant, hash_of
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.prompt import MAX_DEPTH, MAX_ELEMENTS, PROMPT_FIELDS, is_list, is_object
from proxy.protocol.request import Hints, Request
from proxy.relay.hints import id_prefix, model_of
from proxy.store.view import View

T = TypeVar("T")

_IDS = ("rid", "session_id")  # SGLang's
_NESTING = ("content", "output")  # where a message or a part has further parts
_GROWING = frozenset(("messages", "input", "prompt", "token_ids"))  # a rerank has no later turn


def with_allowed_model(body: Body, tenant: Tenant, view: View) -> Body:
    """Raises the same 404 for a model that the tenant may not name as for one that is not there."""
    if not (allowed := tenant.models):
        return body
    name: str | None = body.get("model", None, str)
    if not name and len(allowed) == 1:
        name, body = allowed[0], body.changed(model=allowed[0])
    is_known = name in view.config.aliases or _is_known(body, view)
    if not (name in allowed and is_known):
        raise _unknown(name, tenant)
    # SGLang's other way to name an adapter, or one for each prompt.
    if body.is_set("lora_path"):
        given: str | list[str | None] = body.get("lora_path", "?", str | list[str | None])
        for adapter in filter(None, [given] if isinstance(given, str) else given):
            if adapter not in allowed and f"{name}:{adapter}" not in allowed:
                raise _unknown(adapter, tenant)
    return body


def with_model(body: Body, tenant: Tenant | None, hints: Hints, view: View) -> Body:
    """Names the model that is to answer, so that retries and continuations stay on it."""
    name: str | None = body.get("model", None, str)
    if hints.model:
        body = body.changed(model=hints.model)
    elif name and (members := view.config.aliases.get(name)):
        body = body.changed(model=_member_for(members, body, hints, view))
    if tenant and tenant.models and not _is_known(body, view):
        raise _unknown(name, tenant)
    return body


def _unknown(name: str | None, tenant: Tenant) -> Failure:
    message = f"the model `{(name or '')[:200]}` does not exist; use {', '.join(tenant.models)}"
    return Failure(Fault.REJECTED, 404, message, "unknown model")


def _is_known(body: Body, view: View) -> bool:
    try:
        model_of(body, view)
    except Failure as failure:  # whose message would list the other tenants' models
        return failure.fault is not Fault.REJECTED
    return True


def _member_for(members: dict[str, float], body: Body, hints: Hints, view: View) -> str:
    """Weighted rendezvous hashing: a change of the weights moves only as many as it must."""
    weighted = [model for model, weight in members.items() if weight]
    candidates = [model for model in weighted if model in view.serving_models] or weighted
    if decoder := view.backends.get((hints.pinned or hints.wanted).get("decode", "")):
        its_own = [model for model in candidates if model in decoder.models]
        if not its_own and hints.pinned and (pinned := members.keys() & decoder.models):
            return min(pinned)
        candidates = its_own or candidates
    opening = b"" if _GROWING.isdisjoint(body.fields) else body.prompt.prefixes.opening
    identity = (hints.session or "").encode() or opening or os.urandom(8)

    def draw(model: str) -> float:
        chance = (xxhash.xxh32_intdigest(identity + model.encode()) + 0.5) / 2**32
        return -math.log(chance) / members[model]

    return min(candidates, key=draw)


def isolated(request: Request, tenant: Tenant, view: View) -> Request:
    """Raises Failure rather than let a conversation share a cache that it should not."""
    body, route, prefix = request.body, request.route, id_prefix(tenant.name).decode()
    for name in filter(body.is_set, _IDS):
        given: str | list[str] = body.get(name, "", str | list[str])
        own = prefix + given if isinstance(given, str) else [prefix + each for each in given]
        body = body.changed(without=(), **{name: own})
    if body.prompt.may_name_media or "features" in body.fields:
        body = _with_own_media(body, prefix if tenant.isolate_cache else "shared-")
    if route.runs_model:
        body = _with_salt(body, tenant)
    if tenant.isolate_cache and route.generates and (ignoring := view.ignoring_salt(route.path)):
        _check_one_is_left(request, ignoring, view)
        request.hints.unfit = ignoring
    return request.with_body(body)


def _with_salt(body: Body, tenant: Tenant) -> Body:
    """Every salt is hashed with its owner, so that no client can give another tenant's."""
    own = body.setting("cache_salt") + body.setting("extra_key")  # SGLang may just join the two
    if not (own or tenant.isolate_cache):
        return body
    owner = tenant.name.encode() if tenant.isolate_cache else b""
    return body.changed(without=("extra_key",), cache_salt=hash_of(b"%s\n%s" % (owner, own))[-32:])


def _check_one_is_left(request: Request, ignoring: frozenset[str], view: View) -> None:
    model = model_of(request.body, view)
    answering = {
        address
        for address, backend in view.backends.items()
        if backend.role != "prefill" and (not model or model in backend.models)
    }
    if answering and answering <= ignoring:
        message = (
            f"the engines ignore cache_salt on {request.route.path}, so they cannot keep this "
            "tenant's cache apart; use another route, vLLM 0.27 or later, or isolate-cache: false"
        )
        raise Failure(Fault.REJECTED, 400, message, "the engines ignore cache_salt")


def _with_own_media(body: Body, prefix: str) -> Body:
    """vLLM finds a medium by its `uuid` or its hash alone, whatever the salt."""
    changes: dict[str, object] = {}
    if body.prompt.may_name_media:
        if body.is_crowded:
            raise _crowded()
        for name in PROMPT_FIELDS.intersection(body.fields):
            changes[name] = _with_own_uuids(body.fields[name], prefix, MAX_DEPTH)
    features = body.inner("features")
    hashes: dict[str, list[str]] = features.get("mm_hashes", {}, dict[str, list[str]])
    if hashes:
        own = {kind: [prefix + each for each in listed] for kind, listed in hashes.items()}
        changes["features"] = features.changed(mm_hashes=own).fields
    return body.changed(without=(), **changes)


def _with_own_uuids(raw: Raw, prefix: str, depth: int) -> object:
    if depth and is_list(raw):
        if len(parts := _decoded(raw, list[Raw])) > MAX_ELEMENTS:
            raise _crowded()
        return [_with_own_uuids(each, prefix, depth - 1) for each in parts]
    if not (depth and is_object(raw)):
        return raw
    fields: Fields = _decoded(raw, Fields)
    nested = fields.keys() & _NESTING
    changes = {name: _with_own_uuids(fields[name], prefix, depth - 1) for name in nested}
    if (uuid := decode_or(None, fields.get("uuid"), str | float | None)) is not None:
        changes["uuid"] = f"{prefix}{uuid}"
    return fields | changes


def _crowded() -> Failure:
    return Failure(Fault.REJECTED, 400, "a body with so many elements cannot have a `uuid`")


def _decoded(raw: Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(raw, type=shape)
    except (ValueError, msgspec.DecodeError, RecursionError) as problem:
        raise Failure(Fault.REJECTED, 400, f"the prompt cannot be read: {problem}") from None
