"""The ids of stored responses. Ours say which backend has one, whose it is, and for what model."""

import hashlib
import re
import secrets
import urllib.parse

from proxy.config.tenants import DEFAULT_TENANT
from proxy.protocol.request import Hints

_OURS = re.compile(r"resp_([0-9a-f]{32})-([0-9a-f]{8})-([0-9a-f]{16})")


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
