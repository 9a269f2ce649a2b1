"""Runs a replica on uvicorn, and stops it without dropping a request.

uvicorn's own shutdown closes idle connections at once. nginx may be writing a POST to one at
that moment, and cannot know whether it is safe to send it again. So here the caller closes.
"""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
import time
from types import FrameType

import uvicorn

from proxy.app import Replica
from proxy.protocol.shortcut import ShortcutProtocol
from proxy.server.processes import BACKLOG
from proxy.telemetry.logs import hide_cancellations

logger = logging.getLogger(__name__)

# Longer than keepalive_timeout in the upstream block of deploy/nginx.conf.
LINGER_SECONDS = 3
LAST_WORDS_SECONDS = 1
POLL_SECONDS = 0.02
MAX_OPEN_FILES = 1024**2


def tune_process() -> None:
    """For a process that runs nothing but one replica."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each stream takes two
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, MAX_OPEN_FILES), most_files))
    # Requests make no cycles, so the collector would mostly walk over live objects in vain.
    gc.freeze()
    gc.set_threshold(50_000)


class Server(uvicorn.Server):
    def __init__(self, replica: Replica) -> None:
        config = uvicorn.Config(
            replica.app,
            loop="uvloop",
            http=ShortcutProtocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,  # the admin guard must see the true peer
            backlog=BACKLOG,
            timeout_graceful_shutdown=LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._replica = replica
        self._delay = replica.settings.shutdown_delay
        self._grace = replica.settings.shutdown_grace

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # Only the kernel sees that a client takes nothing, since its buffers hold megabytes.
        milliseconds = min(round(self._replica.settings.send_timeout * 1000), 2**31 - 1)
        for listener in sockets or [] if sys.platform == "linux" else []:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            # Somebody is at the keyboard, and a second Ctrl-C means now.
            self._delay, self._grace = 0, 0 if self.should_exit else self._grace
        self._replica.readiness.is_stopping = self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state, began = self.server_state, time.monotonic()
        logger.info("stopping; %d open requests have %g s", len(state.tasks), self._grace)
        self._replica.readiness.is_stopping = True
        state.lame_duck = True  # from here on, every reply says `Connection: close`
        for connection in list(state.connections):
            connection.retire(within=0)

        while time.monotonic() < began + self._delay:
            await asyncio.sleep(POLL_SECONDS)
        await self._stop_accepting(sockets or [])
        await self._wait_until_quiet()
        self._replica.watchdog.cut_off()
        hide_cancellations()
        await super().shutdown()

    async def _stop_accepting(self, listeners: list[socket.socket]) -> None:
        """Takes over the connections that the kernel has accepted, which closing would reset."""
        spares = [listener.dup() for listener in listeners]
        for server in self.servers:
            server.close()
        for listener in listeners:
            listener.close()
        waiting = []
        for spare in spares:
            with spare, contextlib.suppress(OSError):
                spare.setblocking(False)
                while True:
                    waiting.append(spare.accept()[0])
        for accepted in waiting:
            with contextlib.suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(self._protocol, accepted)

    def _protocol(self) -> asyncio.Protocol:
        return self.config.http_protocol_class(  # type: ignore[call-arg]
            config=self.config, server_state=self.server_state, app_state=self.lifespan.state
        )

    async def _wait_until_quiet(self) -> None:
        state = self.server_state
        began = last_busy = time.monotonic()
        while time.monotonic() < began + self._grace:
            await asyncio.sleep(POLL_SECONDS)
            unsent = (each.transport.get_write_buffer_size() for each in state.connections)
            if state.tasks or any(unsent):
                last_busy = time.monotonic()
            elif not state.connections or time.monotonic() > last_busy + LINGER_SECONDS:
                return
