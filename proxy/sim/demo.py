"""`pd-proxy demo`: a whole fleet on this machine, with light traffic."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging.handlers
import random
import shlex
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import httpx

from proxy.config.flags import Parser, flag, read_flags, whole_number
from proxy.config.settings import Settings
from proxy.core.address import Address, parse_address
from proxy.core.errors import CommandError
from proxy.server.embedded import embedded_redis
from proxy.server.processes import interrupt_on_sigterm, listen, start_child, stop_children
from proxy.server.serve import run_replica
from proxy.sim.command import run_engine
from proxy.sim.engine import SimSettings
from proxy.telemetry.logs import TextFormatter, configure_logging

HOST = "127.0.0.1"
CLIENTS = 12
TENANT_HEADER = "x-tenant"
CONFIG = {"first-token-target": "1s", "tenants": {"chat": {"share": 4}, "batch": {"priority": 1}}}
START_SECONDS = 60
REPORT_SECONDS = 10
MAX_LOG_BYTES = 32 * 1024**2  # of each replica, and as many in the file before
KV_TOKENS = 100_000

GUIDE = """
The demo is running: 2 replicas, 2 prefillers and 2 decoders (simulated), and {clients} clients
of two tenants: `chat`, and `batch`, which gives way to it.

Ask either replica, {first} or {second}:
  curl -N {first}/v1/chat/completions \\
    -d '{{"model": "sim", "messages": [{{"role": "user", "content": "Hi"}}], "stream": true}}'

Watch the load that they share, at {first}/ui in a browser or with:
  {command} status --watch --url {second}
  {command} usage --url {first}
  {redis_cli} ZRANGE pd:load:decode 0 -1 WITHSCORES

After three minutes, ask which fleet would serve five times this traffic:
  {command} plan {logs}/*.log --traffic 5 --fleet 1+1 2+2 0+4

Take a decoder out gently, or kill a prefiller. No request fails:
  {command} drain {decoder} --wait --url {first}
  kill -9 {prefiller_pid}

Ctrl-C stops everything.
"""


@dataclasses.dataclass(frozen=True)
class DemoSettings:
    port: int = flag(
        8000, "the first replica's port; the second takes the next", whole_number(1, 65534)
    )


@dataclasses.dataclass
class Tally:
    answered: int = 0
    failed: int = 0


def main(argv: Sequence[str], environ: Mapping[str, str]) -> None:
    parser = Parser("pd-proxy demo", "Runs simulated engines, Redis and two replicas.")
    parser.add_flags(DemoSettings)
    port = read_flags(DemoSettings, parser.parse(argv), environ, "PD_PROXY_DEMO_").port
    configure_logging("WARNING")
    interrupt_on_sigterm()
    with contextlib.ExitStack() as stack:
        try:
            listeners = [stack.enter_context(listen(HOST, port + offset)) for offset in (0, 1)]
        except CommandError as problem:
            raise CommandError(f"{problem}; choose another with --port") from None
        redis = stack.enter_context(embedded_redis())
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pd-proxy-demo-")))
        engines: list[BaseProcess] = []
        replicas: list[BaseProcess] = []
        stack.callback(stop_children, engines)
        stack.callback(stop_children, replicas)

        addresses = [_start_engine(engines) for _ in range(4)]
        settings = Settings(
            prefill=tuple(addresses[:2]),
            decode=tuple(addresses[2:]),
            redis_url=redis.url,
            tenant_header=TENANT_HEADER,
            shutdown_delay=0,
            shutdown_grace=1,
        )
        urls = [_start_replica(replicas, settings, listener, logs) for listener in listeners]
        guide = GUIDE.format(
            clients=CLIENTS,
            first=urls[0],
            second=urls[1],
            command=_own_command(),
            logs=shlex.quote(str(logs)),
            redis_cli=redis.cli,
            decoder=addresses[2].name,
            prefiller_pid=engines[0].pid,
        )
        with asyncio.Runner() as runner:
            # An interrupt inside one of the clients' tasks would be logged as its crash.
            runner.get_loop().add_signal_handler(signal.SIGTERM, _interrupt)
            runner.run(_drive(urls, guide))


def _interrupt() -> None:
    raise KeyboardInterrupt


def _start_engine(engines: list[BaseProcess]) -> Address:
    with listen(HOST, 0) as listener:
        engines.append(start_child(run_engine, SimSettings(kv_tokens=KV_TOKENS), listener))
        return parse_address(f"{HOST}:{listener.getsockname()[1]}")


def _start_replica(
    replicas: list[BaseProcess], settings: Settings, listener: socket.socket, logs: Path
) -> str:
    with listener:
        port = listener.getsockname()[1]
        settings = dataclasses.replace(settings, port=port)
        replicas.append(start_child(_run_replica, settings, listener, logs / f"{port}.log"))
        return f"http://{HOST}:{port}"


def _run_replica(settings: Settings, listener: socket.socket, log: Path) -> None:
    """Its log goes to a file, and only its warnings to the terminal."""
    file, terminal = (
        logging.handlers.RotatingFileHandler(log, "a", MAX_LOG_BYTES, 1),
        logging.StreamHandler(),
    )
    terminal.setLevel(logging.WARNING)
    own = logging.getLogger("proxy")
    own.handlers, own.propagate = [file, terminal], False
    for handler in own.handlers:
        handler.setFormatter(TextFormatter())
    run_replica(settings, listener)


def _own_command() -> str:
    """The environment that the demo was installed into may not be on PATH."""
    script = Path(sys.executable).with_name("pd-proxy")
    if shutil.which("pd-proxy") == str(script):
        return "pd-proxy"
    return shlex.join([str(script)] if script.exists() else [sys.executable, "-m", "proxy"])


async def _drive(urls: list[str], guide: str) -> None:
    async with httpx.AsyncClient(trust_env=False, timeout=START_SECONDS) as http:
        await _wait_until_healthy(http, urls)
        await http.put(f"{urls[0]}/config", json=CONFIG)
        print(guide, flush=True)
        tally = Tally()
        async with asyncio.TaskGroup() as clients:
            for number in range(CLIENTS):
                tenant = "chat" if number % 4 else "batch"
                clients.create_task(_chat_for_ever(http, urls[number % len(urls)], tenant, tally))
            while True:
                await asyncio.sleep(REPORT_SECONDS)
                print(f"{tally.answered} requests answered, {tally.failed} failed", flush=True)


async def _wait_until_healthy(http: httpx.AsyncClient, urls: list[str]) -> None:
    try:
        async with asyncio.timeout(START_SECONDS):
            for url, path in itertools.product(urls, ("/readyz", "/health")):
                while not (await http.get(url + path)).is_success:
                    await asyncio.sleep(0.1)
    except (TimeoutError, httpx.HTTPError):
        raise CommandError("the demo's fleet did not come up") from None


async def _chat_for_ever(http: httpx.AsyncClient, url: str, tenant: str, tally: Tally) -> None:
    while True:
        question = f"Question {random.random()}: " + "why? " * random.randint(10, 2000)
        body = {
            "model": "sim",
            "messages": [{"role": "user", "content": question}],
            "max_tokens": random.randint(30, 150),
            "stream": True,
        }
        try:
            answer = await http.post(
                f"{url}/v1/chat/completions", json=body, headers={TENANT_HEADER: tenant}
            )
            is_whole = answer.is_success and b'data: {"error"' not in answer.content
        except httpx.HTTPError:
            is_whole = False
        tally.answered += is_whole
        tally.failed += not is_whole
        await asyncio.sleep(random.uniform(0.1, 0.5))
