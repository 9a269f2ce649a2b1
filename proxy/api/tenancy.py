"""What a request's tenant and the model aliases change about it, before it is placed."""

import math
import os

import xxhash

from proxy.config.tenants import Tenant, hash_of
from proxy.protocol.body import Body
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Hints
from proxy.relay.hints import model_of
from proxy.store.view import View


def with_model(body: Body, tenant: Tenant | None, hints: Hints, view: View) -> Body:
    """Names the model that is to answer, so that retries and continuations stay on it."""
    name: str | None = body.get("model", None, str)
    allowed = tenant.models if tenant else ()
    if allowed and not name and len(allowed) == 1:
        name, body = allowed[0], body.changed(model=allowed[0])
    if name and (members := view.config.aliases.get(name)):
        body = body.changed(model=_member_for(members, body, hints, view))
    if allowed and not (name in allowed and _is_known(body, view)):
        message = f"the model `{(name or '')[:200]}` does not exist; use {', '.join(allowed)}"
        raise Failure(Fault.REJECTED, 404, message, "unknown model")
    return body


def with_salt(body: Body, tenant: Tenant) -> Body:
    """Every salt is hashed with its owner, so that no client can give another tenant's."""
    own = body.setting("cache_salt")
    if not (own or tenant.isolate_cache):
        return body
    owner = tenant.name.encode() if tenant.isolate_cache else b""
    return body.changed(cache_salt=hash_of(b"%s\n%s" % (owner, own))[-32:])


def _is_known(body: Body, view: View) -> bool:
    try:
        model_of(body, view)
    except Failure as failure:
        return failure.status != 404  # whose message would list the other tenants' models
    return True


def _member_for(members: dict[str, float], body: Body, hints: Hints, view: View) -> str:
    """Weighted rendezvous hashing: a change of the weights moves only as many as it must."""
    weighted = [model for model, weight in members.items() if weight]
    candidates = [model for model in weighted if model in view.serving_models] or weighted
    if decoder := view.backends.get((hints.pinned or hints.wanted).get("decode", "")):
        its_own = [model for model in candidates if model in decoder.models]
        # A stored response keeps its conversation on its model, also after a rollback.
        if not its_own and hints.pinned and (pinned := members.keys() & decoder.models):
            return min(pinned)
        candidates = its_own or candidates
    identity = (hints.session or "").encode() or body.prompt.prefixes.opening or os.urandom(8)

    def draw(model: str) -> float:
        chance = (xxhash.xxh32_intdigest(identity + model.encode()) + 0.5) / 2**32
        return -math.log(chance) / members[model]

    return min(candidates, key=draw)
