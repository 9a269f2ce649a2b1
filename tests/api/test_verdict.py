import pytest

from proxy.cli.table import render
from tests.support.basics import free_port, until
from tests.support.metrics import scrape
from tests.support.requests import chat


async def status_with(fleet, code):
    """Waits for the problem in /status, and checks that the metric and the command agree."""

    async def has_it():
        status = (await fleet.get("/status")).json()
        return any(each["code"] == code for each in status["verdict"]["problems"]) and status

    status = await until(has_it, 15)
    metrics = await scrape(fleet.http, fleet.replicas[0].url)
    assert metrics.sum("pd_fleet_problem", problem=code) == 1
    assert render(status).startswith(status["verdict"]["headline"] + ":")
    return status


async def after_a_report(fleet, **counts):
    async def has_them():
        status = (await fleet.get("/status")).json()
        return counts.items() <= status["recent"].items() and status["verdict"]

    return await until(has_them)


@pytest.mark.parametrize("status", [401, 404, 500, 503])
async def test_requests_that_fail_on_one_replica_show_on_all(fleet, status):
    await fleet.up(1, 2, replicas=2)
    for decoder in fleet.decoders:
        decoder.fail("status", status=status, times=None)
    await fleet.ask(chat(), at=1)
    reply = await status_with(fleet, "requests-fail")
    assert (reply["verdict"]["level"], reply["status"]) == ("critical", "ok")
    assert f"1 of 1 requests failed in the last 30 s, the latest with: status {status}" in render(
        reply
    )


async def test_refusals_are_a_problem_only_while_nobody_is_answered(fleet):
    await fleet.up(0, 0, mixed=1)
    fleet.mixed[0].fail("status", status=401)
    await fleet.ask(chat())
    await status_with(fleet, "requests-refused")
    await fleet.ask(chat())
    assert (await after_a_report(fleet, answered=1, refused=1))["level"] == "ok"


async def test_a_clients_own_mistakes_are_none(fleet):
    await fleet.up()
    for body in (chat(model="other"), chat(max_tokens=-1), chat()):
        await fleet.ask(body)
    assert (await after_a_report(fleet, answered=1, failed=0))["level"] == "ok"


@pytest.mark.parametrize("body", [chat(stream=True), chat(n=2)])
async def test_a_stall_shows_before_any_request_has_failed(fleet, body):
    await fleet.up(flags="--slow-first-token 0.2 --probe-interval 0.1")
    fleet.decoders[0].fail("stall")
    fleet.later(fleet.ask(body))
    reply = await status_with(fleet, "requests-stall")
    assert (reply["verdict"]["level"], reply["recent"]["failed"]) == ("critical", 0)


async def test_a_long_unstreamed_answer_is_no_stall(fleet):
    await fleet.up(flags="--slow-first-token 0.1 --probe-interval 0.3", token_time=0.01)
    fleet.later(fleet.ask(chat(n=2, max_tokens=10000, ignore_eos=True)))
    await until(lambda: fleet.decoders[0].running)
    key = f"pd:outcomes:{fleet.replicas[0].scheduler.replica}"
    record = f"pd:backend:{fleet.decoders[0].address}"
    await until(lambda: "unstreamed" in (fleet.redis.client.get(key) or ""))
    await until(lambda: '"is_moving":true' in fleet.redis.client.hget(record, "reading"))
    assert (await fleet.get("/status")).json()["verdict"]["level"] == "ok"


async def test_a_full_queue(fleet):
    await fleet.up(flags="--max-inflight 1 --queue-size 1")
    await fleet.hold()
    fleet.later(fleet.ask(chat()))
    await status_with(fleet, "queue-full")


async def test_a_backend_that_never_came_up(fleet):
    absent = f"127.0.0.1:{free_port()}"
    await fleet.up(flags=f"--mixed {absent}")
    assert f"not up: {absent} (cannot be reached)" in render(
        await status_with(fleet, "backend-not-up")
    )


async def test_a_lost_replica_shows_after_its_load_is_returned(fleet):
    await fleet.up(flags="--replica-ttl 1")
    fleet.redis.client.sadd("pd:replicas", "crashed")
    await until(lambda: not fleet.redis.client.sismember("pd:replicas", "crashed"))
    await status_with(fleet, "replica-lost")


async def test_an_ejected_backend_shows_with_and_without_redis(fleet):
    await fleet.up(1, 2, flags="--policy round-robin")
    fleet.decoders[0].fail("status", status=401, times=None)
    for _ in range(2):
        await fleet.ask(chat())
    assert "ejected by 1 of the replicas: status 401" in render(
        await status_with(fleet, "backend-ejected")
    )
    fleet.redis.kill()
    assert (await status_with(fleet, "backend-ejected"))["degraded"] == ["no-redis"]


async def test_a_quick_status_does_not_wait_for_a_frozen_drained_engine(fleet):
    await fleet.up(1, 2, flags="--probe-timeout 1h")
    await fleet.post("/instances/drain", {"instances": fleet.decoders[0].address})
    fleet.decoders[0].fail("freeze")
    backends = (await fleet.get("/status?quick")).json()["backends"]
    assert [each["confirmed"] for each in backends if each["state"] == "drained"] == [False]


async def test_a_stall_shows_when_clients_give_up_first(fleet):
    await fleet.up()
    fleet.decoders[0].fail("stall", times=None)
    asking = [fleet.later(fleet.ask(chat(stream=True))) for _ in range(3)]
    await until(lambda: fleet.decoders[0].running == 3)
    for each in asking:
        each.cancel()
    assert (await status_with(fleet, "requests-stall"))["verdict"]["level"] == "critical"
