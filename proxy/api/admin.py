"""The routes that change the fleet."""

import difflib
import functools
import itertools
import logging
from collections.abc import Awaitable, Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.errors import AdminError, is_on
from proxy.api.intake import read_admin_body
from proxy.config.settings import CONNECTORS, MAX_GROUP_CHARACTERS, MAX_WEIGHT, MIN_WEIGHT
from proxy.core.address import Address, parse_address, split_list
from proxy.core.aliases import Json
from proxy.core.backend import ROLES, Role, progress_of
from proxy.diagnosis.doctor import Doctor
from proxy.diagnosis.status import Status, members
from proxy.fleet.health import HealthMonitor
from proxy.fleet.membership import Interrupted, Membership, Refused
from proxy.protocol.body import Body
from proxy.store.endpoint import RedisUnavailable
from proxy.store.view import View
from proxy.telemetry.trace import MAX_LOGGED_CHARACTERS

logger = logging.getLogger(__name__)

MAX_INSTANCES = 1000
MAX_FIELDS_CHECKED = 20
MAX_DRAIN_SECONDS = 30 * 86400
# An engine that is up is in the reply to its add; one that hangs does not hold the reply up.
FIRST_PROBE_SECONDS = 1
UNCONFIRMED = "Redis is unavailable, so the change is not confirmed; send it again"


class Change(msgspec.Struct, kw_only=True, dict=True):
    instances: str | list[str]
    type: Role | None = None

    @functools.cached_property
    def addresses(self) -> list[Address]:
        given = self.instances if isinstance(self.instances, str) else " ".join(self.instances)
        return [parse_address(text) for text in split_list(given)]

    @property
    def names(self) -> set[str]:
        return {address.name for address in self.addresses}


class Addition(Change, kw_only=True):
    type: Role
    group: Annotated[str, msgspec.Meta(max_length=MAX_GROUP_CHARACTERS)] | None = None
    weight: Annotated[float, msgspec.Meta(ge=MIN_WEIGHT, le=MAX_WEIGHT)] | None = None


class Drain(Change, kw_only=True):
    reason: Annotated[str, msgspec.Meta(max_length=200)] | None = None
    force: bool | None = None
    timeout: Annotated[float, msgspec.Meta(ge=0, le=MAX_DRAIN_SECONDS)] | None = None


T = TypeVar("T")
C = TypeVar("C", bound=Change)


@dataclass
class Admin:
    view: View
    membership: Membership
    monitor: HealthMonitor
    status: Status
    doctor: Doctor

    async def add(self, request: Request) -> Response:
        change, config = await _read(request, Addition), self.view.config
        wait = config.waiting_retry_interval * (config.max_waiting_retries - 1)
        add = self.membership.add(change.type, change.addresses, wait, change.group, change.weight)
        await apply_change(request, change.names, add)
        await self.monitor.probe_now(change.names, FIRST_PROBE_SECONDS)
        return await self._reply(change.names, "dropped")

    async def remove(self, request: Request) -> Response:
        change = await _read(request, Change)
        await self.membership.refresh()
        unknown = change.names - self.view.backends.keys()
        await apply_change(request, change.names, self.membership.remove(change.names, change.type))
        return await self._reply(change.names, "removed", unknown)

    async def drain(self, request: Request) -> Response:
        change = await _read(request, Drain)
        names, reason = change.names, change.reason or ""
        drain = self.membership.drain(names, reason, bool(change.force), change.timeout)
        await apply_change(request, names, drain)
        return await self._reply(names, "removed")

    async def undrain(self, request: Request) -> Response:
        names = (await _read(request, Change)).names
        await apply_change(request, names, self.membership.undrain(names))
        return await self._reply(names, "removed")

    async def examine(self, request: Request) -> Response:
        connector = request.query_params.get("connector") or self.doctor.settings.connector
        if connector not in CONNECTORS:
            raise AdminError(400, f"connector must be one of {', '.join(CONNECTORS)}")
        report = await self.doctor.examine(connector, is_on(request, "generate", default=True))
        return JSONResponse(msgspec.to_builtins(report))

    async def _reply(self, names: set[str], if_gone: str, unknown: Iterable[str] = ()) -> Response:
        fleet = await self.membership.snapshot()
        concerned = [entry for entry in fleet.backends if entry.backend.address in names]
        instances = await self.status.describe(concerned, None)
        states = dict.fromkeys(names, if_gone) | dict.fromkeys(unknown, "not registered")
        states |= {each["address"]: progress_of(each) for each in instances}
        current = {
            f"current_{role}_instances": [entry.backend.address for entry in members(fleet, role)]
            for role in ROLES
        }
        message = "; ".join(f"{name} is {state}" for name, state in sorted(states.items()))
        return JSONResponse({"message": message, **current, "instances": instances})


async def _read(request: Request, shape: type[C]) -> C:
    body = await read_admin_body(request)
    _refuse_misspellings(body, shape)
    try:
        change = msgspec.json.decode(body.encode(), type=shape, strict=False)
        if not 1 <= len(change.addresses) <= MAX_INSTANCES:
            raise AdminError(400, f"instances must hold 1 to {MAX_INSTANCES} addresses")
    except (ValueError, msgspec.DecodeError, RecursionError) as problem:
        hint = f"; use {', '.join(ROLES)}" if "type`" in str(problem) else ""
        raise AdminError(400, f"{problem}{hint}") from None
    return change


def _refuse_misspellings(body: Body, shape: type[Change]) -> None:
    """Other unknown fields pass, since one body may serve several routes and several proxies."""
    absent = [name for name in shape.__struct_fields__ if name not in body.fields]
    for name in itertools.islice(body.fields, MAX_FIELDS_CHECKED):
        if meant := difflib.get_close_matches(name[:100].lower(), absent, 1, cutoff=0.8):
            raise AdminError(400, f"unknown field `{name}`; try `{meant[0]}`")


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
        raise AdminError(503, UNCONFIRMED) from None
    log_change(request, names)
    return result


def log_change(request: Request, names: Collection[str], is_confirmed: bool = True) -> None:
    fields = {"route": request.scope["path"], "backends": sorted(names) or "all"}
    fields |= caller_of(request) | {"confirmed": is_confirmed}
    logger.info("admin change", extra={"fields": fields})


def caller_of(request: Request) -> Json:
    caller = {"caller": request.client and request.client.host}
    if forwarded := request.headers.get("x-forwarded-for"):
        return caller | {"forwarded_for": forwarded[-MAX_LOGGED_CHARACTERS:]}
    return caller
