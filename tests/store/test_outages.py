"""Whole replicas, while their Redis misbehaves."""

import contextlib
import logging
import signal
import time

import pytest

from tests.support.basics import until
from tests.support.requests import assert_right, chat, traffic
from tests.support.stepped import Stepped


async def reports(fleet, status, at=0):
    async def is_reported():
        return (await fleet.get("/healthcheck", at)).json()["status"] == status

    await until(is_reported)


@contextlib.contextmanager
def killed(redis):
    redis.kill()
    yield
    redis.start()


@contextlib.contextmanager
def frozen(redis):
    redis.process.send_signal(signal.SIGSTOP)
    yield
    redis.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def full(redis):
    redis.client.config_set("maxmemory", 1)
    yield
    redis.client.config_set("maxmemory", 0)


@contextlib.contextmanager
def read_only(redis):
    redis.client.config_set("min-replicas-to-write", 1)
    yield
    redis.client.config_set("min-replicas-to-write", 0)


@pytest.mark.parametrize("outage", [killed, frozen, full, read_only])
async def test_an_outage_costs_no_request_and_heals_to_exact_load(fleet, outage, caplog):
    await fleet.up(1, 1, replicas=2, flags="--redis-timeout 0.3", token_time=0.01)
    added = await fleet.engine(token_time=0.01)
    await fleet.post("/instances/add", {"type": "decode", "instances": added.url})
    await until(lambda: list(fleet.replicas[1].scheduler.view.serving("decode"))[1:])
    caplog.set_level(logging.INFO, "proxy.api")
    ended, _ = await fleet.hold()
    await fleet.hold(at=1)
    each = max(fleet.redis.load().values())

    async with traffic([replica.url for replica in fleet.replicas]) as tally:
        with outage(fleet.redis):
            await reports(fleet, "degraded", at=0)
            await reports(fleet, "degraded", at=1)
            ended.cancel()
            await fleet.hold()
            await fleet.hold(at=1)
            before = tally.answered
            await until(lambda: tally.answered > before + 10)
            refused = await fleet.post("/instances/remove", {"instances": added.url})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert [
                r.fields["confirmed"] for r in caplog.records if r.name == "proxy.api.admin"
            ] == [False]
        await reports(fleet, "ok")
    await until(lambda: sum(fleet.redis.load().values()) == 3 * each)
    assert fleet.redis.state(added.address) == "serving"


@pytest.mark.parametrize("command", ["FLUSHALL", "SCRIPT FLUSH", "CLIENT KILL TYPE normal"])
async def test_load_is_exact_again_after(fleet, command):
    await fleet.up(1, 2, replicas=2, token_time=0.01)
    await fleet.hold()
    await fleet.hold(at=1)
    truth = fleet.redis.load()
    async with traffic([replica.url for replica in fleet.replicas]):
        fleet.redis.client.execute_command(*command.split())
        await until(lambda: all(each.scheduler.link.generation > 1 for each in fleet.replicas))
    await until(lambda: fleet.redis.load() == truth)


async def test_a_replica_that_starts_without_redis_serves_its_flags(fleet):
    await fleet.up(replicas=0)
    with killed(fleet.redis):
        await fleet.replica("--waiting-retry-interval 1h")
        assert (await fleet.get("/readyz")).status_code == 200
        assert (await fleet.get("/healthcheck")).json()["degraded"] == ["no-redis"]
        body = chat()
        assert_right(await fleet.ask(body), body)
        _, decoder = await fleet.hold()
    async with traffic([fleet.replicas[0].url]) as tally:
        await reports(fleet, "ok")
        before = tally.answered
        await until(lambda: tally.answered > before + 20)
    await until(lambda: fleet.redis.load().get(decoder) and fleet.redis.state(decoder) == "serving")


async def test_a_redis_that_has_paused_writes_is_not_asked_again(fleet):
    await fleet.up(flags="--redis-timeout 0.1")
    link, client = fleet.replicas[0].scheduler.link, fleet.redis.client
    client.execute_command("CLIENT PAUSE 20000 WRITE")
    await reports(fleet, "degraded")
    before = client.info("stats")["total_connections_received"]
    await until(lambda: client.info("stats")["total_connections_received"] > before + 2)
    assert link.generation == 1
    client.execute_command("CLIENT UNPAUSE")
    await reports(fleet, "ok")


async def test_without_redis_a_replica_follows_its_own_probes(fleet):
    await fleet.up(0, 0, mixed=1, flags="--probe-interval 0.1 --redis-timeout 0.3")
    engine, scheduler = fleet.mixed[0], fleet.replicas[0].scheduler
    with frozen(fleet.redis):
        await engine.kill()
        await until(lambda: scheduler.view.backends[engine.address].state == "down")
        await engine.start()
        await until(lambda: scheduler.view.backends[engine.address].state == "serving")
        body = chat()
        assert_right(await fleet.ask(body), body)


async def test_events_carry_changes_long_before_a_heartbeat_even_after_a_reconnect(fleet):
    await fleet.up(1, 3, replicas=2, flags="--replica-ttl 1h")
    client, view = fleet.redis.client, fleet.replicas[1].scheduler.view
    for decoder in fleet.decoders[:2]:
        await until(lambda: client.pubsub_numsub("pd:events") == [("pd:events", 2)])
        await fleet.post("/instances/remove", {"instances": decoder.address})
        await until(lambda: decoder.address not in view.backends)  # noqa: B023
        client.client_kill_filter(_type="pubsub")


async def test_state_of_a_newer_format_is_left_alone(fleet, caplog):
    await fleet.up()
    fleet.redis.client.hset("pd:meta", "format", 99)
    fleet.redis.client.client_kill_filter(_type="normal")
    await until(lambda: "has format 99" in caplog.text)
    body = chat()
    assert_right(await fleet.ask(body), body)
    await reports(fleet, "degraded")
    assert fleet.redis.client.hget("pd:meta", "format") == "99"


async def test_prefixes_keep_fleets_apart(fleet):
    await fleet.up(1, 1)
    await fleet.replica("--redis-prefix other", declare=False)
    assert (await fleet.ask(chat(), at=1)).status_code == 503
    assert (await fleet.get("/healthcheck")).json()["replicas"] == 1


async def test_a_redis_that_keeps_failing_a_replica_is_joined_ever_less_often(fleet, caplog):
    await fleet.up()
    scheduler, began = fleet.replicas[0].scheduler, time.monotonic()
    caplog.set_level(logging.INFO, "proxy.store.heartbeat")
    for _ in range(4):
        with full(fleet.redis):
            body = chat()
            assert_right(await fleet.ask(body), body)
            assert not scheduler.view.is_live
        await until(lambda: scheduler.view.is_live)
    assert time.monotonic() - began > 1.5
    await until(lambda: "shares load" in caplog.text)
    (outage, _) = caplog.messages
    assert "out of memory; raise its maxmemory" in outage


async def test_a_finished_drain_stays_so_through_a_restart_of_all_replicas(redis_server):
    first = await Stepped(redis_server, "a", "--decode d1:1 d2:1").start()
    await first.sweep()
    await first.membership.drain({"d1:1"})
    await first.heartbeat.leave()
    redis_server.client.hset("pd:meta", "silent_after", 0)
    second = await Stepped(redis_server, "b", "--decode d1:1 d2:1").start()
    await second.membership.report_health("d1:1", None, ("m", "another"))
    assert (await second.membership.snapshot()).is_recovering
    assert redis_server.state("d1:1") == "drained"
