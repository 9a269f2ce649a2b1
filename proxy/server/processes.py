"""A listening socket, and child processes that never outlive their parent, even on SIGKILL."""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import Any

from proxy.core.address import join_host_port
from proxy.core.errors import CommandError

# A fork would copy the parent's sockets and the pipes by which children watch it.
_spawn = multiprocessing.get_context("spawn")


BACKLOG = 4096


def start_child(target: Callable[..., None], *arguments: Any) -> BaseProcess:
    child = _spawn.Process(target=_run_tethered, args=(target, arguments))
    child.start()
    return child


def stop_children(children: Iterable[BaseProcess]) -> None:
    children = list(children)
    for child in children:
        child.terminate()
    for child in children:
        child.join()


def interrupt_on_sigterm() -> None:
    """Lets SIGTERM unwind the stack as Ctrl-C does, so that `finally` blocks run."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _run_tethered(target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    threading.Thread(target=_terminate_after_parent, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        target(*arguments)


def _terminate_after_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=BACKLOG,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
        )
    except (OSError, TypeError) as problem:
        reason = str(getattr(problem, "strerror", problem)).partition(" (while")[0]
        raise CommandError(f"cannot listen on {join_host_port(host, port)}: {reason}") from None
