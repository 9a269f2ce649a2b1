"""Keeps tenants apart inside the engines, which share caches and ids among all their callers."""

from typing import TypeVar

import msgspec
from msgspec import Raw

from proxy.config.tenants import Tenant, hash_of
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.prompt import MAX_DEPTH, MAX_ELEMENTS, PROMPT_FIELDS, is_list, is_object
from proxy.protocol.request import Request
from proxy.relay.hints import id_prefix, model_of
from proxy.store.view import View

T = TypeVar("T")

_IDS = ("rid", "session_id")  # SGLang's
_NESTING = ("content", "output")  # where a message or a part has further parts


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
    return request._replace(body=body)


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
