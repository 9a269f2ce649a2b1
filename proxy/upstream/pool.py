"""Idle connections, kept per engine for less long than the engine keeps them."""

import asyncio
import time
from collections import defaultdict

from proxy.upstream.connection import Connection

Origin = str  # scheme://authority


class Pool:
    """Holds at most the connections that were in use during the last two `keep_alive`s."""

    def __init__(self, keep_alive: float) -> None:
        self._keep_alive = keep_alive
        self._idle: defaultdict[Origin, list[Connection]] = defaultdict(list)
        self._sweep: asyncio.TimerHandle | None = None

    def take(self, origin: Origin) -> Connection | None:
        idle = self._idle.get(origin)
        while idle:
            connection = idle.pop()
            if self._is_fresh(connection):
                return connection
            connection.close()
        return None

    def give_back(self, origin: Origin, connection: Connection) -> None:
        if not self._is_fresh(connection):
            connection.close()
            return
        self._idle[origin].append(connection)
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(self._keep_alive, self._expire)

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        self._keep_alive = 0
        self._expire()

    def _is_fresh(self, connection: Connection) -> bool:
        return connection.reusable and time.monotonic() - connection.idle_since < self._keep_alive

    def _expire(self) -> None:
        idle, self._idle, self._sweep = self._idle, defaultdict(list), None
        for origin, connections in idle.items():
            for connection in connections:
                self.give_back(origin, connection)
