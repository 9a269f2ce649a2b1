"""Keeps one selection's pods known: a list, a watch for one interval, and then a list again.

Each list repairs whatever the watch before it missed, be it by silence or by a 410.
"""

import asyncio
import contextlib
import logging

from proxy.config.settings import Settings
from proxy.fleet.kubernetes.api import Api, ApiProblem
from proxy.fleet.kubernetes.objects import PodObject
from proxy.fleet.kubernetes.selection import Selection
from proxy.fleet.pods import Pod, Pods

logger = logging.getLogger(__name__)

USUAL_INTERVAL_SECONDS = 10
FIRST_PAUSE_SECONDS = 0.25


class Follower:
    def __init__(self, selection: Selection, pods: Pods, settings: Settings) -> None:
        self.problem: str | None = None
        # Set once the API server has answered or has failed to.
        self.has_tried = asyncio.Event()
        self._selection = selection
        self._pods = pods
        self._kubeconfig = settings.kubeconfig
        self._interval = settings.discovery_interval or USUAL_INTERVAL_SECONDS
        self._pause = FIRST_PAUSE_SECONDS
        self._known: dict[str, Pod] = {}  # by uid
        pods.declare(selection.name)

    async def run(self) -> None:
        namespace, role, labels, *_ = self._selection
        logger.info("%s pods are those with %s in %s", role, labels, namespace)
        while True:
            try:
                # Anew each time, which takes up rotated credentials and leaves dead connections.
                async with contextlib.aclosing(Api(self._kubeconfig, self._selection)) as api:
                    await self._list_and_watch(api)
            except ApiProblem as problem:
                self._note(str(problem))
            except Exception as problem:  # a credential plugin's garbage must not end discovery
                self._note(f"unexpected {type(problem).__name__}", problem)
            self.has_tried.set()
            await asyncio.sleep(min(self._pause, self._interval))
            self._pause = min(2 * self._pause, self._interval)

    async def _list_and_watch(self, api: Api) -> None:
        name = self._selection.name
        outdates = self._pods.newest.get(name)
        listed = await api.list()
        self._known = {each.metadata.uid: self._read(each) for each in listed.items or ()}
        self._pods.found(name, listed.metadata.resource_version, self._known.values(), outdates)
        self.has_tried.set()

        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(self._interval),
                api.watch(listed.metadata.resource_version, self._interval) as changes,
            ):
                self._note(None)
                self._pause = FIRST_PAUSE_SECONDS
                async for kind, pod in changes:
                    if kind == "DELETED":
                        self._known.pop(pod.metadata.uid, None)
                    else:
                        self._known[pod.metadata.uid] = self._read(pod)
                    self._pods.found(name, pod.metadata.resource_version, self._known.values())

    def _read(self, pod: PodObject) -> Pod:
        port, missing = self._selection.port_of(pod)
        if missing and pod.metadata.uid not in self._known:
            lacks = " and no ".join(missing)
            logger.warning("pod %s has no %s; using port %d", pod.metadata.name, lacks, port)
        return self._selection.read(pod)

    def _note(self, problem: str | None, crash: Exception | None = None) -> None:
        if problem == self.problem:
            return
        self.problem, role = problem, self._selection.role
        if problem:
            logger.warning("keeping the last known %s pods: %s", role, problem, exc_info=crash)
        else:
            logger.info("watching the %s pods again", role)
