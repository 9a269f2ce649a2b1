"""Redis's work does not grow with the fleet, and what is too much for one script takes several."""

import asyncio

from proxy.core.placement import Charge
from proxy.scheduler.speeds import MAX_BACKENDS, Speeds
from proxy.store.endpoint import RedisUnavailable
from tests.support.line import settle, timed
from tests.support.stepped import Stepped

DECODERS = " ".join(f"d{number}:1" for number in range(250))


def count_scripts(server):
    return server.client.info("commandstats")["cmdstat_evalsha"]["calls"]


def addresses(role, count):
    return [f"{role}{number}:1" for number in range(count)]


async def test_a_placement_reads_as_much_in_a_large_fleet_as_in_a_small_one(redis_server):
    async def count_reads(size):
        client, prefillers = redis_server.client, addresses("p", size)
        client.flushall()
        flags = f"--prefill {' '.join(prefillers)} --decode {' '.join(addresses('d', size))}"
        replica = await Stepped(redis_server, "a", flags).start()
        slow = {"slowness": {"count": 5, "observed": 2, "expected": 1}}
        backends = dict.fromkeys(prefillers, slow)
        await replica.link.call("report_speeds", models={}, backends=backends, served=[])
        client.config_resetstat()
        assert await replica.reserve(**timed(500))
        return client.info("commandstats")["cmdstat_hmget"]["calls"]

    assert await count_reads(100) == await count_reads(1)


async def test_the_speeds_of_many_backends_are_reported_in_turn(redis_server):
    prefillers = addresses("p", 2 * MAX_BACKENDS)
    replica = await Stepped(redis_server, "a", f"--prefill {' '.join(prefillers)}").start()
    speeds = Speeds(replica.link, replica.view)

    async def count_after_a_report():
        for address in prefillers:
            speeds.note_prefill("m", Charge(address, "", "prefill", 1, cached=0.5), 100, 0.5, 1)
        await speeds.report()
        return sum(redis_server.client.hexists(f"pd:backend:{a}", "learned") for a in prefillers)

    assert [await count_after_a_report() for _ in range(2)] == [MAX_BACKENDS, len(prefillers)]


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
