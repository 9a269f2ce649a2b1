"""The scripts' rules for discovered pods, one named history each. No API server takes part."""

import random

import pytest

from tests.support.discoverer import Discoverer, pod
from tests.support.stepped import Stepped, dump, losing_writes

X, Y, Z = "10.0.0.1:1", "10.0.0.2:1", "10.0.0.3:1"


@pytest.fixture
async def a(any_redis):
    replica = await Discoverer(any_redis, "a").start()
    await replica.sweep()
    return replica


@pytest.fixture
async def b(any_redis, a):
    return await Discoverer(any_redis, "b").start()


async def test_a_pod_needs_both_readiness_and_a_probe(a):
    await a.report(1, pod("x", X), pod("y", Y, "UNREADY"))
    await a.membership.report_health(Y, None, ("m",))
    assert await a.fleet() == {X: ("x", "waiting"), Y: ("y", "unready")}
    assert await a.reserve("whole") is None
    await a.report(2, pod("x", X), pod("y", Y))
    assert (await a.reserve("whole")).decode.backend == Y


@pytest.mark.parametrize(("old", "new"), [(9, 10), (10**19 + 1, 10**19 + 2)])
async def test_an_older_report_changes_nothing(any_redis, a, b, old, new):
    await a.serve(new, pod("x", X))
    await b.report(old, pod("x", X, "UNREADY"), pod("y", Y))
    await b.report(old)
    assert await b.fleet() == {X: ("x", "serving")}


async def test_a_repeated_report_publishes_nothing(any_redis, a, b):
    await a.serve(1, pod("x", X))
    before = a.view.memory.version
    await b.report(2, pod("x", X))
    await b.report(3, pod("x", X, version=3))
    assert b.view.memory.version == before


async def test_a_cluster_restored_from_a_backup_is_followed(a, b):
    await a.serve(1000, pod("x", X), pod("y", Y))
    await b.report(5, pod("x", X))
    assert len(await b.fleet()) == 2
    await b.report(6, pod("x", X), outdates=b.pods.newest["decode"])
    assert await b.fleet() == {X: ("x", "serving")}
    await a.report(7, pod("x", X, "UNREADY"))
    await b.report(6, pod("x", X), outdates="1000")
    assert await b.fleet() == {X: ("x", "unready")}


async def test_a_drain_survives_unreadiness_and_a_change_of_ip(a):
    await a.serve(1, pod("x", X))
    await a.membership.drain({X}, "new driver", force=True)
    steps = [pod("x", X, "UNREADY"), pod("x", X), pod("x", "", "UNREADY"), pod("x", Y)]
    for version, step in enumerate(steps, 2):
        await a.report(version, step)
        assert await a.fleet() == {step.address or X: ("x", "drained")}
    assert a.view.backends[Y].reason == "new driver"


async def test_an_undrain_does_not_make_an_unready_pod_serve(a):
    await a.serve(1, pod("x", X, "UNREADY"))
    await a.membership.drain({X})
    await a.membership.undrain({X})
    assert await a.fleet() == {X: ("x", "unready")}


async def test_a_removal_holds_for_as_long_as_the_same_pod(any_redis, a, b):
    await a.serve(1, pod("x", X))
    await a.membership.remove({X})
    await b.report(2, pod("x", X, "UNREADY"))
    assert await b.pods.without_backend() == {}
    await b.report(3, pod("x", X))
    assert await b.fleet() == {}
    await b.report(4, pod("next", X))
    assert await b.fleet() == {X: ("next", "waiting")}
    await b.membership.remove({X})
    await b.report(5)
    assert any_redis.state(X) is None


async def test_an_add_ends_a_removal_but_does_not_outlast_the_pod(a):
    await a.serve(1, pod("x", X, "UNREADY"))
    await a.membership.remove({X})
    await a.add(X)
    assert (await a.fleet(), a.view.backends[X].group) == ({X: ("x", "unready")}, "g")
    await a.report(2)
    assert await a.fleet() == {}


@pytest.mark.parametrize("seen_between", [[], [[]], [[pod("old", X, "TERMINATING")]]])
async def test_a_reused_ip_inherits_neither_health_nor_drain_nor_load(any_redis, a, seen_between):
    await a.serve(1, pod("old", X))
    lease = await a.reserve("whole")
    await a.membership.drain({X}, force=True)
    for pods in seen_between:
        await a.report(2, *pods)
    await a.report(3, pod("old", X, "TERMINATING"), pod("new", X, "UNREADY"))
    await a.report(4, pod("old", X, "TERMINATING"), pod("new", X))
    assert (await a.fleet(), any_redis.load()) == ({X: ("new", "waiting")}, {X: 0})
    assert await a.pods.without_backend() == {"old": "Terminating"}
    lease.release()
    assert any_redis.load() == {X: 0}


async def test_an_ip_may_pass_to_another_role_before_its_old_pod_is_seen_to_go(any_redis, a):
    await a.serve(1, pod("old", X))
    await a.report(3, pod("new", X, role="prefill", created="2027"), selection="prefill")
    await a.report(2)
    assert await a.fleet() == {X: ("new", "waiting")}
    assert any_redis.client.keys("pd:load:*") == ["pd:load:prefill"]


async def test_a_pod_that_two_roles_select_keeps_one_role(a):
    await a.serve(1, pod("x", X))
    await a.report(2, pod("x", X, role="prefill", version=2), selection="prefill")
    assert a.view.backends[X].role == "decode"


async def test_backends_from_flags_and_the_api_are_left_alone(any_redis):
    a = await Discoverer(any_redis, "a", f"--prefill {X} {Z}").start()
    await a.add(Y, "mixed", group="mine")
    await a.membership.drain({Y})
    await a.sweep()
    before = dict(a.view.backends)
    await a.report(1, pod("x", X), pod("y", Y))
    await a.report(2, pod("x", X), pod("next", Y))
    await a.report(3)
    await a.sweep()
    for field in ("role", "group", "state", "pod", "models", "by_flags", "by_api"):
        assert {address: getattr(each, field) for address, each in a.view.backends.items()} == {
            address: getattr(each, field) for address, each in before.items()
        }


async def test_new_selectors_take_over_when_the_last_old_replica_is_gone(any_redis, a):
    await a.serve(1, pod("x", X), pod("y", Y))
    await a.membership.drain({Y})
    new = await Discoverer(any_redis, "new", selections=["wider"]).start()
    await new.report(2, pod("y", Y), pod("z", Z), selection="wider")
    await new.sweep()
    assert (await new.fleet()).keys() == {X, Y, Z}
    await a.heartbeat.leave()
    await new.sweep()
    assert await new.fleet() == {Y: ("y", "drained"), Z: ("z", "waiting")}

    plain = await Stepped(any_redis, "plain").start()
    new.expire()
    await plain.sweep()
    assert plain.view.backends == {}
    assert not any_redis.client.exists("pd:selections")


async def test_a_replica_that_cannot_list_keeps_the_fleet_even_through_a_flush(any_redis, a):
    await a.serve(1, pod("x", X))
    blind = await Discoverer(any_redis, "blind").start()
    await a.heartbeat.leave()
    await blind.sweep()
    any_redis.client.flushall()
    await blind.join()
    await blind.sweep()
    assert await blind.fleet() == {X: ("x", "serving")}


async def test_a_flush_does_not_bring_back_a_pod_that_a_stale_replica_last_saw(any_redis, a, b):
    await a.serve(1, pod("x", X), pod("y", Y))
    await b.report(2, pod("x", X))
    await a.heartbeat.beat()
    any_redis.client.flushall()
    await a.join()
    assert await a.fleet() == {X: ("x", "serving")}


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("drained", ["old", "new"])
async def test_after_a_flush_a_drain_is_still_its_own_pods(any_redis, a, b, order, drained):
    await a.serve(1, pod("old", X))
    if drained == "old":
        await a.membership.drain({X}, force=True)
    await b.serve(2, pod("new", X))  # of which `a` hears nothing
    if drained == "new":
        await b.membership.drain({X}, force=True)
    any_redis.client.flushall()
    for name in order:
        await {"a": a, "b": b}[name].join()
    await a.sweep()
    assert await a.fleet() == {X: ("new", "drained" if drained == "new" else "serving")}


async def test_a_failover_that_lost_a_report_is_healed(any_redis, a):
    await a.serve(1, pod("x", X), pod("y", Y))
    with losing_writes(any_redis.client):
        await a.report(2, pod("x", X, "UNREADY"), pod("z", Z))
    await a.join()
    await a.sweep()
    assert await a.fleet() == {X: ("x", "unready"), Z: ("z", "waiting")}


async def test_without_redis_commands_hold_and_a_reused_ip_starts_afresh(a):
    await a.serve(1, pod("x", X), pod("y", Y), pod("z", Z))
    await a.membership.remove({X})
    await a.membership.drain({Y})
    a.link.close()
    await a.report(2, pod("x", X), pod("next", Y))
    assert {address: b.state for address, b in a.view.backends.items()} == {Y: "waiting"}
    await a.join()
    assert await a.fleet() == {Y: ("next", "waiting")}


async def test_a_lagging_report_does_not_remove_a_restored_record(any_redis, a, b):
    await a.serve(1, pod("x", X))
    with losing_writes(any_redis.client):
        await b.serve(5, pod("x", X), pod("y", Y))
        blind = await Discoverer(any_redis, "blind").start()
    await blind.join()
    await blind.sweep()
    await a.report(2)
    assert await blind.fleet() == {X: ("x", "serving"), Y: ("y", "serving")}


async def test_a_record_from_before_discovery_still_opens(any_redis, a):
    await a.add(X)
    fields = ("by_kubernetes", "pod", "pod_uid", "pod_problem", "pod_selection", "pod_seen")
    any_redis.client.hdel(f"pd:backend:{X}", *fields)
    late = await Discoverer(any_redis, "late").start()
    await late.sweep()
    assert await late.fleet() == {X: ("", "serving")}
    await late.report(1, pod("x", X, "UNREADY"))
    assert await late.fleet() == {X: ("x", "unready")}


async def test_listing_pods_changes_nothing(any_redis, a, b):
    await a.report(1, pod("x", "", "UNREADY"), pod("y", "", "ENDED"))
    before = dump(any_redis.client)
    assert await b.pods.without_backend() == {"x": "Ready=False", "y": "Failed"}
    assert dump(any_redis.client) == before


@pytest.mark.parametrize("seed", range(3))
async def test_in_any_order_of_reports_the_fleet_is_that_of_the_newest(a, b, seed):
    chance, now, history = random.Random(seed), {}, []
    for version in range(1, 60):
        address = chance.choice([X, Y, Z])
        name = now[address].name if address in now and chance.random() < 0.6 else f"p{version}"
        now[address] = pod(name, address, chance.choice(["READY", "UNREADY"]), version=version)
        if chance.random() < 0.2:
            del now[address]
        history.append(dict(now))

    newest = 1
    await a.report(1, *history[0].values())
    for upto in range(1, 60):
        version = chance.randint(max(1, upto - 8), upto)
        await chance.choice([a, b]).report(version, *history[version - 1].values())
        newest = max(newest, version)
        assert await a.fleet() == {
            address: (each.name, "unready" if each.problem else "waiting")
            for address, each in history[newest - 1].items()
        }
