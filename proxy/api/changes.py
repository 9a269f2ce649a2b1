"""What the admin routes share: a change is confirmed and logged, or refused."""

import logging
from collections.abc import Awaitable, Collection
from typing import Any, TypeVar

from starlette.requests import Request

from proxy.api.errors import AdminError
from proxy.fleet.membership import Interrupted, Refused
from proxy.store.endpoint import RedisUnavailable
from proxy.telemetry.trace import MAX_LOGGED_CHARACTERS

logger = logging.getLogger(__name__)

T = TypeVar("T")


async def apply_change(
    request: Request, names: Collection[str], change: Awaitable[T], refusal_status: int = 400
) -> T:
    try:
        result = await change
    except Interrupted as refusal:
        log_change(request, names, is_confirmed=False)
        raise AdminError(409, str(refusal)) from None
    except Refused as refusal:
        raise AdminError(refusal_status, str(refusal)) from None
    except RedisUnavailable:
        log_change(request, names, is_confirmed=False)  # the script may yet run
        message = "Redis is unavailable, so the change is not confirmed; send it again"
        raise AdminError(503, message) from None
    log_change(request, names)
    return result


def log_change(request: Request, names: Collection[str], is_confirmed: bool = True) -> None:
    fields = {"route": request.scope["path"], "backends": sorted(names) or "all"}
    logger.info(
        "admin change", extra={"fields": fields | caller_of(request) | {"confirmed": is_confirmed}}
    )


def caller_of(request: Request) -> dict[str, Any]:
    caller = {"caller": request.client and request.client.host}
    if forwarded := request.headers.get("x-forwarded-for"):
        return caller | {"forwarded_for": forwarded[-MAX_LOGGED_CHARACTERS:]}
    return caller
