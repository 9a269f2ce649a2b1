"""Shares the pods that this replica has found. lua/lib/fleet/reports.lua weighs the reports."""

import asyncio
import enum
from collections.abc import Iterable

import msgspec

from proxy.core.backend import Backend, Intent, Role
from proxy.store.endpoint import RedisUnavailable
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
    def __init__(self, link: Link, heartbeat: Heartbeat, view: View) -> None:
        self.newest: dict[str, str] = {}  # selection -> the version that Redis last named
        self._link = link
        self._heartbeat = heartbeat
        self._view = view
        self._reports: dict[str, Report] = {}
        self._delivered: dict[str, Report] = {}
        self._unsent: set[str] = set()
        self._has_unsent = asyncio.Event()
        heartbeat.pod_reports = self._reports_for_join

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
            for name, report in reports.items():
                assume_pods(self._view, name, _decode_pods(report.pods or "[]"))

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


def assume_pods(view: View, selection: str, pods: list[Pod]) -> None:
    """Without Redis, a replica follows its own watch, and keeps the commands that it knows."""
    pods.sort(key=lambda pod: (pod.precedence, pod.created))
    holders = {pod.address: pod for pod in pods if pod.address}
    backends = {
        address: backend
        for address, backend in view.backends.items()
        if backend.pod_selection != selection or address in holders or _is_by_hand(backend)
    }
    for address, pod in holders.items():
        backend = backends.get(address)
        if backend and backend.pod_uid != pod.uid and not _is_by_hand(backend):
            if pod.problem and backend.pod_selection != selection:
                continue
            backend = None
        backends[address] = view.rules.with_state(
            msgspec.structs.replace(
                backend or _new_backend(view, pod),
                by_kubernetes=True,
                pod=pod.name,
                pod_uid=pod.uid,
                pod_problem=pod.problem,
                pod_selection=selection,
            )
        )
    view.assume(backends)


def _new_backend(view: View, pod: Pod) -> Backend:
    """An operator's command is about the pod, and moves with it to a new address."""
    intents = {
        record["intent"]
        for record in view.memory.records.values()
        if (record.get("pod_uid"), record["role"]) == (pod.uid, pod.role)
    }
    intent: Intent = "remove" if "remove" in intents else "drain" if "drain" in intents else "serve"
    return Backend(pod.address, f"http://{pod.address}", pod.role, intent=intent, group=pod.group)


def _is_by_hand(backend: Backend) -> bool:
    return backend.by_flags or backend.by_api
