"""What a request's tenant and the model aliases change about it, before it is placed."""

import math
import os

import xxhash

from proxy.config.tenants import Tenant
from proxy.protocol.body import Body
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Hints
from proxy.relay.hints import model_of
from proxy.store.view import View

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
