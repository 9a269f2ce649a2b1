"""GET and PUT /config."""

import asyncio
import logging
from dataclasses import dataclass

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.api.admin import UNCONFIRMED, caller_of
from proxy.api.errors import AdminError, is_on
from proxy.api.intake import read_admin_body
from proxy.config.applied import Applied, ConfigError
from proxy.diagnosis.status import settings_in_force
from proxy.fleet.configuration import Configuration, Outdated
from proxy.store.endpoint import RedisUnavailable
from proxy.store.heartbeat import Heartbeat
from proxy.store.view import View

logger = logging.getLogger(__name__)


@dataclass
class ConfigRoutes:
    configuration: Configuration
    heartbeat: Heartbeat
    view: View

    async def get(self, request: Request) -> Response:
        await self.heartbeat.refresh()
        return self._reply(self.view.applied)

    async def put(self, request: Request) -> Response:
        new, known = await self._read(request), request.headers.get("if-match", "*").strip('W/" ')
        if known != "*" and not (known.isdecimal() and len(known) < 16):
            raise AdminError(400, "If-Match must be the version that GET /config gave")
        if is_on(request, "dry-run"):
            return self._reply(msgspec.structs.replace(new, version=self.view.applied.version))
        caller, version = caller_of(request), None
        who = str(caller.get("forwarded_for") or caller["caller"])
        try:
            version = await self.configuration.apply(new, who, None if known == "*" else int(known))
        except Outdated:
            raise AdminError(412, "the config has changed since that version") from None
        except RedisUnavailable:
            pass
        fields = {"version": version, **caller, "confirmed": version is not None}
        logger.info("config change", extra={"fields": fields})
        if version is None:
            raise AdminError(503, UNCONFIRMED)
        return self._reply(self.view.applied)

    async def _read(self, request: Request) -> Applied:
        body = await read_admin_body(request)
        try:
            new = await asyncio.to_thread(Applied.of, msgspec.json.decode(body.encode()))
        except (ConfigError, msgspec.DecodeError, ValueError, RecursionError) as problem:
            raise AdminError(400, str(problem)) from None
        if new.has_keys and not self.view.requires_key:
            why = "keys need replicas with --require-key, or one that knew none would be open"
            raise AdminError(400, f"tenants: {why}")
        return new.closed_like(self.view.applied) if "tenants" in new.document else new

    def _reply(self, applied: Applied) -> Response:
        reply = {"version": applied.version, "config": applied.document}
        reply["settings"] = settings_in_force(self.view)
        return JSONResponse(reply, headers={"etag": f'"{applied.version}"'})
