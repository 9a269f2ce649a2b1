"""The scripts' rules for who is in the fleet, one named history each."""

import pytest

from proxy.core.address import parse_address
from proxy.fleet.membership import Refused
from tests.support.stepped import Stepped, dump, losing_writes

FLAGS = "--decode d1:1 d2:1"
D1, D2, D3 = "d1:1", "d2:1", "d3:1"


@pytest.fixture
async def a(any_redis):
    replica = await Stepped(any_redis, "a", FLAGS).start()
    await replica.sweep()
    return replica


@pytest.fixture
async def b(any_redis, a):
    return await Stepped(any_redis, "b", FLAGS).start()


async def add(replica, address, role="decode", wait=3600):
    await replica.membership.add(role, [parse_address(address)], wait)


async def add_healthy(replica, address):
    await add(replica, address)
    await replica.membership.report_health(address, None, ("m",))
    await replica.heartbeat.beat()


async def lease_on(replica, address):
    lease = await replica.reserve("whole", avoided=list(replica.view.backends.keys() - {address}))
    assert lease.decode.backend == address
    return lease


async def test_a_removed_backend_leaves_with_its_own_last_lease(any_redis, a, b):
    first, second = await lease_on(a, D1), await lease_on(b, D1)
    await lease_on(a, D2)
    await a.membership.remove({D1})
    first.release()
    assert (any_redis.state(D1), any_redis.load()[D1]) == ("tainted", 110)
    second.release()
    assert any_redis.load() == {D2: 110}


async def test_adding_cancels_a_removal_and_keeps_the_load(any_redis, a):
    lease = await lease_on(a, D1)
    await a.membership.remove({D1})
    await add(a, D1)
    assert (any_redis.state(D1), any_redis.load()[D1]) == ("serving", 110)
    lease.release()
    assert any_redis.load() == {D1: 0, D2: 0}


async def test_a_starting_replica_does_not_bring_back_a_removed_backend(any_redis, a):
    await a.membership.remove({D1})
    await Stepped(any_redis, "new", FLAGS).start()
    assert set(any_redis.load()) == {D2}
    await add_healthy(a, D1)
    assert any_redis.state(D1) == "serving"


async def test_a_rolling_restart_with_new_flags_changes_the_fleet(any_redis, a):
    await add_healthy(a, "added:1")
    await a.membership.remove({D2})
    new = await Stepped(any_redis, "new", f"--decode {D3}").start()
    lease = await new.reserve("whole", avoided=[D3, "added:1"])
    await new.sweep()
    assert any_redis.state(D1) == "serving"

    await a.heartbeat.leave()
    await new.sweep()
    assert (any_redis.state(D1), any_redis.state(D2)) == ("tainted", None)
    lease.release()
    assert set(any_redis.load()) == {D3, "added:1"}


async def test_new_flags_can_give_an_address_another_role(any_redis, a):
    lease = await lease_on(a, D1)
    await Stepped(any_redis, "new", f"--prefill {D1}").start()
    assert any_redis.client.zscore("pd:load:prefill", D1) == 110
    lease.release()
    assert any_redis.load() == {D1: 0, D2: 0}


async def test_a_drain_outlasts_probes_adds_and_a_restart_of_every_replica(any_redis, a):
    lease = await lease_on(a, D1)
    await a.membership.drain({D1}, "new driver")
    assert any_redis.state(D1) == "draining"
    lease.release()
    for problem in ("cannot be reached", None):
        await a.membership.report_health(D1, problem)
    await add(a, D1)
    await a.heartbeat.leave()
    new = await Stepped(any_redis, "new", FLAGS).start()
    await new.sweep()
    assert (new.view.backends[D1].state, new.view.backends[D1].reason) == ("drained", "new driver")
    await new.membership.undrain({D1})
    assert any_redis.state(D1) == "serving"


async def test_draining_the_last_of_a_role_needs_force(any_redis, a):
    with pytest.raises(Refused, match="force"):
        await a.membership.drain({D1, D2})
    assert (any_redis.state(D1), any_redis.state(D2)) == ("serving", "serving")
    await a.membership.drain({D1, D2}, force=True)
    assert await a.reserve() is None


async def test_a_refused_change_changes_nothing(any_redis, a):
    before = dump(any_redis.client)
    with pytest.raises(Refused, match="registered as decode"):
        await a.membership.add("prefill", [parse_address(D3), parse_address(D1)], 60)
    with pytest.raises(Refused, match="not prefill"):
        await a.membership.remove({D1}, "prefill")
    with pytest.raises(Refused, match="not registered"):
        await a.membership.drain({D1, D3})
    assert dump(any_redis.client) == before


async def test_a_backend_is_down_only_when_no_replica_reaches_it(any_redis, a, b):
    await a.membership.report_health(D1, "cannot be reached")
    assert any_redis.state(D1) == "serving"
    await b.membership.report_health(D1, "cannot be reached")
    assert any_redis.state(D1) == "down"
    await b.membership.report_health(D1, None)
    assert any_redis.state(D1) == "serving"

    await a.heartbeat.leave()
    await b.membership.report_health(D1, None)
    await b.heartbeat.beat()
    assert b.view.backends[D1].failing == {}


async def test_only_an_added_backend_is_dropped_for_never_answering(any_redis):
    a = Stepped(any_redis, "a", FLAGS)
    await a.join()
    await a.sweep()
    await add(a, D3, wait=0)
    await add(a, "patient:1")
    for address in (D1, D3, "patient:1"):
        await a.membership.report_health(address, "cannot be reached")
    assert set(any_redis.load()) == {D1, D2, "patient:1"}


async def test_nothing_is_concluded_from_silence_until_the_window_has_passed(any_redis, a, b):
    await lease_on(b, D1)
    lease = await lease_on(a, D2)
    await a.membership.remove({D2})
    b.expire()
    any_redis.client.hset("pd:meta", mapping={"silent_after": 0, "sweep_after": 0})

    lease.release()
    await a.heartbeat.beat()
    assert any_redis.load() == {D1: 110, D2: 0}
    await a.sweep()
    assert any_redis.load() == {D1: 0}


@pytest.mark.parametrize("first", ["a new replica", "the informed", "the stale"])
async def test_a_flush_loses_no_command_whoever_returns_first(any_redis, a, b, first):
    await add_healthy(a, "gone:1")
    await b.heartbeat.beat()
    await a.membership.remove({"gone:1", D1})
    await add_healthy(a, D3)
    await a.membership.drain({D2})
    await lease_on(a, D3)

    any_redis.client.flushall()
    new = Stepped(any_redis, "new", FLAGS)
    order = {"a new replica": (new, b, a), "the informed": (a, new, b), "the stale": (b, a, new)}
    for replica in order[first]:
        await replica.join()
    await b.sweep()

    assert any_redis.load() == {D2: 0, D3: 110}
    states = {address: backend.state for address, backend in b.view.backends.items()}
    assert states == {D2: "drained", D3: "serving"}


async def test_a_failover_that_lost_writes_is_healed(any_redis, a, b):
    await add_healthy(a, "gone:1")
    finished = await lease_on(a, D1)
    with losing_writes(any_redis.client):
        finished.release()
        await a.membership.remove({"gone:1"})
        await add_healthy(a, D3)
        await lease_on(a, D3)
        await a.membership.drain({D2})
    await b.join()
    await b.membership.report_health(D1, None, ("moves the version on",))
    await a.join()
    await a.sweep()
    assert any_redis.load() == {D1: 0, D2: 0, D3: 110}
    assert any_redis.state(D2) == "drained"


async def test_a_replica_taken_for_dead_brings_back_its_load_but_no_removed_backend(
    any_redis, a, b
):
    await add_healthy(a, D3)
    await b.heartbeat.beat()
    on_removed = await lease_on(b, D3)
    await lease_on(b, D1)
    b.expire()
    await a.membership.remove({D3})
    await a.sweep()
    assert any_redis.load() == {D1: 0, D2: 0}

    await b.join()
    assert any_redis.load() == {D1: 110, D2: 0}
    await add_healthy(a, D3)
    on_removed.release()
    assert any_redis.load() == {D1: 110, D2: 0, D3: 0}


async def test_a_heartbeat_brings_a_view_up_to_date_without_any_event(a, b):
    await add_healthy(a, D3)
    await b.heartbeat.beat()
    assert b.view.backends[D3].state == "serving"
    await a.membership.remove({D3})
    await b.heartbeat.beat()
    assert set(b.view.backends) == {D1, D2}


async def test_nothing_is_left_of_replicas_and_backends_that_are_gone(any_redis, a):
    before = set(any_redis.client.keys())
    other = await Stepped(any_redis, "other", f"--mixed {D3}").start()
    await other.reserve()
    other.expire()
    await a.sweep()
    assert set(any_redis.client.keys()) == before
    assert any_redis.client.hkeys("pd:generations") == ["a"]


async def test_joining_keeps_what_probes_found_during_the_outage(any_redis, a):
    await a.membership.report_health(D1, "cannot be reached")
    await a.heartbeat.beat()
    a.link.close()
    await a.membership.report_health(D1, None, ("m",))
    await a.join()
    assert any_redis.state(D1) == "serving"


async def test_a_drain_is_overdue_once_its_timeout_has_passed_and_until_it_ends(a):
    await a.membership.drain({D1}, timeout=3600)
    await a.sweep()
    assert a.view.overdue == set()
    await a.membership.drain({D1}, timeout=0)
    await a.sweep()
    assert a.view.overdue == {D1}
    await a.membership.undrain({D1})
    await a.membership.drain({D1})
    await a.sweep()
    assert a.view.overdue == set()
