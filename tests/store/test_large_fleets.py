"""What is too much for one script takes several, with the same result."""

import asyncio

from proxy.store.endpoint import RedisUnavailable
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


async def test_between_the_calls_of_a_join_no_load_is_missing_or_counted_twice(any_redis):
    replica = await Stepped(any_redis, "a", "--decode d1:1 --max-inflight 400").start()
    await replica.sweep()
    old = [await replica.reserve("whole") for _ in range(400)]
    waiting = asyncio.create_task(replica.reserve("whole"))
    await settle()
    replica.link.close()
    replica.heartbeat.go_degraded(RedisUnavailable("lost"))
    for lease in old:
        lease.release()
    leases = [await waiting] + [await replica.reserve("whole") for _ in range(349)]

    replica.link.is_automatic = False
    joining = asyncio.create_task(replica.join())
    await settle()
    while replica.link.queue:
        replica.link.step()
        assert any_redis.load()["d1:1"] >= 110 * len(leases)
        assert not (
            replica.stored_leases().keys() - map(str, range(401))
            and any_redis.client.exists("pd:queue")
        )
    await joining
    assert any_redis.load()["d1:1"] == 110 * len(leases)
