"""An engine's process on one node. The manager makes a Ray actor of this."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from typing import Literal, NamedTuple

import httpx
import psutil

from proxy.core.address import join_host_port

HEALTH_SECONDS = 2
KILL_SECONDS = 10

# Runs the command beside a watcher, which kills their process group when its input closes.
# So no engine keeps a GPU after its actor, even one that gets SIGKILL.
_TETHER = 'exec 3<&0; (trap "" TERM; read _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'
_PLACEHOLDER = re.compile(r"\{(host|port|rank)\}")


class Condition(NamedTuple):
    state: Literal["silent", "healthy", "unhealthy", "ended"]
    cause: str = ""


class EngineProcess:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._has_port = False
        self._http = httpx.Client(timeout=HEALTH_SECONDS, trust_env=False)

    def start(self, template: list[str], host: str, rank: int) -> tuple[str, int]:
        """Returns the address and the process id. The port may be taken before the engine binds."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as probe:
            self._port = probe.getsockname()[1]
        self._address, self._has_port = join_host_port(host, self._port), False
        values = {"host": host, "port": str(self._port), "rank": str(rank)}
        # Not str.format, since vLLM's flags hold JSON.
        command = [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in template]
        self._process = subprocess.Popen(
            ["sh", "-c", _TETHER, "engine", *command], stdin=subprocess.PIPE, start_new_session=True
        )
        return self._address, self._process.pid

    def check(self) -> Condition:
        assert self._process
        if (code := self._process.poll()) is not None:
            how = f"got signal {-code}" if code < 0 else f"exited with status {code}"
            return Condition("ended", f"the engine {how}")
        # Whatever took the port may answer /health too, and must never be sent prompts.
        self._has_port = self._has_port or self._is_listening()
        if not self._has_port:
            return Condition("silent")
        try:
            status = self._http.get(f"http://{self._address}/health").status_code
        except httpx.TimeoutException:
            return Condition("silent")  # as a busy engine can be
        except httpx.HTTPError:
            return Condition("unhealthy", "the engine cannot be reached")
        if status == 200:
            return Condition("healthy")
        return Condition("unhealthy", f"the engine's /health answers {status}")

    def stop(self, grace: float) -> None:
        process, self._process = self._process, None
        if not process:
            return
        assert process.stdin
        members = self._members(process.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        process.stdin.close()
        process.kill()
        process.wait()
        # Its workers hold the GPU's memory, which the next engine needs.
        deadline = time.monotonic() + KILL_SECONDS
        while any(map(_is_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _is_listening(self) -> bool:
        assert self._process
        for member in self._members(self._process.pid):
            with contextlib.suppress(psutil.Error):
                for each in member.net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN and each.laddr.port == self._port:
                        return True
        return False

    @staticmethod
    def _members(group: int) -> list[psutil.Process]:
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(pid) == group:
                    members.append(psutil.Process(pid))
        return members


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
