"""Tenants in the queue, on the real scripts."""

import pytest

from proxy.core.placement import QueueFull, Settle, TenantTerms
from tests.support.line import LONG, timed


def of(name, work=100, share=1, priority=0, **terms):
    terms = TenantTerms(
        name=name, scope="0", tokens=1, work=work, share=share, priority=priority, **terms
    )
    return {"tenant": terms}


async def order_of(start_line, *batches):
    """Each batch is a count and a request's fields. Gives the tenants, turn by turn."""
    replica, line = await start_line()
    blocker = await replica.reserve(**timed(LONG))
    for count, fields in batches:
        for _ in range(count):
            await line.add((fields["tenant"].name, len(line.tasks)), LONG, **fields)
    return "".join(name for name, _ in await line.order_after(blocker))


async def test_shares_count_work_and_not_requests(start_line):
    order = await order_of(
        start_line, (20, of("a", share=2)), (20, of("b")), (20, of("c", work=400))
    )
    assert [order[:26].count(name) for name in "abc"] == [16, 8, 2]


async def test_a_tenants_priority_is_strict_and_a_bodys_is_only_its_own(start_line):
    pushy = of("a") | {"priority": -9}
    assert (
        await order_of(start_line, (3, pushy), (3, of("b")), (2, of("c", priority=-1)))
        == "ccababab"
    )


async def test_many_lanes_give_no_more_turns(start_line):
    lanes = [(1, of("a") | {"avoided": [f"gone{number}:1"]}) for number in range(4)]
    assert await order_of(start_line, *lanes, (4, of("b"))) == "abababab"


async def test_idling_earns_nothing_and_a_low_guess_is_made_up_for(start_line):
    replica, line = await start_line()
    lease = await replica.reserve(**timed(LONG))
    for number in range(16):
        await line.add(("a", number), LONG, **of("a"))
    for _ in range(8):
        lease.release()
        (lease,) = (await line.granted()).values()
    for number in range(8):
        await line.add(("b", number), LONG, **of("b"))
    replica.ledger.settle(Settle("a", "0", work=200))
    assert "".join(name for name, _ in await line.order_after(lease))[:8] == "babbbaba"


async def test_a_cap_holds_only_its_own_tenant(start_line):
    replica, line = await start_line()
    for name in ("a1", "a2", "b"):
        await line.add(name, 1, **of(name[0], max_inflight=1))
    leases = await line.granted()
    assert list(leases) == ["a1", "b"]
    leases.pop("a1").release()
    leases |= await line.granted()
    assert list(leases) == ["b", "a2"]
    for lease in leases.values():
        lease.release()
    assert replica.server.client.keys("pd:tenants:*") == ["pd:tenants:time"]


@pytest.mark.parametrize("has_redis", [True, False])
async def test_a_full_queue_turns_away_the_tenant_that_has_most(start_line, has_redis):
    replica, line = await start_line("--mixed m:1 --max-inflight 1 --queue-size 3")
    await replica.reserve()
    if not has_redis:
        replica.link.close("as in an outage")
    for name in ("a1", "a2", "a3", "b1", "a4"):
        await line.add(name, 1, **of(name[0]))
    if has_redis:
        await replica.ledger.collect()
    for name in ("a3", "a4"):
        with pytest.raises(QueueFull):
            await line.tasks.pop(name)
    assert not any(task.done() for task in line.tasks.values())


async def test_a_release_tries_few_of_many_tenants_that_avoid_its_backend(start_line):
    replica, line = await start_line("--decode d1:1 d2:1 --max-inflight 1")
    freed, _ = [await replica.reserve(pinned={"decode": each}) for each in ("d1:1", "d2:1")]
    for number in range(200):
        await line.add(number, 1, avoided=["d1:1"], **of(f"t{number}"))
    before = replica.server.client.info("stats")["total_commands_processed"]
    freed.release()
    assert replica.server.client.info("stats")["total_commands_processed"] - before < 60
    assert not await line.granted()


async def test_more_tenants_at_their_caps_than_one_script_tries_hold_nobody_up(start_line):
    replica, line = await start_line("--decode d1:1")
    for number in range(600):
        await line.add(number, 1, **of(f"t{number // 2}", max_inflight=1))
    running = await line.granted()
    await replica.sweep()
    assert replica.server.client.hexists("pd:meta", "admission_cursor")
    await line.add("other", 1, **of("other"))
    running[0].release()
    assert set(await line.granted()) == {"other", 1}


async def test_idling_earns_nothing_beside_a_tenant_with_sessions(start_line):
    replica, line = await start_line()
    lease = await replica.reserve(**timed(LONG))
    for number in range(14):
        await line.add(("a", number), LONG, session="s", **of("a"))
    for _ in range(10):
        lease.release()
        (lease,) = (await line.granted()).values()
    for number in range(4):
        await line.add(("b", number), LONG, **of("b"))
    assert "".join(name for name, _ in await line.order_after(lease))[:6].count("a") >= 2


async def test_what_nothing_can_serve_does_not_wait_for_its_tenants_cap(start_line):
    replica, _ = await start_line()
    await replica.reserve(**of("a", max_inflight=1))
    assert await replica.reserve(model="unknown", **of("a", max_inflight=1)) is None
