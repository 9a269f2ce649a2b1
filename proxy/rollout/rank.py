"""Keeps one rank's engine running and registered, from a thread of the driver."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from proxy.core.backend import Role
from proxy.rollout.blocking import RolloutClient
from proxy.rollout.errors import RolloutError
from proxy.rollout.process import KILL_SECONDS, Condition, EngineProcess

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25
CHECK_SECONDS = 1


@dataclasses.dataclass(frozen=True)
class Engine:
    rank: int
    node_id: str
    address: str
    pid: int  # on its node
    restarts: int


@dataclasses.dataclass(frozen=True)
class Plan:
    command: list[str]
    role: Role
    actor_options: dict[str, Any]
    on_start: Callable[[Engine], object] | None
    max_restarts: int
    start_timeout: float
    unhealthy_timeout: float
    drain_timeout: float
    stop_timeout: float


class _Stopping(Exception):
    pass


class _Lost(Exception):
    """This engine is no good, but another may be."""


class _Actor(EngineProcess):
    def where(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()


class Rank(threading.Thread):
    def __init__(self, rank: int, node_id: str | None, plan: Plan, client: RolloutClient) -> None:
        super().__init__(name=f"pd-proxy rank {rank}", daemon=True)
        self.engine: Engine | None = None  # while it serves
        self.error: RolloutError | None = None  # once it has been given up
        self.stopping = threading.Event()
        self._rank = rank
        self._node_id = node_id
        self._plan = plan
        self._client = client
        self._actor: Any = None
        self._has_engine = False
        self._registered: set[str] = set()

    def run(self) -> None:
        try:
            self._keep_running()
        except _Stopping:
            pass
        except Exception as problem:
            self.error = RolloutError(f"rank {self._rank} was given up: {problem}")
            self.error.__cause__ = problem
            logger.error("%s", self.error)
        finally:
            self._drain()
            self._stop_engine()
            self._drop_actor()

    def _keep_running(self) -> None:
        for restarts in range(self._plan.max_restarts + 1):
            try:
                self._run_once(restarts)
            except RayError as problem:
                cause = f"its actor failed: {problem}"
                self._drop_actor()
            except _Lost as problem:
                cause = str(problem)
            logger.warning("rank %d: %s", self._rank, cause)
            self.engine = None
            self._deregister()
            self._stop_engine()
        raise RolloutError(f"after {self._plan.max_restarts} restarts, {cause}")

    def _run_once(self, restarts: int) -> NoReturn:
        plan = self._plan
        deadline = time.monotonic() + plan.start_timeout
        self._actor = self._actor or self._new_actor()
        node_id, host = self._get(self._actor.where.remote(), deadline, "Ray found no room for it")
        self._has_engine = True
        address, pid = self._get(self._actor.start.remote(plan.command, host, self._rank), deadline)
        while self._check().state != "healthy":
            self._pause(POLL_SECONDS, deadline, "the engine did not listen and answer /health")
        engine = Engine(self._rank, node_id, address, pid, restarts)
        if plan.on_start:
            plan.on_start(engine)
        self._register(address)
        self.engine = engine
        self._watch()

    def _watch(self) -> NoReturn:
        last_well = time.monotonic()
        while True:
            self._pause(CHECK_SECONDS)
            state, cause = self._check()
            if state != "unhealthy":
                last_well = time.monotonic()
            elif time.monotonic() - last_well > self._plan.unhealthy_timeout:
                raise _Lost(cause)

    def _check(self) -> Condition:
        condition: Condition = self._get(self._actor.check.remote())
        if condition.state == "ended":
            raise _Lost(condition.cause)
        return condition

    def _register(self, address: str) -> None:
        deadline = time.monotonic() + self._plan.start_timeout
        self._deregister()  # earlier engines, if the proxy was away when they ended
        self._registered.add(address)
        while True:
            try:
                (backend,) = self._change("add", [address])
                if backend["state"] not in ("waiting", "down"):
                    return
                problem = f"the proxy cannot reach {address}"
            except RolloutError as error:
                if error.status and error.status < 500:
                    raise
                problem = str(error)
            self._check()
            self._pause(POLL_SECONDS, deadline, problem)

    def _deregister(self) -> None:
        """The proxy forgets an engine when its last request ends. Asking again shows that."""
        try:
            if self._registered:
                left = self._change("remove", sorted(self._registered))
                self._registered = {backend["address"] for backend in left}
        except (RolloutError, RuntimeError) as error:
            logger.warning("rank %d: cannot remove %s: %s", self._rank, self._registered, error)
            # Only a proxy that is away may yet say something else.
            if not isinstance(error, RolloutError) or (error.status or 500) < 500:
                self._registered.clear()

    def _drain(self) -> None:
        deadline = time.monotonic() + self._plan.drain_timeout
        was_serving, self.engine = self.engine, None
        self._deregister()
        while was_serving and self._registered and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._deregister()

    def _change(self, verb: str, addresses: list[str]) -> list[dict[str, Any]]:
        body = {"type": self._plan.role, "instances": addresses}
        return list(self._client.admin("POST", f"/instances/{verb}", body)["instances"])

    def _new_actor(self) -> Any:
        options = dict(self._plan.actor_options)
        if self._node_id:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self._node_id, False)
        actor_class: Any = ray.remote(_Actor)
        return actor_class.options(**options).remote()

    def _stop_engine(self) -> None:
        """An actor that cannot is killed, which kills its engine."""
        grace = self._plan.stop_timeout
        try:
            if self._actor and self._has_engine:
                ray.get(self._actor.stop.remote(grace), timeout=grace + 2 * KILL_SECONDS)
        except RayError:
            self._drop_actor()
        self._has_engine = False

    def _drop_actor(self) -> None:
        actor, self._actor = self._actor, None
        if actor:
            with contextlib.suppress(RayError):
                ray.kill(actor)

    def _get(
        self, result: Any, deadline: float | None = None, problem: str = "its actor did not answer"
    ) -> Any:
        while not ray.wait([result], timeout=POLL_SECONDS)[0]:
            self._pause(0, deadline, problem)
        return ray.get(result)

    def _pause(self, seconds: float, deadline: float | None = None, problem: str = "") -> None:
        if self.stopping.wait(seconds):
            raise _Stopping
        if deadline is not None and time.monotonic() > deadline:
            raise _Lost(f"{problem} within {self._plan.start_timeout:g} s")
