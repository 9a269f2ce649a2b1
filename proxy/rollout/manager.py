"""Runs one engine for each data-parallel rank on Ray, behind the proxy."""

import atexit
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from proxy.core.backend import ROLES, Role
from proxy.rollout.blocking import RolloutClient
from proxy.rollout.extras import needing_extra

with needing_extra("ray"):
    import ray

    from proxy.rollout.rank import POLL_SECONDS, Engine, Plan, Rank

__all__ = ["Engine", "EngineManager"]


class EngineManager:
    def __init__(
        self,
        client: RolloutClient,
        command: str | Sequence[str],
        ranks: int = 1,
        *,
        nodes: str | Sequence[str] = (),
        role: Role = "mixed",
        actor_options: Mapping[str, Any] | None = None,
        on_start: Callable[[Engine], object] | None = None,
        max_restarts: int = 3,
        start_timeout: float = 900,
        unhealthy_timeout: float = 30,
        drain_timeout: float = 120,
        stop_timeout: float = 30,
    ) -> None:
        """In `command`, {host}, {port} and {rank} are replaced. The ranks take `nodes` in turn.

        `on_start` is called for every new engine before it gets requests, to load weights.
        """
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
        if not any("{port}" in word for word in words):
            raise ValueError("the command must hold {port}, where the engine is to listen")
        if ranks < 1 or max_restarts < 0:
            raise ValueError("ranks must be at least 1, and max_restarts at least 0")
        if role not in ROLES:
            raise ValueError(f"role must be one of {', '.join(ROLES)}")
        self._client = client
        self._count = ranks
        self._nodes = [nodes] if isinstance(nodes, str) else list(nodes)
        self._ranks: list[Rank] = []
        self._plan = Plan(
            command=words,
            role=role,
            actor_options={"num_cpus": 0, **(actor_options or {})},
            on_start=on_start,
            max_restarts=max_restarts,
            start_timeout=start_timeout,
            unhealthy_timeout=unhealthy_timeout,
            drain_timeout=drain_timeout,
            stop_timeout=stop_timeout,
        )

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def engines(self) -> list[Engine]:
        """Those that serve now, by rank."""
        return [engine for rank in self._ranks if (engine := rank.engine)]

    def start(self) -> None:
        """Returns when all ranks serve. If one cannot, it stops the others and raises."""
        if self._ranks:
            raise RuntimeError("the manager is running already")
        if not ray.is_initialized():
            raise RuntimeError("call ray.init() before starting the manager")
        node_ids = [_node_id(name) for name in self._nodes]
        atexit.register(self.stop)
        try:
            for number in range(self._count):
                node_id = node_ids[number % len(node_ids)] if node_ids else None
                rank = Rank(number, node_id, self._plan, self._client)
                rank.start()
                self._ranks.append(rank)
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def wait_until_ready(self) -> None:
        """Waits out any restart, and raises RolloutError if a rank has been given up."""
        while len(self.engines) < len(self._ranks):
            for rank in self._ranks:
                if rank.error:
                    raise rank.error
            time.sleep(POLL_SECONDS)

    def stop(self) -> None:
        """Lets the engines finish their requests, then stops them."""
        for rank in self._ranks:
            rank.stopping.set()
        for rank in self._ranks:
            rank.join()
        self._ranks = []
        atexit.unregister(self.stop)


def _node_id(name: str) -> str:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    for node in nodes:
        if name in (node["NodeID"], node["NodeManagerAddress"], node["NodeManagerHostname"]):
            return str(node["NodeID"])
    known = ", ".join(sorted({node["NodeManagerAddress"] for node in nodes}))
    raise ValueError(f"Ray has no node {name!r}; it has {known}")
