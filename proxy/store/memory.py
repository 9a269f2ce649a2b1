"""A store inside this process, on which the real scripts run. lua/local/redis.lua has its commands.

A replica uses one while Redis is away, and the simulation uses one with a clock of its own.
"""

import time
from collections.abc import Callable
from typing import Any

import hiredis
import msgspec
from lupa.lua51 import LuaRuntime  # the version that Redis has

from proxy.store.scripts import read_source


class MemoryStore:
    def __init__(
        self,
        clock: Callable[[], float] = time.time,
        publish: Callable[[str], object] = lambda channel: None,
    ) -> None:
        lua = self._lua = LuaRuntime(register_eval=False, register_builtins=False)

        def decode_json(text: str) -> Any:
            return lua.table_from(msgspec.json.decode(text), recursive=True)

        self._run = lua.execute(read_source("local/redis"), clock, decode_json, publish)
        self._scripts = {"command": lua.compile("return redis.call(unpack(ARGV))")}
        self._replies = hiredis.Reader(encoding="utf-8")

    def run(self, script: str, *arguments: object) -> Any:
        """Returns the result as Redis would, and an error as a hiredis.ReplyError."""
        if script not in self._scripts:
            self._scripts[script] = self._lua.compile(read_source(script))
        self._replies.feed(self._run(self._scripts[script], *arguments).encode())
        return self._replies.gets()

    def command(self, *words: object) -> Any:
        return self.run("command", *words)
