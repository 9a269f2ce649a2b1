"""Stands in for Redis while that is away: the same scripts, on a store in this process.

The store is made when it is first needed, by joining it with the last view and this replica's own
leases. A replica cannot see the others' requests, so it keeps to its part of each cap and rate.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import hiredis
import msgspec
from msgspec.structs import replace

from proxy.config.applied import Applied
from proxy.config.fleet import FleetConfig
from proxy.core.placement import Charges, SchedulingRequest, Step
from proxy.store import joining
from proxy.store.endpoint import ScriptError
from proxy.store.memory import MemoryStore
from proxy.store.scripts import encode_input
from proxy.store.view import Record, View, record_of

MAX_ENTRIES = 10_000  # of its prefix index, and of its sessions


class Fallback:
    def __init__(
        self,
        view: View,
        held: dict[str, Charges],
        on_granted: Callable[[list[str]], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._view = view
        self._held = held
        self._on_granted = on_granted
        self._clock = clock
        self._store: MemoryStore | None = None
        self._config: FleetConfig | None = None  # that the store has
        self._version = 0  # of the store, as far as the view follows it
        self._has_grants = False

    @property
    def is_in_use(self) -> bool:
        return self._store is not None

    def drop(self) -> None:
        self._store = None

    def call(self, script: str, /, **arguments: Any) -> Any:
        """A script about the fleet. The view follows what it changes."""
        result = self._run(script, encode_input(arguments))
        self._collect()
        self._follow()
        return result

    def step(self, step: Step) -> Any:
        [result] = self._run("requests", msgspec.json.encode([step]))
        if self._has_grants:
            self._collect()
        return result

    def join(self, *steps: joining.Step) -> Any:
        """All in one call, since nobody else waits for this store."""
        given = [each.given | {"is_final": True} for each in steps]
        return self._run("join", encode_input({"steps": given}))

    def adapted(self, request: SchedulingRequest) -> SchedulingRequest:
        """Times say nothing where most of the load is unknown."""
        if terms := request.tenant:
            limits = ("max_inflight", "requests_per_minute", "tokens_per_minute")
            terms = replace(terms, **{name: self._part(getattr(terms, name)) for name in limits})
        return replace(request, tenant=terms, timing=None, waits_for_room=False)

    def _part(self, limit: int | None) -> int | None:
        return limit and max(1, limit // max(1, len(self._view.replicas)))

    def _run(self, script: str, given: bytes) -> Any:
        store = self._store or self._make_store()
        if self._config is not self._view.config:
            self._config = self._view.config
            self._run("local/isolate", encode_input({"config": self._own_config()}))
        result = store.run(script, "pd", "own", 1, given)
        if isinstance(result, hiredis.ReplyError):
            raise ScriptError(str(result))
        return result

    def _make_store(self) -> MemoryStore:
        view = self._view
        self._store, self._version = MemoryStore(self._clock, self._on_message), 0
        self._config = view.config
        own = {"ttl": 1, "description": "", "flags": "{}", "file": "", "applied": Applied()}
        known = {"config": self._own_config(), "version": view.memory.version, "gate": view.gate}
        self.join(joining.step("register", 0, **own, **known))
        self._config = None
        self.join(*joining.steps_of_fleet(view), *joining.steps_of_leases(self._held))
        return self._store

    def _own_config(self) -> str:
        config = self._view.config
        own = dataclasses.replace(
            config,
            policy="cache-aware" if config.policy == "latency" else config.policy,
            max_inflight=self._part(config.max_inflight),
            max_prefill_inflight=self._part(config.max_prefill_inflight),
            prefix_index_size=min(config.prefix_index_size, MAX_ENTRIES),
            max_sessions=min(config.max_sessions, MAX_ENTRIES),
        )
        return msgspec.json.encode(own.stored).decode()

    def _on_message(self, channel: str) -> None:
        self._has_grants |= ":grants:" in channel

    def _collect(self) -> None:
        has_more = True
        while has_more:
            self._has_grants = False
            has_more, granted = self._run("collect", b"{}")
            self._on_granted(granted)

    def _follow(self) -> None:
        reading = joining.step("read_view", version=self._version, applied_version=0)
        self._version, _, is_complete, first, *_ = self.join(joining.step("follow_pods"), reading)
        if records := self.read_records(*first):
            self._view.follow(records, is_complete)

    def read_records(self, first: list[Any], others: list[str]) -> list[Record]:
        while others:
            more, others = self._run("read_backends", encode_input({"addresses": others}))
            first += more
        records = list(map(record_of, first))
        for each in records:  # no removal ends here, but a pod that is gone has no requests
            if each["state"] == "tainted" and each["pod_uid"] and each["by_kubernetes"] == "0":
                each["state"] = "removed"
        return records
