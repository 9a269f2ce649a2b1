"""Replicas and simulated engines that live in the test's own event loop."""

import asyncio
import contextlib
import json
import traceback
from typing import NamedTuple

import uvicorn
from starlette.responses import Response

from proxy.app import Replica
from proxy.config.settings import read_settings
from proxy.server.http import Server
from proxy.server.processes import listen
from proxy.sim.app import SimApp
from proxy.sim.command import server_config
from proxy.sim.engine import Engine, SimSettings
from proxy.sim.faults import Fault
from tests.support.basics import free_port, until
from tests.support.requests import chat, http_client, path_of

QUICK = "--shutdown-delay 0 --shutdown-grace 0 --waiting-retry-interval 0.1 --redis-timeout 2"


class Served:
    def __init__(self, port=None):
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"

    async def serve(self, server):
        self.server = server
        server.capture_signals = contextlib.nullcontext
        self.task = asyncio.create_task(server.serve([listen("127.0.0.1", self.port)]))
        await until(lambda: server.started or self.task.done())
        return self

    async def stop(self):
        self.server.should_exit = True
        await self.task

    async def kill(self):
        for connection in list(self.server.server_state.connections):
            connection.transport.abort()
        await self.stop()


class Seen(NamedTuple):
    path: str
    query: bytes
    headers: dict
    raw: bytearray

    @property
    def body(self):
        return json.loads(self.raw)


class SimEngine(Served):
    def __init__(self, **settings):
        super().__init__()
        self.settings = SimSettings(**{"prefill_time": 0, "token_time": 0.001, **settings})
        self.seen, self.poison = [], None

    async def start(self):
        self.engine = Engine(self.settings)
        app = SimApp(self.engine)

        async def recording(scope, receive, send):
            async def tee():
                if read:
                    return read.pop()
                message = await receive()
                raw.extend(message.get("body", b""))
                return message

            raw, read = bytearray(), []
            if scope["type"] == "http":
                headers = {name.decode(): value.decode() for name, value in scope["headers"]}
                self.seen.append(Seen(scope["path"], scope["query_string"], headers, raw))
            if self.poison and scope.get("method") == "POST":
                message = await tee()
                if self.poison in raw:
                    return await Response(status_code=500)(scope, receive, send)
                read.append(message)
            return await app(scope, tee, send)

        return await self.serve(uvicorn.Server(server_config(recording)))

    async def kill(self):
        """What a peer sees of SIGKILL: the port closes, and every connection is reset."""
        self.server.servers[0].close()
        await super().kill()

    @property
    def requests(self):
        return [seen for seen in self.seen if seen.path.endswith("completions")]

    def seen_on(self, path):
        return [seen for seen in self.seen if seen.path == path]

    @property
    def running(self):
        return self.engine.running

    @property
    def held(self):
        return self.engine.transfers.count_held()

    def fail(self, kind, **options):
        self.engine.faults.add(Fault(kind, **options))

    def heal(self):
        self.engine.faults.clear()
        self.engine.is_dead = False


class Fleet:
    def __init__(self, redis_server):
        self.redis = redis_server
        self.prefillers, self.decoders, self.mixed, self.replicas = [], [], [], []
        self.http = http_client()
        self._served, self._tasks = [], []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(outcome, Exception):  # often the cause of a wait that timed out
                traceback.print_exception(outcome)
        await self.http.aclose()
        await asyncio.gather(*(served.kill() for served in self._served))

    async def serve(self, app, **config):
        """Runs any ASGI app, to stand in for an engine."""
        config = uvicorn.Config(app, lifespan="off", log_config=None, **config)
        self._served.append(served := Served())
        return await served.serve(uvicorn.Server(config))

    async def engine(self, **settings):
        self._served.append(engine := SimEngine(**settings))
        return await engine.start()

    async def up(self, p=1, d=1, mixed=0, replicas=1, flags="", **settings):
        for group, count in ((self.prefillers, p), (self.decoders, d), (self.mixed, mixed)):
            group += [await self.engine(**settings) for _ in range(count)]
        for _ in range(replicas):
            await self.replica(flags)
        self.redis.end_recovery()

    async def replica(self, flags="", declare=True):
        roles = {"--prefill": self.prefillers, "--decode": self.decoders, "--mixed": self.mixed}
        declared = [f"{role} {each.url}" for role, group in roles.items() for each in group]
        line = " ".join(
            [QUICK, "--redis-url", self.redis.url, *(declared if declare else []), flags]
        )
        served = Served()
        served.replica = Replica(read_settings(line.split(), {}))
        served.scheduler = served.replica.scheduler
        self._served.append(served)
        self.replicas.append(await served.serve(Server(served.replica)))
        await until(lambda: served.replica.readiness.has_probed)
        return served

    def share_faults(self, engines):
        """Returns an engine whose faults strike whichever of them is chosen."""
        for engine in engines:
            engine.engine.faults = engines[0].engine.faults
        return engines[0]

    def later(self, work):
        self._tasks.append(asyncio.ensure_future(work))
        return self._tasks[-1]

    async def get(self, path, at=0, **options):
        return await self.http.get(self.replicas[at].url + path, **options)

    async def post(self, path, body=None, at=0, **options):
        return await self.http.post(self.replicas[at].url + path, json=body, **options)

    async def ask(self, body, at=0, **options):
        return await self.post(path_of(body), body, at, **options)

    async def apply(self, config):
        """Returns its version, once every replica has it."""
        reply = await self.http.put(self.replicas[0].url + "/config", json=config)
        assert reply.is_success, reply.text
        views, version = [each.scheduler.view for each in self.replicas], reply.json()["version"]
        await until(lambda: all(view.applied.version == version for view in views))
        return version

    async def hold(self, at=0, **fields):
        """Opens a stream that lasts until its task is cancelled. Returns the task and backend."""
        opened = asyncio.get_running_loop().create_future()

        async def read_for_ever():
            body = chat(stream=True, max_tokens=100000, ignore_eos=True, **fields)
            url = self.replicas[at].url + path_of(body)
            async with self.http.stream("POST", url, json=body) as response:
                opened.set_result(response.headers.get("x-decode-backend"))
                async for _ in response.aiter_raw():
                    pass

        task = self.later(read_for_ever())
        address = await opened
        assert address
        # Redis runs a replica's calls in order, so this one follows the stream's own.
        await self.replicas[at].scheduler.heartbeat.refresh()
        return task, address

    async def idle(self):
        await until(self.redis.is_idle)
