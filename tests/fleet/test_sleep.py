import asyncio

import pytest
from starlette.responses import Response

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


async def test_an_engine_that_fails_is_named_and_the_command_can_be_repeated(fleet):
    await fleet.up(1, 2, flags="--sleep-timeout 0.3 --probe-timeout 0.3")
    stuck = fleet.decoders[0]
    stuck.fail("freeze")
    reply = await fleet.post("/sleep")
    assert (reply.status_code, reply.json()) == (500, {"failed": [stuck.url]})
    stuck.heal()
    assert (await fleet.post("/sleep")).is_success


async def test_an_engine_that_misses_the_wake_up_stays_out_until_it_is_awake(fleet):
    await fleet.up(1, 2, flags="--probe-interval 0.1")
    lost = fleet.decoders[0]
    await fleet.post("/sleep")
    await lost.kill()
    reply = await fleet.post("/wake_up")
    assert (reply.status_code, reply.json()) == (500, {"failed": [lost.url]})
    assert (await fleet.ask(chat())).is_success
    assert await is_sleeping(fleet)
    await lost.start()
    await until(lambda: fleet.redis.state(lost.address) == "serving")


async def test_an_engine_without_the_routes_keeps_the_gate_open(fleet):
    async def plain(scope, receive, send):
        await Response(status_code=200 if scope["path"] == "/health" else 404)(scope, receive, send)

    fleet.prefillers.append(await fleet.serve(plain))
    await fleet.up(0, 1)
    reply = await fleet.post("/sleep")
    assert (reply.status_code, reply.json()) == (500, {"failed": [fleet.prefillers[0].url]})
    assert not fleet.redis.client.hget("pd:meta", "gate")
    assert not fleet.decoders[0].engine.sleep.is_paused


async def test_a_wake_up_waits_for_engines_that_are_falling_asleep(fleet):
    await fleet.up(0, 0, mixed=1, token_time=0.01)
    [slow] = fleet.mixed
    body = chat(max_tokens=50, ignore_eos=True)
    fleet.later(fleet.http.post(f"{slow.url}/v1/chat/completions", json=body))
    await until(lambda: slow.running)
    sleeping = fleet.later(fleet.post("/sleep"))
    await until(lambda: any(each.path == "/sleep" for each in slow.seen))
    assert (await fleet.post("/wake_up")).is_success
    assert (await sleeping).is_success
    assert not slow.engine.sleep.is_paused


async def test_an_abort_ends_what_a_pause_has_kept(fleet):
    await fleet.up()
    await fleet.post("/pause?mode=keep")
    await fleet.post("/sleep?mode=abort")
    assert fleet.replicas[0].scheduler.view.gate.is_aborting


async def test_the_gate_reopens_when_a_waiting_sleep_loses_redis(fleet):
    await fleet.up(flags="--replica-ttl 1 --queue-timeout 3")
    await fleet.hold()
    sleeping = fleet.later(fleet.post("/sleep"))
    await until(lambda: fleet.replicas[0].scheduler.view.gate.state == "falling_asleep")
    fleet.redis.kill()
    assert (await sleeping).status_code == 503
    assert (await fleet.ask(chat())).status_code == 503
    fleet.redis.start()
    assert (await fleet.ask(chat())).is_success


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
