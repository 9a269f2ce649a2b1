"""A replica's real ledger, heartbeat and view, with a link that the test works by hand."""

import asyncio
import contextlib
import json
from collections import deque

import msgspec
import redis

from proxy.config.settings import read_settings
from proxy.core.placement import SchedulingRequest
from proxy.fleet.gatekeeper import Gatekeeper
from proxy.fleet.membership import Membership
from proxy.scheduler.ledger import Ledger
from proxy.scheduler.outliers import Outliers
from proxy.scheduler.weights import Weights
from proxy.store.endpoint import RedisUnavailable
from proxy.store.heartbeat import Heartbeat
from proxy.store.scripts import read_scripts
from proxy.store.view import View

SCRIPTS = read_scripts()


class SteppedLink:
    """Calls wait in `queue` until `step` runs them on a real server."""

    endpoint = "the test's Redis"

    def __init__(self, client, replica):
        self.client, self.replica = client, replica
        self.generation, self.is_open, self.is_automatic = 0, False, True
        self.queue, self.abandoned = deque(), []

    def open(self):
        self.close()
        self.generation, self.is_open = self.generation + 1, True

    def close(self, problem=None):
        self.is_open = False
        while self.queue:
            command, reply = self.queue.popleft()
            self.abandoned.append(command)
            _settle(reply, RedisUnavailable("closed"))

    def call(self, script, /, **arguments):
        reply = asyncio.get_running_loop().create_future()
        self._queue(script, arguments, reply)
        return reply

    def send(self, script, /, **arguments):
        self._queue(script, arguments, None)

    def step(self):
        command, reply = self.queue.popleft()
        try:
            _settle(reply, self.run(command))
        except RedisUnavailable as refusal:
            _settle(reply, refusal)
            self.close()
        return command

    def run(self, command):
        script, generation, arguments = command
        if script not in SCRIPTS:
            return self.run(("requests", generation, b"[%s]" % arguments))[0]
        try:
            return self.client.register_script(SCRIPTS[script].source)(
                args=("pd", self.replica, generation, arguments)
            )
        except redis.ResponseError as error:
            if "FENCED" not in str(error):
                raise
            raise RedisUnavailable(str(error)) from None

    def _queue(self, script, arguments, reply):
        if not self.is_open:
            return _settle(reply, RedisUnavailable("closed"))
        if not isinstance(script, str):
            script, arguments = type(script).__name__.lower(), msgspec.to_builtins(script)
        given = {name: value for name, value in arguments.items() if value is not None}
        self.queue.append(((script, self.generation, msgspec.json.encode(given)), reply))
        return self.step() if self.is_automatic else None


def _settle(reply, result):
    if reply and not reply.done():
        (reply.set_exception if isinstance(result, Exception) else reply.set_result)(result)


class Stepped:
    def __init__(self, server, name, flags=""):
        # No time passes by itself: the test ends a heartbeat or a recovery window when it likes.
        settings = read_settings(["--replica-ttl", "1h", *flags.split()], {})
        self.name, self.server = name, server
        self.link = SteppedLink(server.client, name)
        self.view = View(settings)
        self.weights = Weights(self.view)
        self.ledger = Ledger(self.link, self.view)
        self.heartbeat = Heartbeat(self.link, self.ledger, self.view, settings)
        self.gatekeeper = Gatekeeper(self.link, self.heartbeat, self.view, settings.replica_ttl)
        self.membership = Membership(
            self.link, self.heartbeat, self.ledger, self.view, Outliers({})
        )

    async def join(self):
        self.link.open()
        await self.heartbeat.join()

    async def start(self):
        """Joins, and finds every backend healthy."""
        await self.join()
        for address in list(self.view.backends):
            await self.membership.report_health(address, None, ("m",))
        await self.heartbeat.beat()
        return self

    async def sweep(self):
        """A heartbeat after any recovery window has passed."""
        self.server.client.hset("pd:meta", mapping={"recovering_until": 0, "sweep_after": 0})
        await self.heartbeat.beat()

    def request(self, plan="split", **fields):
        loads = {"tokens": 0, "prefill_load": 10, "decode_load": 100, "alone": True}
        return SchedulingRequest(plan=plan, **(loads | fields))

    async def reserve(self, plan="split", **fields):
        return await self.ledger.reserve(self.request(plan, **fields))

    async def fall_asleep(self):
        async with self.gatekeeper.locked(is_urgent=False) as token:
            await self.gatekeeper.close(token, "wait", clears_cache=True)

    async def wake_up(self):
        async with self.gatekeeper.locked(is_urgent=True) as token:
            await self.gatekeeper.wake(token, set(self.view.backends), opens=True)

    def expire(self):
        self.server.client.delete(f"pd:replica:{self.name}")

    def stored_leases(self):
        stored = self.server.client.hgetall(f"pd:leases:{self.name}")
        return {lease_id: json.loads(lease) for lease_id, lease in stored.items()}


def dump(client):
    return {key: client.dump(key) for key in client.scan_iter(count=1000)}


@contextlib.contextmanager
def losing_writes(client):
    """As a failover does: what the block wrote is gone afterwards."""
    before = dump(client)
    yield
    client.flushall()
    for key, value in before.items():
        client.restore(key, 0, value)
