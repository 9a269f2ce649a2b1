"""The longest time for which one script holds Redis up, when a large fleet heals."""

import asyncio
import tempfile
from pathlib import Path

from proxy.store.endpoint import RedisUnavailable
from tests.bench.options import add_number, add_rounds
from tests.bench.report import in_rounds, print_results
from tests.support.line import settle, timed
from tests.support.redis_server import RedisServer
from tests.support.stepped import Stepped


def add_options(parser):
    add_number(parser, "--scale", 1, "of every size", float)
    add_rounds(parser, 3)


async def run(options):
    async def measure(name):
        prepare, *sizes = CASES[name]
        with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
            heal = await prepare(server, *(max(1, round(each * options.scale)) for each in sizes))
            server.client.config_set("slowlog-log-slower-than", 100, "slowlog-max-len", 10**5)
            server.client.slowlog_reset()
            await heal()
            log = server.client.slowlog_get(10**5)
        times = [each["duration"] / 1000 for each in log if each["command"].startswith(b"EVALSHA")]
        return {"Longest script, ms": max(times), "All scripts, ms": sum(times)}

    results = await in_rounds(options.rounds, [(name,) for name in CASES], measure)
    print_results(["Case"], results)
    return results


async def _start(server, backends, flags="", name="a"):
    sides = (
        (role, " ".join(f"{role}-{n}:1" for n in range(-(-backends // 2))))
        for role in ("prefill", "decode")
    )
    declared = " ".join(f"--{role} {addresses}" for role, addresses in sides)
    replica = await Stepped(server, name, f"{declared} {flags}").start()
    await replica.sweep()
    return replica


async def _join_after_a_flush(server, backends, adapters=0):
    replica = await _start(server, backends)
    models = ("m", *(f"lora-{number}" for number in range(adapters)))
    for address in replica.view.backends:
        await replica.membership.report_health(address, None, models)
    await replica.heartbeat.beat()

    async def heal():
        server.client.flushall()
        await replica.join()
        await replica.sweep()
        await replica.membership.snapshot()

    return heal


async def _resync_with_waiters(server, waiters):
    replica = await _start(server, 10, "--max-inflight 100 --queue-size 100000")
    asking = [asyncio.create_task(replica.reserve(**timed(0))) for _ in range(500 + waiters)]
    await settle()

    async def heal():
        server.client.hdel("pd:leases:a", "1")
        await replica.heartbeat.beat()
        replica.heartbeat.go_degraded(RedisUnavailable("lost"))
        await replica.join()
        await settle()
        await replica.sweep()
        assert sum(not each.done() for each in asking) == server.client.zcard("pd:queue") == waiters
        for task in asking:
            task.cancel()
        await asyncio.gather(*asking, return_exceptions=True)

    return heal


async def _reap(server, leases):
    dead, other = [await _start(server, 100, name=name) for name in "ab"]
    for _ in range(leases):
        await dead.reserve(**timed(0))

    async def heal():
        dead.expire()
        while not other.heartbeat.reclaimed:
            await other.sweep()

    return heal


CASES = {
    "A join after a flush, with 1,000 backends": (_join_after_a_flush, 1000),
    "The same with 200 backends of 200 adapters": (_join_after_a_flush, 200, 200),
    "A resync and a join with 10,000 waiters": (_resync_with_waiters, 10_000),
    "Reclaiming a replica with 5,000 leases": (_reap, 5000),
}
