"""The longest time for which one script holds Redis up, when a large fleet heals or changes."""

import asyncio
import tempfile
from pathlib import Path

from proxy.core.address import parse_address
from proxy.core.placement import TenantTerms
from proxy.store.endpoint import RedisUnavailable
from tests.bench.options import add_number, add_rounds
from tests.bench.report import in_rounds, print_results
from tests.support.discoverer import Discoverer, pod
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


async def _start_with_adapters(server, backends, adapters):
    replica = await _start(server, backends)
    models = ("m", *(f"lora-{number}" for number in range(adapters)))
    for address in replica.view.backends:
        await replica.membership.report_health(address, None, models)
    await replica.heartbeat.beat()
    return replica


async def _join_after_a_flush(server, backends, adapters=0):
    replica = await _start_with_adapters(server, backends, adapters)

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


async def _release_among_tenants(server, tenants):
    replica = await _start(server, 4, "--max-inflight 1")
    running = [await replica.reserve(**timed(0)) for _ in range(2)]
    terms = {"scope": "0", "tokens": 1, "work": 1, "share": 1, "priority": 0}
    avoided = [running[0].decode.backend]
    asking = [
        asyncio.create_task(replica.reserve(**timed(0, tenant=tenant, avoided=avoided)))
        for tenant in (TenantTerms(name=f"t{number}", **terms) for number in range(tenants))
    ]
    await settle()

    async def release():
        for lease in running:
            lease.release()
        await replica.sweep()
        await replica.ledger.collect()
        await settle()
        assert sum(each.done() for each in asking) == 1
        for task in asking:
            task.cancel()
        await asyncio.gather(*asking, return_exceptions=True)

    return release


async def _reap(server, leases):
    dead, other = [await _start(server, 100, name=name) for name in "ab"]
    for _ in range(leases):
        await dead.reserve(**timed(0))

    async def heal():
        dead.expire()
        while not other.heartbeat.reclaimed:
            await other.sweep()

    return heal


async def _command_all(server, backends, adapters=0):
    replica = await _start_with_adapters(server, backends, adapters)
    backends, membership = list(replica.view.backends.values()), replica.membership
    decoders = [parse_address(each.address) for each in backends if each.role == "decode"]

    async def command():
        await replica.fall_asleep()
        await replica.wake_up()
        await membership.drain({each.name for each in decoders[1:]}, timeout=0)
        await membership.drain(set(replica.view.backends), force=True, timeout=0)
        await replica.sweep()
        await membership.remove(set(replica.view.backends))
        await membership.add("decode", [parse_address(each.address) for each in backends], 3600)

    return command


async def _change_the_config(server, backends, adapters=0):
    await _start_with_adapters(server, backends, adapters)
    return Stepped(server, "b", "--policy least-requests --pair-by-group").join


async def _list_pods(server, count):
    replica = await Discoverer(server, "a").start()
    pods = [pod(f"pod-{number}", f"pod-{number}:1") for number in range(count)]

    async def come_and_go():
        await replica.report(1, *pods)
        await replica.sweep()
        await replica.report(2, *pods[1:])
        await replica.report(3)

    return come_and_go


CASES = {
    "A join after a flush, with 1,000 backends": (_join_after_a_flush, 1000),
    "The same with 200 backends of 200 adapters": (_join_after_a_flush, 200, 200),
    "A resync and a join with 10,000 waiters": (_resync_with_waiters, 10_000),
    "Releases while 1,000 tenants wait and avoid one backend": (_release_among_tenants, 1000),
    "Reclaiming a replica with 5,000 leases": (_reap, 5000),
    "1,000 backends sleep, wake, drain, leave and are added": (_command_all, 1000),
    "The same commands on 200 backends of 200 adapters": (_command_all, 200, 200),
    "1,000 pods are listed, and then end": (_list_pods, 1000),
    "Another policy and pairing, for 1,000 backends": (_change_the_config, 1000),
    "The same change for 200 backends of 200 adapters": (_change_the_config, 200, 200),
}
