"""Caps and the queue: in the scripts and, where they apply, without Redis."""

import asyncio
import itertools
import json
import random

import pytest

from proxy.core.address import parse_address
from proxy.core.placement import QueueFull
from proxy.fleet.membership import Refused
from proxy.store.endpoint import RedisUnavailable
from tests.support.basics import until
from tests.support.stepped import Stepped

ONE_SLOT = "--decode d1:1 --max-inflight 1"


@pytest.fixture
async def start(any_redis):
    replicas, tasks = [], []

    async def start(flags, count=1):
        for number in range(count):
            replicas.append(await Stepped(any_redis, f"r{number}", flags).start())
        for replica in replicas:
            await replica.sweep()
        return replicas if count > 1 else replicas[0]

    async def wait(replica, plan="whole", **fields):
        tasks.append(asyncio.create_task(replica.reserve(plan, **fields)))
        await asyncio.sleep(0)
        return tasks[-1]

    async def settle():
        for _ in range(3):
            for replica in replicas:
                if replica.link.is_open:
                    await replica.ledger.collect()
            await asyncio.sleep(0)

    start.wait, start.settle = wait, settle
    yield start
    for task in tasks:
        task.cancel()


async def served_in_order(start, first, waiting):
    order, lease = [], first
    while waiting:
        lease.release()
        await start.settle()
        [name] = [name for name, task in waiting.items() if task.done()]
        order.append(name)
        lease = waiting.pop(name).result()
    return order


@pytest.mark.parametrize("has_redis", [True, False])
async def test_the_order_is_continuations_then_priority_then_arrival(start, has_redis):
    replicas = await start(ONE_SLOT, 2)
    if not has_redis:
        replicas[0].link.close()
        replicas = [replicas[0]] * 2
    first = await replicas[0].reserve("whole")
    requests = {
        "late": {"priority": 5},
        "usual": {},
        "usual, and later": {},
        "urgent": {"priority": -1},
        "continuation": {"priority": 9, "is_resumed": True},
    }
    waiting = {
        name: await start.wait(replicas[number % 2], **fields)
        for number, (name, fields) in enumerate(requests.items())
    }
    order = await served_in_order(start, first, waiting)
    assert order == ["continuation", "urgent", "usual", "usual, and later", "late"]


@pytest.mark.parametrize("has_redis", [True, False])
async def test_a_full_model_does_not_hold_up_another(start, has_redis):
    replica = await start("--decode d1:1 d2:1 --max-inflight 1")
    await replica.membership.report_health("d2:1", None, ("other",))
    await replica.heartbeat.beat()
    if not has_redis:
        replica.link.close()
    await replica.reserve("whole", model="m")
    blocked = await start.wait(replica, model="m", priority=-5)
    running = await replica.reserve("whole", model="other")
    next_up = await start.wait(replica, model="other")
    running.release()
    await start.settle()
    assert (next_up.done(), blocked.done()) == (True, False)


@pytest.mark.parametrize("has_redis", [True, False])
async def test_a_full_queue_refuses_all_but_continuations(start, has_redis):
    replica = await start(f"{ONE_SLOT} --queue-size 1")
    if not has_redis:
        replica.link.close()
    await replica.reserve("whole")
    await start.wait(replica)
    with pytest.raises(QueueFull):
        await replica.reserve("whole")
    assert not (await start.wait(replica, is_resumed=True)).done()


@pytest.mark.parametrize("has_redis", [True, False])
async def test_a_prefill_gives_up_its_slot_when_it_is_done(start, has_redis):
    replica = await start("--prefill p1:1 --decode d1:1 --max-prefill-inflight 1")
    if not has_redis:
        replica.link.close()
    first = await replica.reserve()
    second = await start.wait(replica, "split")
    assert not second.done()
    first.reduce("prefill", 3)
    await start.settle()
    assert second.result().prefill.backend == "p1:1"


@pytest.mark.parametrize("has_redis", [True, False])
async def test_a_request_waits_rather_than_use_a_backend_that_it_avoids(start, has_redis):
    replica = await start("--decode d1:1 d2:1 --max-inflight 1")
    if not has_redis:
        replica.link.close()
    await replica.reserve("whole", avoided=["d2:1"])
    assert not (await start.wait(replica, avoided=["d2:1"])).done()
    assert (await replica.reserve("whole")).decode.backend == "d2:1"


async def test_a_finished_prefill_never_waits(start):
    replica = await start(ONE_SLOT)
    await replica.reserve("whole")
    assert await replica.reserve("decode") is None


async def test_a_waiter_that_leaves_or_dies_leaves_nothing(start, any_redis):
    a, b = await start(ONE_SLOT, 2)
    lease = await a.reserve("whole")
    leaving, _, staying = await start.wait(a), await start.wait(b), await start.wait(a)
    leaving.cancel()
    b.expire()
    b.link.close()
    await asyncio.sleep(0)
    await a.sweep()
    assert any_redis.client.zcard("pd:queue") == 1
    lease.release()
    await start.settle()
    staying.result().release()
    assert any_redis.is_idle()


async def test_a_new_backend_takes_waiters(start):
    replica = await start(ONE_SLOT)
    await replica.reserve("whole")
    waiting = await start.wait(replica)
    await replica.membership.add("decode", [parse_address("d2:1")], 60)
    await replica.membership.report_health("d2:1", None, ("m",))
    await replica.heartbeat.beat()
    await start.settle()
    assert waiting.result().decode.backend == "d2:1"


async def test_after_a_flush_nothing_is_granted_until_all_leases_may_be_back(start, any_redis):
    a, b = await start(ONE_SLOT, 2)
    lease = await b.reserve("whole")
    first, second = await start.wait(a), await start.wait(a)
    any_redis.client.flushall()
    await a.join()
    await start.wait(a, priority=1)
    await b.join()
    await a.sweep()
    await start.settle()
    assert not first.done()
    assert await served_in_order(start, lease, {"second": second, "first": first}) == [
        "first",
        "second",
    ]


async def test_without_redis_each_replica_keeps_to_its_share(start):
    a, _, _ = await start("--decode d1:1 --max-inflight 7", 3)
    a.link.close()
    assert [(await start.wait(a)).done() for _ in range(3)] == [True, True, False]


async def test_more_waiters_than_one_script_admits_are_all_served(start):
    replica = await start("--decode d1:1")
    await replica.fall_asleep()
    waiting = [await start.wait(replica) for _ in range(700)]
    await replica.wake_up()
    await start.settle()
    assert all(task.done() for task in waiting)


async def test_racing_first_turns_of_a_session_get_one_backend_even_from_the_queue(start):
    a, b = await start("--decode d1:1 d2:1 --max-inflight 1", 2)
    running = [await a.reserve("whole"), await a.reserve("whole")]
    turns = [await start.wait(each, session="s") for each in (a, b)]
    for lease in running:
        lease.release()
    await start.settle()
    assert not turns[1].done()
    assert (await b.reserve("whole")).decode.backend != turns[0].result().decode.backend
    turns[0].result().release()
    await start.settle()
    assert turns[1].result().decode.backend == turns[0].result().decode.backend


async def test_the_fleet_follows_the_rules_of_the_replica_that_started_last(start, any_redis):
    old = await start(ONE_SLOT)
    await old.reserve("whole")
    waiting = await start.wait(old)
    new = await Stepped(any_redis, "new", "--decode d1:1 --max-inflight 2").start()
    await old.join()
    await start.settle()
    assert waiting.done()

    await new.heartbeat.leave()
    await old.sweep()
    waiting.result().release()
    assert not (await start.wait(old)).done()


async def test_a_newcomer_does_not_take_a_slot_that_a_failed_request_left(start):
    replica = await start(ONE_SLOT)
    failed = await replica.reserve("whole")
    session = await start.wait(replica, wanted={"decode": "d1:1"})
    failed.release(will_return=True)
    newcomer = await start.wait(replica)
    await start.settle()
    assert (session.done(), newcomer.done()) == (True, False)


@pytest.mark.parametrize("has_redis", [True, False])
async def test_a_waiter_uses_a_backend_that_was_cleared_meanwhile(start, has_redis):
    replica = await start("--decode d1:1 d2:1 --max-inflight 1")
    if not has_redis:
        replica.link.close()
    await replica.reserve("whole", avoided=["d2:1"])
    waiting = await start.wait(replica, avoided=["d2:1"])
    replica.ledger.stop_avoiding("d2:1")
    await start.settle()
    assert waiting.result().decode.backend == "d2:1"


def fleet_of(size):
    prefillers, decoders = ([f"{role}{number}:1" for number in range(size)] for role in "pd")
    return prefillers, decoders, f"--prefill {','.join(prefillers)} --decode {','.join(decoders)}"


def count_commands(server):
    return sum(each["calls"] for each in server.client.info("commandstats").values())


@pytest.mark.parametrize("cap", ["--max-inflight", "--max-prefill-inflight"])
async def test_a_release_looks_only_at_those_who_await_it(start, any_redis, cap):
    prefillers, decoders, flags = fleet_of(16)
    replica = await start(f"{flags} --mixed m:1 {cap} 1")
    await replica.membership.report_health("m:1", None, ("other",))
    pairs = zip(prefillers, decoders, strict=True)
    held = [await replica.reserve(model="m", pinned={"prefill": p, "decode": d}) for p, d in pairs]
    sessions = [
        await start.wait(replica, "split", model="m", wanted={"prefill": p, "decode": d})
        for p, d in itertools.product(prefillers, decoders)
    ]
    assert (await start.wait(replica, model="other")).done()
    before = count_commands(any_redis)
    held[3].release()
    assert count_commands(any_redis) - before < 100
    await start.settle()
    assert sum(task.done() for task in sessions) == 1


@pytest.mark.parametrize("seed", range(4))
async def test_no_release_leaves_a_waiter_that_could_be_served(start, any_redis, seed):
    """Many steps to a script, as the real link sends them."""
    rng, ids, live = random.Random(seed), itertools.count(1), []
    prefillers, decoders, flags = fleet_of(3)
    flags += " --max-inflight 2 --max-prefill-inflight 1"
    paired = " --pair-by-group --group p0:1=a d0:1=a d1:1=a"
    replica = await start(flags + ["", paired, " --mixed m:1", ""][seed])

    def run(script, given):
        return replica.link.run((script, replica.link.generation, json.dumps(given)))

    def fields():
        options = {
            "session": str(rng.randrange(6)),
            "avoided": [rng.choice(decoders)],
            "pinned": {"prefill": rng.choice(prefillers)},
            "model": "m",
        }
        plain = {
            "plan": rng.choice(["split", "split", "whole"]),
            "prefill_load": 9,
            "decode_load": 9,
        }
        return plain | {name: value for name, value in options.items() if rng.random() < 0.3}

    def step():
        if len(live) < rng.randrange(1, 25):
            live.append(str(next(ids)))
            return {"step": "reserve", "id": live[-1], "request": fields()}
        if rng.random() < 0.5:
            return {"step": "reduce", "id": rng.choice(live), "leg": "prefill", "load": 3}
        return {"step": "release", "id": live.pop(rng.randrange(len(live)))}

    longest = 0
    for _ in range(200):
        run("requests", [step() for _ in range(rng.randint(1, 8))])
        run("collect", {})
        queued = any_redis.client.zcard("pd:queue")
        longest = max(longest, queued)
        run("wake", {"addresses": [], "opens": True})  # which looks at every lane
        assert any_redis.client.zcard("pd:queue") == queued
        charges = [each for lease in replica.stored_leases().values() for each in lease.values()]
        for address, load in any_redis.load().items():
            own = [each for each in charges if each["backend"] == address]
            assert sum(each["load"] for each in own) == load
            assert sum("is_holding" not in each for each in own) <= (1 if address[0] == "p" else 2)
    assert longest > 3


async def test_a_backend_may_leave_with_the_release_that_admits_others(start, any_redis):
    replica = await start("--prefill p1:1 --decode d1:1 --max-inflight 1")
    await replica.membership.add("prefill", [parse_address("p2:1")], 60)
    await replica.membership.report_health("p2:1", None, ("m",))
    last = await replica.reserve(pinned={"prefill": "p2:1"})
    await replica.membership.remove({"p2:1"})
    waiting = {name: await start.wait(replica, "split") for name in ("first", "second")}
    assert await served_in_order(start, last, waiting) == ["first", "second"]
    assert any_redis.load() == {"p1:1": 10, "d1:1": 100}


async def test_a_sleep_waits_for_a_continuation_in_the_queue(start, any_redis):
    replica = await start(ONE_SLOT)
    running = await replica.reserve("whole")
    continuation = await start.wait(replica, is_resumed=True)
    sleeping = asyncio.create_task(replica.fall_asleep())
    await until(lambda: any_redis.client.hget("pd:meta", "gate"))
    newcomer = await start.wait(replica)
    running.release()
    await start.settle()
    assert not sleeping.done()
    continuation.result().release()
    await sleeping
    assert not newcomer.done()


async def test_only_a_waiting_sleep_is_overtaken(start, any_redis):
    replica = await start(ONE_SLOT)
    await replica.reserve("whole")
    sleeping = asyncio.create_task(replica.fall_asleep())
    await until(lambda: any_redis.client.hget("pd:meta", "gate"))
    async with replica.gatekeeper.locked(is_urgent=True):
        assert not await replica.link.call("lock_gate", token="urgent-other", ttl=1000)
        with pytest.raises(Refused, match="lost its turn"):
            await replica.gatekeeper.wake("urgent-other", set(), opens=True)
        with pytest.raises(Refused):
            await sleeping


async def test_an_error_in_a_step_leaves_the_others_and_their_load(start, any_redis):
    replica = await start("--decode d1:1")
    fields = {"plan": "whole", "prefill_load": 1, "decode_load": 9}
    steps = [
        {"step": "reserve", "id": "1", "request": fields},
        {"step": "reserve", "id": "2", "request": fields | {"decode_load": "much"}},
        {"step": "reserve", "id": "3", "request": fields},
    ]
    _, failed, _ = replica.link.run(("requests", replica.link.generation, json.dumps(steps)))
    assert failed[0] == "error"
    assert (any_redis.load(), set(replica.stored_leases())) == ({"d1:1": 20}, {"1", "3"})
    await replica.join()
    assert any_redis.is_idle()


async def test_a_failed_reconnection_leaves_the_replicas_own_queue_alone(start):
    replica = await start(ONE_SLOT)
    replica.link.close()
    running, waiting = await replica.reserve("whole"), await start.wait(replica)
    ids = set(replica.ledger.waiters)
    replica.heartbeat.go_degraded(RedisUnavailable("it is still away"))
    await start.settle()
    assert set(replica.ledger.waiters) == ids
    running.release()
    assert await waiting
