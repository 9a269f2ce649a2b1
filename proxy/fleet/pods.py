"""Shares the pods that this replica has found. lua/lib/fleet/pods.lua weighs the reports."""

import asyncio
import enum
from collections.abc import Iterable

import msgspec

from proxy.core.backend import Role
from proxy.store.endpoint import RedisUnavailable
from proxy.store.fallback import Fallback
from proxy.store.heartbeat import Heartbeat
from proxy.store.link import Link
from proxy.store.view import View

# A burst of pod events is answered by one report, not by one each.
MIN_REPORT_SECONDS = 0.05


class Precedence(enum.IntEnum):
    """Of two pods that show one address, the higher has it; and of equals, the younger."""

    ENDED = 0
    TERMINATING = 1
    UNREADY = 2
    READY = 3


class Pod(msgspec.Struct, frozen=True):
    name: str
    uid: str
    version: str
    created: str
    role: Role
    group: str
    address: str  # empty while it has no IP
    precedence: Precedence = msgspec.field(name="standing")
    problem: str  # why it may not serve; empty if it may


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    version: str | None = None
    pods: str | None = None
    outdates: str | None = None


_decode_pods = msgspec.json.Decoder(list[Pod]).decode


class Pods:
    def __init__(self, link: Link, heartbeat: Heartbeat, view: View, fallback: Fallback) -> None:
        self.newest: dict[str, str] = {}  # selection -> the version that Redis last named
        self._link = link
        self._heartbeat = heartbeat
        self._view = view
        self._fallback = fallback
        self._reports: dict[str, Report] = {}
        self._delivered: dict[str, Report] = {}
        self._unsent: set[str] = set()
        self._has_unsent = asyncio.Event()
        view.pod_reports = self._reports_for_join

    def declare(self, selection: str) -> None:
        """Keeps the selection's pods in the fleet, even if this replica never gets to list them."""
        self._reports[selection] = Report(selection)

    def found(
        self, selection: str, version: str, pods: Iterable[Pod], outdates: str | None = None
    ) -> None:
        listed = msgspec.json.encode(sorted(pods, key=lambda pod: pod.name)).decode()
        self._reports[selection] = Report(selection, version, listed, outdates)
        self._unsent.add(selection)
        self._has_unsent.set()

    async def run(self) -> None:
        while await self._has_unsent.wait():
            await self.send()
            await asyncio.sleep(MIN_REPORT_SECONDS)

    async def send(self) -> None:
        """Returns with the effect in the view. What Redis misses, the next `join` brings."""
        reports = {name: self._reports[name] for name in self._unsent}
        self._unsent.clear()
        self._has_unsent.clear()
        try:
            newest = await self._link.call("discover", reports=list(reports.values()))
            self.newest.update(zip(reports, newest, strict=True))
            while await self._heartbeat.beat():
                pass
            self._delivered.update(reports)
        except RedisUnavailable:
            self._fallback.call("discover", reports=list(reports.values()))

    def unprobed(self) -> list[str]:
        backends = self._view.backends.values()
        return [each.address for each in backends if each.pod and each.state == "waiting"]

    async def without_backend(self) -> dict[str, str]:
        """Name -> problem, for the pods that have no address, or have lost it to another."""
        try:
            lists = await self._link.call("list_pods")
        except RedisUnavailable:
            lists = [report.pods for report in self._reports.values() if report.pods]
        removed = {
            record.get("pod_uid")
            for record in self._view.memory.records.values()
            if record["state"] == "removed"
        }
        known = removed | {backend.pod_uid for backend in self._view.backends.values()}
        pods = (pod for listed in lists for pod in _decode_pods(listed))
        return {pod.name: pod.problem for pod in pods if pod.problem and pod.uid not in known}

    def _reports_for_join(self) -> list[Report]:
        """A pod that was reported and has no record was removed by a later report than ours.

        Redis may have lost that one, so the pod is left out rather than brought back.
        """
        recorded = {record.get("pod_uid") for record in self._view.memory.records.values()}
        reports = []
        for name, report in self._reports.items():
            if report.pods and report is self._delivered.get(name):
                pods = [p for p in _decode_pods(report.pods) if p.uid in recorded or not p.address]
                report = msgspec.structs.replace(report, pods=msgspec.json.encode(pods).decode())
            reports.append(report)
        return reports
