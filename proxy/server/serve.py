"""`pd-proxy serve`: checks what can be checked, then runs one replica or several workers."""

import asyncio
import contextlib
import dataclasses
import logging
import multiprocessing.connection
import os
import shutil
import signal
import socket
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

from proxy.app import Replica
from proxy.config.settings import Settings, misspelt_variables
from proxy.core.address import join_host_port
from proxy.core.errors import CommandError
from proxy.fleet.configuration import load
from proxy.fleet.kubernetes.discovery import check_discovery
from proxy.server.embedded import embedded_redis
from proxy.server.http import Server, tune_process
from proxy.server.processes import interrupt_on_sigterm, listen, start_child, stop_children
from proxy.store.endpoint import Endpoint, RedisUnavailable, RedisUnusable
from proxy.store.link import Link
from proxy.telemetry.logs import configure_logging
from proxy.telemetry.workers import tally_files

logger = logging.getLogger(__name__)


RESTART_SECONDS = 0.5


def serve(settings: Settings) -> None:
    configure_logging(settings.log_level, settings.log_format)
    for name, meant in misspelt_variables(os.environ).items():
        logger.warning("%s is not a setting, and is ignored; try %s", name, meant)
    check_discovery(settings)
    if settings.config:
        load(settings.config)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until a replica is there to reread its file
    interrupt_on_sigterm()
    with listen(settings.host, settings.port) as listener, contextlib.ExitStack() as stack:
        if settings.redis_url:
            asyncio.run(_check_redis(settings.redis_url, settings))
        else:
            redis = stack.enter_context(embedded_redis())
            settings = dataclasses.replace(settings, redis_url=redis.url)
            logger.warning(
                "no --redis-url, so Redis is private and other replicas will not share it; "
                "see the load with: %s ZRANGE %s:load:decode 0 -1 WITHSCORES",
                redis.cli,
                settings.redis_prefix,
            )
        logger.info("listening on http://%s", join_host_port(settings.host, settings.port))
        if settings.workers == 1:
            run_replica(settings, listener)
        else:
            files = stack.enter_context(tally_files(settings.workers))
            _supervise_workers(settings, listener, files)


def run_replica(
    settings: Settings, listener: socket.socket, tally_file: Path | None = None
) -> None:
    configure_logging(settings.log_level, settings.log_format)
    replica = Replica(settings, tally_file)
    server = Server(replica)
    signal.signal(signal.SIGHUP, lambda *_: replica.configuration.reread())
    tune_process()
    try:
        server.run([listener])
    finally:
        parent = multiprocessing.parent_process()
        if tally_file and parent and not parent.is_alive():  # killed before it could clean up
            shutil.rmtree(tally_file.parent, ignore_errors=True)


def _supervise_workers(settings: Settings, listener: socket.socket, files: list[Path]) -> None:
    workers: dict[Path, BaseProcess] = {}  # by the file that has its tally

    def pass_on(number: int, frame: object) -> None:
        """To one worker, which applies the file for all."""
        if pid := next((each.pid for each in workers.values() if each.is_alive()), None):
            os.kill(pid, number)

    signal.signal(signal.SIGHUP, pass_on)
    try:
        while True:
            for file in files:
                if file not in workers:
                    workers[file] = start_child(run_replica, settings, listener, file)
            multiprocessing.connection.wait([worker.sentinel for worker in workers.values()])
            time.sleep(RESTART_SECONDS)
            for file in [file for file, worker in workers.items() if not worker.is_alive()]:
                dead = workers.pop(file)
                logger.error("worker %s ended with %s; starting another", dead.pid, dead.exitcode)
    finally:
        # The workers get a second Ctrl-C by themselves, and Redis has to outlast them.
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, signal.SIG_IGN)
        listener.close()
        stop_children(workers.values())


async def _check_redis(url: str, settings: Settings) -> None:
    """Stops the command if its Redis can never work."""
    endpoint = Endpoint(url, settings.redis_timeout)
    link = Link(endpoint, settings.redis_prefix, "preflight", settings.redis_timeout)
    try:
        async with contextlib.aclosing(endpoint), link.opened():
            await link.call("check")
    except RedisUnusable as problem:
        raise CommandError(f"cannot use Redis at {endpoint}: {problem}") from None
    except RedisUnavailable:
        pass  # it may yet come up
