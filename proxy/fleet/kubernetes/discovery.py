"""Pod discovery as a replica sees it. When it is off, nothing of the extra is imported."""

import asyncio
import importlib.util

from proxy.config.settings import Settings
from proxy.core.errors import CommandError
from proxy.fleet.kubernetes.selection import Selection, selections_of
from proxy.fleet.pods import Pods


def check_discovery(settings: Settings) -> list[Selection]:
    """Returns what is to be discovered, or raises what waiting would not cure."""
    if not settings.discovers_pods:
        return []
    if not importlib.util.find_spec("lightkube"):
        raise CommandError("pod discovery needs an extra: pip install 'pd-proxy[kubernetes]'")
    from proxy.fleet.kubernetes.api import ApiProblem, read_config

    try:
        own_namespace = read_config(settings.kubeconfig).namespace.strip()
    except ApiProblem as problem:
        raise CommandError(str(problem)) from None
    return selections_of(settings, settings.namespace or own_namespace)


class Discovery:
    def __init__(self, pods: Pods, settings: Settings) -> None:
        self.pods = pods
        self._followers = []
        if selections := check_discovery(settings):
            from proxy.fleet.kubernetes.api import Follower

            self._followers = [Follower(each, pods, settings) for each in selections]

    @property
    def problems(self) -> list[str]:
        return sorted({each.problem for each in self._followers if each.problem})

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.pods.run())
            for follower in self._followers:
                group.create_task(follower.run())

    async def first_round(self) -> list[str]:
        """Waits for each first list or its failure, and returns the addresses to probe."""
        if not self._followers:
            return []
        for each in self._followers:
            await each.has_tried.wait()
        await self.pods.send()
        return self.pods.unprobed()
