import asyncio

import pytest

from tests.support.basics import until
from tests.support.requests import assert_right, chat, events_of, expected, text_of


def engines(fleet):
    return [each.engine for each in (*fleet.prefillers, *fleet.decoders)]


async def is_sleeping(fleet, at=0):
    return (await fleet.get("/is_sleeping", at)).json()["is_sleeping"]


async def queued(fleet, body, at=0):
    before = fleet.redis.client.zcard("pd:queue")
    task = fleet.later(fleet.ask(body, at))
    await until(lambda: fleet.redis.client.zcard("pd:queue") > before)
    return task


async def running(fleet, body, at=0):
    task = fleet.later(fleet.ask(body, at))
    await until(lambda: any(each.running for each in fleet.decoders))
    return task


@pytest.mark.parametrize(("down", "up"), [("/sleep?level=2", "/wake_up"), ("/pause", "/resume")])
async def test_running_requests_finish_and_new_ones_wait_for_the_wake_up(fleet, down, up):
    await fleet.up(1, 2, replicas=2, token_time=0.01)
    old, new = chat(stream=True, max_tokens=60, ignore_eos=True), chat()
    fleet.share_faults(fleet.decoders).fail("evict", after=40)
    finishing = await running(fleet, old, at=1)
    reply = await fleet.post(down)
    assert (reply.status_code, reply.json()["confirmed"]) == (200, True)
    assert_right(await finishing, old)
    assert all(engine.sleep.is_paused for engine in engines(fleet))

    waiting = await queued(fleet, new, at=1)
    assert await is_sleeping(fleet, at=1)
    assert (await fleet.get("/readyz", at=1)).is_success
    assert (await fleet.get("/v1/models")).json()["data"]
    assert (await fleet.post(up, at=1)).is_success
    assert_right(await waiting, new)
    assert not await is_sleeping(fleet)
    assert not any(engine.sleep.requests_while_asleep for engine in engines(fleet))


@pytest.mark.parametrize("fields", [{"stream": True}, {}, {"stream": True, "n": 2}])
async def test_an_abort_reaches_its_client_and_is_not_continued(fleet, fields):
    await fleet.up(1, 2, replicas=2, token_time=0.01)
    body = chat(max_tokens=5000, ignore_eos=True, **fields)
    asking = await running(fleet, body, at=1)
    assert (await fleet.post("/sleep?mode=abort")).is_success
    response = await asking
    assert events_of(response)[-1]["choices"][0]["finish_reason"] == "abort"
    assert expected(body).startswith(text_of(response).rstrip(" \ufffd"))
    await fleet.idle()


async def test_a_request_caught_between_its_legs_starts_again_after_the_sleep(fleet):
    await fleet.up(prefill_time=0.5)
    body = chat()
    asking = fleet.later(fleet.ask(body))
    await until(lambda: fleet.prefillers[0].running)
    await fleet.post("/sleep?mode=abort")
    await until(lambda: fleet.redis.client.zcard("pd:queue"))
    await fleet.post("/wake_up")
    assert_right(await asking, body)


async def test_no_clock_runs_while_the_fleet_sleeps(fleet):
    await fleet.up(flags="--stall-timeout 0.5 --queue-timeout 0.5", token_time=0.01)
    old, new = chat(stream=True, max_tokens=100, ignore_eos=True), chat()
    frozen = await running(fleet, old)
    reply = await fleet.post("/pause?mode=keep")
    assert reply.json() == {"status": "paused", "confirmed": False}
    waiting = await queued(fleet, new)
    done, _ = await asyncio.wait([frozen, waiting], timeout=1.2)
    assert not done
    await fleet.post("/resume")
    assert_right(await frozen, old)
    assert_right(await waiting, new)
    assert len(fleet.decoders[0].requests) == 2


async def test_a_staged_wake_up_opens_the_gate_with_its_last_stage(fleet):
    await fleet.up()
    await fleet.post("/sleep")
    body = chat()
    waiting = await queued(fleet, body)
    reply = await fleet.post("/wake_up?tags=weights")
    assert reply.json() == {"status": "sleeping", "tags": ["weights"]}
    assert fleet.redis.client.zcard("pd:queue") == 1
    assert (await fleet.post("/wake_up?tags=kv_cache")).json()["status"] == "awake"
    assert_right(await waiting, body)


async def test_an_engine_that_fails_is_named_and_stays_out_until_it_is_woken(fleet):
    await fleet.up(1, 2, flags="--sleep-timeout 0.5")
    stuck = fleet.decoders[0]
    for path in ("/sleep", "/wake_up"):
        stuck.fail("freeze")
        reply = await fleet.post(path)
        assert (reply.status_code, reply.json()) == (500, {"failed": [stuck.url]})
        stuck.heal()
        if path == "/sleep":
            assert (await fleet.post(path)).is_success
    for _ in range(2):
        assert (await fleet.ask(chat())).headers["x-decode-backend"] != stuck.address
    assert await is_sleeping(fleet)
    assert (await fleet.post("/wake_up")).is_success
    assert fleet.redis.state(stuck.address) == "serving"


async def test_the_gate_reopens_when_the_replica_that_closed_it_is_gone(fleet):
    await fleet.up(replicas=2)
    await fleet.hold(at=1)
    fleet.later(fleet.post("/sleep"))
    await until(lambda: fleet.redis.client.hget("pd:meta", "gate") == "falling_asleep")
    body = chat()
    waiting = await queued(fleet, body, at=1)
    await fleet.replicas[0].kill()
    assert_right(await waiting, body)


async def test_a_wake_up_overtakes_a_sleep_that_still_waits(fleet):
    await fleet.up()
    await fleet.hold()
    sleeping = fleet.later(fleet.post("/sleep"))
    await until(lambda: fleet.redis.client.hget("pd:meta", "gate") == "falling_asleep")
    await fleet.post("/wake_up")
    assert (await sleeping).status_code == 409
    assert not any(engine.sleep.is_paused for engine in engines(fleet))


async def test_the_fleet_stays_asleep_through_the_loss_of_redis(fleet):
    await fleet.up(replicas=2)
    await fleet.post("/sleep")
    body = chat()
    waiting = await queued(fleet, body, at=1)
    fleet.redis.kill()
    await until(lambda: not any(each.scheduler.view.is_live for each in fleet.replicas))
    fleet.redis.start()
    await until(lambda: all(each.scheduler.view.is_live for each in fleet.replicas))
    await until(lambda: fleet.redis.client.zcard("pd:queue"))
    await fleet.post("/wake_up")
    assert_right(await waiting, body)
    assert not any(engine.sleep.requests_while_asleep for engine in engines(fleet))


@pytest.mark.parametrize(
    "path", ["/sleep?level=3", "/sleep?mode=soon", "/pause?clear_cache=x", "/wake_up?tags=all"]
)
async def test_a_bad_parameter_changes_nothing(fleet, path):
    await fleet.up()
    assert (await fleet.post(path)).status_code == 400
    assert not await is_sleeping(fleet)


async def test_the_routes_need_the_admin_key(fleet):
    await fleet.up(flags="--admin-key root")
    for path in ("/sleep", "/pause", "/wake_up", "/resume"):
        assert (await fleet.post(path)).status_code == 401
