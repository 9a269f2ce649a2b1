"""Keeps a selection's pods known: a list, a watch for one interval, and then a list again.

Each list repairs whatever the watch before it missed, be it by silence or by a 410.

lightkube reads the configuration and signs in. The two requests are made here, because its own
take no selector as text, and its watch reconnects by itself and misses what was deleted meanwhile.
"""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import httpx2
import msgspec
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import SERVICE_ACCOUNT, KubeConfig, SingleConfig
from lightkube.core.exceptions import ConfigError

from proxy.config.settings import Settings
from proxy.fleet.kubernetes.selection import Event, PodList, PodObject, Refusal, Selection
from proxy.fleet.pods import Pod, Pods

logger = logging.getLogger(__name__)

USUAL_INTERVAL_SECONDS = 10
FIRST_PAUSE_SECONDS = 0.25
TIMEOUT_SECONDS = 10
LIST_SECONDS = 60  # in all, a credential plugin's time included
MAX_QUOTED_CHARACTERS = 300


class ApiProblem(Exception):
    """Why the pods cannot be known just now, in words for an operator."""


def read_config(kubeconfig: str | None) -> SingleConfig:
    listed = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
    if listed and not kubeconfig:
        kubeconfig = str(next(filter(Path.is_file, listed), listed[0]))
    is_in_cluster = not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ
    path = kubeconfig or "~/.kube/config"
    try:
        if is_in_cluster:
            config = KubeConfig.from_service_account(SERVICE_ACCOUNT).get()
        else:
            config = KubeConfig.from_file(path).get()
    except (ConfigError, OSError) as problem:
        hint = "set automountServiceAccountToken" if is_in_cluster else "see --kubeconfig"
        raise ApiProblem(f"cannot find the Kubernetes cluster: {problem}; {hint}") from None
    except Exception:  # lightkube passes on whatever it trips over, which may quote a token
        raise ApiProblem(f"{path} is not a valid kubeconfig") from None
    if not config or not config.user:
        raise ApiProblem(f"the current context of {path} has no user")
    return config


class Api:
    def __init__(self, kubeconfig: str | None, selection: Selection) -> None:
        config = read_config(kubeconfig)
        self._server = config.cluster.server
        self._namespace = selection.namespace
        self._path = f"api/v1/namespaces/{selection.namespace}/pods"
        self._query = {"labelSelector": selection.labels}
        with self._explained():
            options = client_adapter.ConnectionParams(timeout=httpx2.Timeout(TIMEOUT_SECONDS))
            self._client = client_adapter.AsyncClient(config, options)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def list(self) -> PodList:
        """Names no resourceVersion, so that the answer is current and not a lagging cache's."""
        with self._explained():
            try:
                async with asyncio.timeout(LIST_SECONDS):
                    response = await self._client.get(self._path, params=self._query)
            except TimeoutError:
                raise ApiProblem(f"no list from {self._server} within {LIST_SECONDS} s") from None
            await self._check("list", response)
            return msgspec.json.decode(response.content, type=PodList)

    @contextlib.asynccontextmanager
    async def watch(
        self, version: str, seconds: float
    ) -> AsyncIterator[AsyncIterator[tuple[str, PodObject]]]:
        """The changes after `version`. They end early if the server no longer has them."""
        limit = str(math.ceil(seconds))
        query = self._query | {"watch": "1", "resourceVersion": version, "timeoutSeconds": limit}
        timeout = httpx2.Timeout(TIMEOUT_SECONDS, read=None)
        with self._explained():
            async with self._client.stream(
                "GET", self._path, params=query, timeout=timeout
            ) as response:
                await self._check("watch", response)
                yield self._changes(response)

    async def _changes(self, response: httpx2.Response) -> AsyncIterator[tuple[str, PodObject]]:
        # Not aiter_lines, which also splits at line separators inside an annotation.
        rest = b""
        async for data in response.aiter_bytes():
            *lines, rest = (rest + data).split(b"\n")
            for event in (msgspec.json.decode(line, type=Event) for line in lines):
                if event.type == "ERROR":
                    refusal = msgspec.json.decode(event.object, type=Refusal)
                    if refusal.code == 410:
                        return
                    raise self._refused("watch", refusal)
                yield event.type, msgspec.json.decode(event.object, type=PodObject)

    async def _check(self, verb: str, response: httpx2.Response) -> None:
        if response.status_code != 200:
            try:
                refusal = msgspec.json.decode(await response.aread(), type=Refusal)
            except msgspec.DecodeError:
                refusal = Refusal(response.status_code, response.reason_phrase)
            raise self._refused(verb, refusal)

    def _refused(self, verb: str, refusal: Refusal) -> ApiProblem:
        said = repr(refusal.message[:MAX_QUOTED_CHARACTERS])
        if refusal.code == 403:
            return ApiProblem(
                f"the permission to {verb} pods in namespace {self._namespace} is missing; "
                f"grant it as the Role in deploy/kubernetes.yaml does. The API server says {said}"
            )
        if refusal.code == 401:
            return ApiProblem(f"the API server at {self._server} refuses the credentials")
        return ApiProblem(f"the API server answers a {verb} with {refusal.code}: {said}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as problem:
            cause = str(problem) or type(problem).__name__
            raise ApiProblem(f"the API server at {self._server} is unreachable: {cause}") from None
        except msgspec.DecodeError as problem:
            raise ApiProblem(f"the answer of {self._server} cannot be read: {problem}") from None
        except (ConfigError, OSError) as problem:
            raise ApiProblem(f"the Kubernetes credentials cannot be used: {problem}") from None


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
