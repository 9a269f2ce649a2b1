"""The private Redis of a replica that was given no --redis-url.

It listens on a Unix socket in a folder that only this user can enter. A keeper process runs
it, starts it again if it dies, and removes it when the replica ends in any way.
"""

import contextlib
import ctypes
import functools
import itertools
import logging
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from proxy.core.errors import CommandError
from proxy.server.processes import interrupt_on_sigterm, start_child, stop_children

logger = logging.getLogger(__name__)

START_SECONDS = 20
RESTART_SECONDS = 0.5
MAX_FOLDER_BYTES = 64  # a socket's whole path must fit in about 100

_PR_SET_PDEATHSIG = 1


class EmbeddedRedis(NamedTuple):
    url: str
    cli: str  # the command that opens it


@contextlib.contextmanager
def embedded_redis() -> Iterator[EmbeddedRedis]:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        logger.warning(
            "no redis-server on PATH, so using fakeredis: installing Redis is much faster"
        )
    parent = tempfile.gettempdir()
    parent = parent if len(os.fsencode(parent)) <= MAX_FOLDER_BYTES else "/tmp"
    path = Path(tempfile.mkdtemp(prefix="pd-redis-", dir=parent), "redis.sock")
    keeper = start_child(_keep, program, path)
    try:
        _wait_until_listening(path, keeper, program or "fakeredis")
        client = "valkey-cli" if program and program.endswith("valkey-server") else "redis-cli"
        yield EmbeddedRedis(f"unix://{quote(str(path))}", shlex.join([client, "-s", str(path)]))
    finally:
        stop_children([keeper])
        shutil.rmtree(path.parent, ignore_errors=True)


def _wait_until_listening(path: Path, keeper: BaseProcess, program: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while keeper.is_alive() and time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                return
        time.sleep(0.01)
    raise CommandError(f"{program} did not start; repair it, or pass --redis-url")


def _keep(program: str | None, path: Path) -> None:
    # Out of the replica's process group: Ctrl-C must leave Redis up while requests finish,
    # and somebody has to outlive a SIGKILL of the whole group to clean up.
    os.setsid()
    interrupt_on_sigterm()
    try:
        if program:
            _run_redis(program, path)
        else:
            _run_fakeredis(path)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        shutil.rmtree(path.parent, ignore_errors=True)


def _run_redis(program: str, path: Path) -> None:
    listen = ["--port", "0", "--unixsocket", str(path), "--unixsocketperm", "700"]
    command = [program, *listen, "--save", "", "--dir", str(path.parent)]
    while True:
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, preexec_fn=_die_with_parent()
        ) as server:
            try:
                status = server.wait()
            finally:
                server.kill()
                server.wait()
        if status > 0:
            return  # it gave up by itself, and would do so again
        time.sleep(RESTART_SECONDS)


def _die_with_parent() -> Callable[[], object] | None:
    """For when the keeper itself gets SIGKILL. Only Linux offers it."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    return prctl and functools.partial(prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _run_fakeredis(path: Path) -> None:
    from fakeredis import TcpFakeServer  # slow to import, and seldom needed

    client_numbers = itertools.count()

    class UnixFakeServer(TcpFakeServer):
        address_family = socket.AF_UNIX

        def get_request(self) -> tuple[socket.socket, Any]:
            # fakeredis tells clients apart by address, and Unix clients have none.
            return self.socket.accept()[0], ("client", next(client_numbers))

    server = UnixFakeServer(str(path))  # type: ignore[arg-type]
    server.daemon_threads = True
    server.serve_forever()
