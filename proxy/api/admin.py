"""The routes that change the fleet."""

import difflib
import itertools
import logging
from collections.abc import Awaitable, Collection
from typing import Annotated, Any, TypeVar

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.auth import Auth
from proxy.api.errors import AdminError, is_on
from proxy.api.intake import read_admin_body
from proxy.config.settings import CONNECTORS, MAX_GROUP_CHARACTERS, MAX_WEIGHT, MIN_WEIGHT
from proxy.core.address import Address, parse_address, split_list
from proxy.core.backend import ROLES, Role, progress_of
from proxy.diagnosis.doctor import Doctor
from proxy.diagnosis.status import describe, members
from proxy.fleet.broadcast import broadcast
from proxy.fleet.health import HealthMonitor
from proxy.fleet.membership import Interrupted, Membership, Refused
from proxy.fleet.probe import Prober
from proxy.protocol.body import Body
from proxy.store.endpoint import RedisUnavailable
from proxy.store.view import View
from proxy.telemetry.trace import MAX_LOGGED_CHARACTERS

MAX_INSTANCES = 1000
MAX_FIELDS_CHECKED = 20
MAX_DRAIN_SECONDS = 30 * 86400
# An engine that is up is in the reply to its add; one that hangs does not hold the reply up.
FIRST_PROBE_SECONDS = 1
logger = logging.getLogger(__name__)
T = TypeVar("T")


class Change(msgspec.Struct, kw_only=True):
    instances: str | list[str]
    type: Role | None = None


class Addition(Change, kw_only=True):
    type: Role
    group: Annotated[str, msgspec.Meta(max_length=MAX_GROUP_CHARACTERS)] | None = None
    weight: Annotated[float, msgspec.Meta(ge=MIN_WEIGHT, le=MAX_WEIGHT)] | None = None


class Drain(Change, kw_only=True):
    reason: Annotated[str, msgspec.Meta(max_length=200)] | None = None
    force: bool | None = None
    timeout: Annotated[float, msgspec.Meta(ge=0, le=MAX_DRAIN_SECONDS)] | None = None


C = TypeVar("C", bound=Change)


class Admin:
    def __init__(
        self,
        view: View,
        membership: Membership,
        monitor: HealthMonitor,
        prober: Prober,
        client: httpx.AsyncClient,
        auth: Auth,
    ) -> None:
        self._view = view
        self._membership = membership
        self._monitor = monitor
        self._prober = prober
        self._client = client
        self._auth = auth

    async def add(self, request: Request) -> Response:
        change, addresses = await self._read(request, Addition)
        names = _names(addresses)
        wait = self._view.config.waiting_retry_interval * (
            self._view.config.max_waiting_retries - 1
        )
        adding = self._membership.add(change.type, addresses, wait, change.group, change.weight)
        await apply_change(request, names, adding)
        await self._monitor.probe_now(names, FIRST_PROBE_SECONDS)
        return await self._answer(names, "dropped")

    async def remove(self, request: Request) -> Response:
        change, addresses = await self._read(request, Change)
        names = _names(addresses)
        await self._membership.refresh()
        known = self._view.backends.keys() & names
        await apply_change(request, names, self._membership.remove(names, change.type))
        return await self._answer(names, "removed", unknown=names - known)

    async def drain(self, request: Request) -> Response:
        change, addresses = await self._read(request, Drain)
        names = _names(addresses)
        draining = self._membership.drain(
            names, change.reason or "", bool(change.force), change.timeout
        )
        await apply_change(request, names, draining)
        return await self._answer(names, "removed")

    async def undrain(self, request: Request) -> Response:
        _, addresses = await self._read(request, Change)
        names = _names(addresses)
        await apply_change(request, names, self._membership.undrain(names))
        return await self._answer(names, "removed")

    async def reset_prefix_cache(self, request: Request) -> Response:
        self._auth.check_admin(request)
        await self._membership.refresh()
        engines = self._view.engines()
        log_change(request, [engine.address for engine in engines])
        path, query = request.scope["path"], request.scope["query_string"]
        failed = await broadcast(
            self._client, engines, path, query, self._view.config.probe_timeout
        )
        self._membership.forget_caches({each.address for each in engines if each.url not in failed})
        return JSONResponse({"failed": failed}, 500) if failed else Response()

    async def _read(self, request: Request, shape: type[C]) -> tuple[C, list[Address]]:
        self._auth.check_admin(request)
        body = await read_admin_body(request)
        try:
            _refuse_misspellings(body, shape)
            change = msgspec.json.decode(body.encode(), type=shape, strict=False)
            given = [change.instances] if isinstance(change.instances, str) else change.instances
            addresses = [parse_address(text) for text in split_list(" ".join(given))]
        except (ValueError, msgspec.DecodeError, RecursionError) as problem:
            hint = f"; use {', '.join(ROLES)}" if "type`" in str(problem) else ""
            raise AdminError(400, f"{problem}{hint}") from None
        if not 1 <= len(addresses) <= MAX_INSTANCES:
            raise AdminError(400, f"instances must hold 1 to {MAX_INSTANCES} addresses")
        return change, addresses

    async def _answer(
        self, names: set[str], if_gone: str, unknown: set[str] | None = None
    ) -> Response:
        fleet = await self._membership.snapshot()
        concerned = [entry for entry in fleet.backends if entry.backend.address in names]
        instances = await describe(concerned, self._prober)
        states = dict.fromkeys(names, if_gone) | dict.fromkeys(unknown or (), "not registered")
        states |= {each["address"]: progress_of(each) for each in instances}
        current = {
            f"current_{role}_instances": [entry.backend.address for entry in members(fleet, role)]
            for role in ROLES
        }
        message = "; ".join(f"{name} is {state}" for name, state in sorted(states.items()))
        return JSONResponse({"message": message, **current, "instances": instances})


def _refuse_misspellings(body: Body, shape: type[Change]) -> None:
    """Other unknown fields pass, since one body may serve several routes and several proxies."""
    absent = [name for name in shape.__struct_fields__ if name not in body.fields]
    for name in itertools.islice(body.fields, MAX_FIELDS_CHECKED):
        if meant := difflib.get_close_matches(name[:100].lower(), absent, 1, cutoff=0.8):
            raise AdminError(400, f"unknown field `{name}`; try `{meant[0]}`")


def _names(addresses: list[Address]) -> set[str]:
    return {address.name for address in addresses}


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


class DoctorRoute:
    def __init__(self, doctor: Doctor, connector: str, auth: Auth) -> None:
        self._doctor = doctor
        self._connector = connector
        self._auth = auth

    async def examine(self, request: Request) -> Response:
        self._auth.check_admin(request)
        connector = request.query_params.get("connector") or self._connector
        if connector not in CONNECTORS:
            raise AdminError(400, f"connector must be one of {', '.join(CONNECTORS)}")
        report = await self._doctor.examine(connector, is_on(request, "generate", default=True))
        return Response(msgspec.json.encode(report), media_type="application/json")
