"""What is too much for one script takes several, with the same result."""

import asyncio

from tests.support.line import settle
from tests.support.stepped import Stepped

DECODERS = " ".join(f"d{number}:1" for number in range(250))


def count_scripts(server):
    return server.client.info("commandstats")["cmdstat_evalsha"]["calls"]


async def test_a_large_fleet_and_its_leases_come_back_after_a_flush(any_redis):
    replica = await Stepped(any_redis, "a", f"--decode {DECODERS}").start()
    await replica.sweep()
    await replica.membership.drain({"d7:1"})
    for _ in range(700):
        await replica.reserve("whole")
    load, backends = any_redis.load(), replica.view.backends
    any_redis.client.flushall()
    before = count_scripts(any_redis)
    await replica.join()
    assert count_scripts(any_redis) - before > 10
    await replica.sweep()
    assert (any_redis.load(), replica.view.backends) == (load, backends)
    assert len((await replica.membership.snapshot()).backends) == 250


async def test_a_dead_replica_with_much_is_reclaimed_in_steps(any_redis):
    flags = "--decode d1:1 --max-inflight 700"
    dead, other = [await Stepped(any_redis, name, flags).start() for name in "ab"]
    await other.sweep()
    asking = [asyncio.create_task(dead.reserve("whole")) for _ in range(1100)]
    await settle()
    assert any_redis.client.zcard("pd:queue") == 400
    dead.expire()
    await other.sweep()
    assert not any_redis.is_idle()
    for _ in range(3):
        await other.heartbeat.beat()
    assert any_redis.is_idle()
    assert (other.view.replicas, other.heartbeat.reclaimed) == (["b"], 1)
    for task in asking:
        task.cancel()
