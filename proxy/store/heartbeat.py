"""Keeps a replica registered, its leases true in Redis, and its view fresh."""

import asyncio
import contextlib
import logging
import os
import socket
from typing import Any, Protocol

import msgspec

from proxy.config.flags import flags_of
from proxy.config.fleet import FleetConfig
from proxy.config.settings import Settings
from proxy.core.placement import Charges
from proxy.core.tasks import Tasks, wait_at_most
from proxy.store.endpoint import RedisUnavailable, RedisUnusable
from proxy.store.joining import calls_of, step, steps_of_fleet, steps_of_leases, steps_of_waiters
from proxy.store.link import Link
from proxy.store.view import Record, View, record_of

logger = logging.getLogger(__name__)

BEATS_PER_TTL = 6
RECONNECT_SECONDS = 0.2
# A burst of events is answered by one heartbeat, not by one each.
MIN_BEAT_SECONDS = 0.02
# A Redis that is nearly full or too slow lets a replica join, and then fails it. Each join adds
# to its work, so after a stay shorter than this the wait before the next one grows.
STABLE_SECONDS = 2
MAX_REJOIN_SECONDS = 4


class Leases(Protocol):
    """What Redis is kept in step with; see scheduler/ledger.py."""

    held: dict[str, Charges]
    pending: set[str]

    async def collect(self) -> None: ...

    def ask_again(self, has_redis: bool) -> None: ...

    def queue_anew(self) -> None: ...

    def drop_fallback(self) -> None: ...


class Heartbeat:
    def __init__(self, link: Link, leases: Leases, view: View, settings: Settings) -> None:
        # Set once Redis has answered or has failed to.
        self.has_tried = asyncio.Event()
        self.description = f"{socket.gethostname()}:{settings.port} pid {os.getpid()}"
        self.config_file = ""  # its hash; set by configuration.py
        self.reclaimed = 0  # dead replicas whose load this one has returned
        self._link = link
        self._leases = leases
        self._view = view
        self._proposed = msgspec.json.encode(settings.fleet.stored).decode()
        flags = {field.name: getattr(settings.fleet, field.name) for field in flags_of(FleetConfig)}
        flags |= {
            name: getattr(settings, name) for name in ("connector", "require_key", "tenant_header")
        }
        self._flags = msgspec.json.encode(flags).decode()
        self._interval = settings.replica_ttl / BEATS_PER_TTL
        self._ttl = round(settings.replica_ttl * 1000)
        self._news = asyncio.Event()
        self._grants = asyncio.Event()
        self._is_leaving = False
        self._left_in_redis = 0  # at most this many leases and waiters, when it was lost
        self._refreshing: asyncio.Task[None] | None = None
        self._logged: RedisUnavailable | None = None
        self._rejoin_seconds = MIN_BEAT_SECONDS

    async def run(self) -> None:
        while not self._is_leaving:
            try:
                async with self._link.opened(), Tasks(self._link.close_for_a_crash) as tasks:
                    await self.join()
                    tasks.start(self._end_the_outage())
                    tasks.start(self._beat_regularly())
                    tasks.start(self._collect_grants())
                    tasks.start(self._listen())
                    self.go_degraded(await self._link.wait_closed())
                await asyncio.sleep(self._rejoin_seconds)
                self._rejoin_seconds = min(4 * self._rejoin_seconds, MAX_REJOIN_SECONDS)
            except RedisUnavailable as problem:
                self.go_degraded(problem)
                await asyncio.sleep(RECONNECT_SECONDS)
            except Exception:
                logger.exception("the state in Redis cannot be read")
                self.go_degraded(RedisUnavailable("its state cannot be read"))
                await asyncio.sleep(self._interval * BEATS_PER_TTL)

    async def join(self) -> None:
        self._leases.ask_again(has_redis=True)  # so that they queue in Redis, after this call
        view, held = self._view, self._leases.held
        replica = {
            "ttl": self._ttl,
            "description": self.description,
            "flags": self._flags,
            "file": self.config_file,
            "config": msgspec.json.encode(view.flags_in_force).decode(),
            "applied": view.applied,
            "version": view.memory.version,
            "gate": view.gate,
        }
        # Until then it has only its own file, whose version may be that of another's.
        applied_version = view.applied.version if view.has_joined else 0
        *first, last = calls_of(
            step("register", 0, **replica),
            *steps_of_fleet(view),
            *steps_of_waiters(self._left_in_redis),
            *steps_of_leases(held, self._left_in_redis),
            step("read_view", version=0, applied_version=applied_version),
        )
        for steps in first:
            self._link.send("join", steps=steps)
        await self._update_view(await self._link.call("join", steps=last), is_join=True)
        self._leases.drop_fallback()
        self._view.is_live = self._view.has_joined = True
        self.has_tried.set()

    async def beat(self) -> bool:
        """Returns whether Redis has left work to the next one."""
        gate, tenants = self._view.gate, self._view.config.tenants
        leases_match, reclaimed, has_more, changes = await self._link.call(
            "heartbeat",
            config=self._proposed,
            ttl=self._ttl,
            description=self.description,
            version=self._view.memory.version,
            applied_version=self._view.applied.version,
            held=list(self._leases.held),
            pending=self._leases.pending,
        )
        await self._update_view(changes)
        if has_more or self._view.gate != gate:
            self._news.set()  # a sleep waits until every replica has said that it knows
        now = self._view.config.tenants
        if now is not tenants and now != tenants:
            self._leases.queue_anew()
        if self._view.is_live:  # a request on which a script has failed may have needed it
            self._leases.drop_fallback()
        if self._leases.pending:
            self._grants.set()
        self.reclaimed += len(reclaimed)
        for replica in reclaimed:
            logger.warning("replica %s fell silent; its load is returned", replica)
        if not leases_match:
            logger.warning("Redis has other leases than this replica; correcting them")
            for steps in calls_of(*steps_of_leases(self._leases.held, 0, self._leases.pending)):
                self._link.send("join", steps=steps)
        return bool(has_more)

    async def read_records(self, first: list[Any], others: list[str]) -> list[Record]:
        """Those in a script's result, and those that did not fit into it."""
        while others:
            more, others = await self._link.call("read_backends", addresses=others)
            first += more
        return list(map(record_of, first))

    async def _update_view(self, changes: list[Any], is_join: bool = False) -> None:
        version, forgotten_at, is_complete, records, *rest = changes
        records = await self.read_records(*records)
        if is_join or version >= self._view.memory.version:  # or a later call was quicker
            self._view.update([version, forgotten_at, is_complete, records, *rest])

    async def refresh(self) -> None:
        """Brings the view up to date, if Redis is there."""
        with contextlib.suppress(RedisUnavailable):
            await self.beat()

    async def lets_admitted_requests_in(self) -> bool:
        """After a wake-up, grants may arrive before the news. One refresh serves them all."""
        if not self._view.gate.lets_admitted_in:
            if not self._refreshing or self._refreshing.done():
                self._refreshing = asyncio.create_task(self.refresh())
            await asyncio.shield(self._refreshing)
        return self._view.gate.lets_admitted_in

    async def leave(self) -> None:
        """Deregisters for good, and lets `run` return."""
        self._is_leaving = True
        with contextlib.suppress(RedisUnavailable):
            await self._link.call("leave")
        self._link.close(RedisUnavailable("this replica has left"))

    async def _end_the_outage(self) -> None:
        """An outage is over only once a stay has lasted, or each short one would be logged."""
        if self._logged:
            await asyncio.sleep(STABLE_SECONDS)
        link = self._link
        logger.info("replica %s shares load in Redis at %s", link.replica, link.endpoint)
        self._logged, self._rejoin_seconds = None, MIN_BEAT_SECONDS

    async def _beat_regularly(self) -> None:
        try:
            while True:
                await asyncio.sleep(MIN_BEAT_SECONDS)
                await wait_at_most(self._interval, self._news)
                self._news.clear()
                await self.beat()
        except (RedisUnavailable, msgspec.MsgspecError, KeyError) as problem:
            self._link.close(RedisUnavailable(str(problem)))

    async def _collect_grants(self) -> None:
        while await self._grants.wait():
            self._grants.clear()
            with contextlib.suppress(RedisUnavailable):
                await self._leases.collect()

    async def _listen(self) -> None:
        """A message only brings forward what the next heartbeat does, so one may be missed."""
        while True:
            try:
                return await self._link.listen(self._news.set, self._grants.set)
            except RedisUnusable as problem:
                logger.warning("cannot subscribe, so changes arrive with heartbeats: %s", problem)
                return None
            except RedisUnavailable:
                await asyncio.sleep(RECONNECT_SECONDS)

    def go_degraded(self, problem: RedisUnavailable) -> None:
        if self._view.is_live:
            self._left_in_redis = len(self._leases.held) + len(self._leases.pending)
        self._leases.ask_again(has_redis=False)
        self._view.is_live = False
        self.has_tried.set()
        # Once per outage, and once more if it turns out to need an operator.
        if not self._is_leaving and not isinstance(self._logged, type(problem)):
            self._logged = problem
            logger.warning(
                "degraded: balancing by this replica's own load, without Redis at %s: %s",
                self._link.endpoint,
                problem,
            )
