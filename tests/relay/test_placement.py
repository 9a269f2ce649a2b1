"""What clients see of the scheduler: sessions, pins, models, the queue, and others' load."""

import asyncio

import pytest

from tests.support.basics import until
from tests.support.requests import assert_right, chat, completion

PREFILL_PIN = "x-openfuyao-prefill-pod-address-port"
DECODE_PIN = "x-openfuyao-decode-pod-address-port"


def route_of(response):
    return response.headers["x-prefill-backend"], response.headers["x-decode-backend"]


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_later_turns_find_their_cache_through_any_replica_until_it_is_reset(fleet):
    await fleet.up(3, 1, replicas=2)
    chats = [[{"role": "user", "content": f"{number} tell me. " * 40}] for number in range(4)]
    for turn in range(3):
        for messages in chats:
            response = await fleet.ask(chat(messages=messages), at=turn % 2)
            assert bool(cached_tokens(response)) == bool(turn)
            messages += [response.json()["choices"][0]["message"], {"role": "user", "content": "?"}]
    assert all(engine.requests for engine in fleet.prefillers)

    await fleet.post("/reset_prefix_cache")
    assert route_of(await fleet.ask(chat(messages=chats[-1]))) != route_of(response)


async def test_racing_turns_of_a_session_share_their_backends(fleet):
    await fleet.up(3, 3, replicas=2)
    routes = []
    for session in ("a", "b ü", "x" * 5000):
        headers = {"x-session-id": session.encode()}
        turns = await asyncio.gather(
            *(fleet.ask(chat(), at % 2, headers=headers) for at in range(6))
        )
        routes += set(map(route_of, turns))
    assert len(routes) == len(set(routes)) == 3


@pytest.mark.parametrize("first_id", [None, "the client's own"])
@pytest.mark.parametrize("make", [chat, completion])
async def test_a_replys_id_leads_back_to_its_backends_under_a_new_id(fleet, make, first_id):
    await fleet.up(3, 3, replicas=2)
    headers, turns = {"x-request-id": first_id} if first_id else {}, []
    for turn in range(4):
        turns.append(await fleet.ask(make(), turn % 2, headers=headers))
        headers = {"x-request-id": turns[-1].json()["id"]}
        assert headers["x-request-id"].endswith(turns[-1].headers["x-request-id"])
    assert len(set(map(route_of, turns))) == 1
    assert len({turn.json()["id"] for turn in turns}) == 4
    assert all(len(turn.json()["id"]) < 60 for turn in turns)


async def test_an_unknown_id_or_a_dead_backend_just_starts_anew(fleet):
    await fleet.up(0, 0, mixed=2)
    first = await fleet.ask(chat(), headers={"x-request-id": "chatcmpl-unheard-of"})
    await next(each for each in fleet.mixed if each.requests).kill()
    body = chat()
    second = await fleet.ask(body, headers={"x-request-id": first.json()["id"]})
    assert_right(second, body)
    assert second.json()["id"][-8:] != first.json()["id"][-8:]


async def test_each_pin_works_alone_and_in_any_spelling(fleet):
    await fleet.up(2, 2)
    prefiller, decoder = fleet.prefillers[1], fleet.decoders[0]
    for _ in range(2):
        response = await fleet.ask(chat(), headers={PREFILL_PIN: f"localhost:{prefiller.port}"})
        assert route_of(response)[0] == prefiller.address
    for _ in range(2):
        response = await fleet.ask(chat(), headers={DECODE_PIN: decoder.url})
        assert route_of(response)[1] == decoder.address


async def test_a_wrong_pin_is_refused_before_any_prefill(fleet):
    await fleet.up(1, 2, mixed=1)
    prefiller, mixed = fleet.prefillers[0].address, fleet.mixed[0].address
    for headers in (
        {DECODE_PIN: "no address"},
        {DECODE_PIN: "127.0.0.1:1"},
        {DECODE_PIN: prefiller},
        {PREFILL_PIN: prefiller, DECODE_PIN: mixed},
        {PREFILL_PIN: mixed, DECODE_PIN: fleet.decoders[0].address},
    ):
        response = await fleet.ask(chat(), headers=headers)
        assert response.status_code == 400
        assert DECODE_PIN in response.json()["error"]["message"]
    await fleet.post("/instances/drain", {"instances": fleet.decoders[0].address})
    response = await fleet.ask(chat(), headers={DECODE_PIN: fleet.decoders[0].address})
    assert response.status_code == 503
    assert not fleet.prefillers[0].requests


async def test_untrusted_clients_can_neither_steer_nor_see_backends(fleet):
    await fleet.up(1, 2, flags="--untrusted-clients")
    headers = {DECODE_PIN: fleet.decoders[0].address, "x-vllm-priority": "-9"}
    for _ in range(2):
        response = await fleet.ask(chat(priority=-9), headers=headers)
        assert "127.0.0.1" not in str(response.headers)
    for decoder in fleet.decoders:
        [seen] = decoder.requests
        assert "priority" not in seen.body
        assert "x-vllm-priority" not in seen.headers


async def test_requests_go_by_model_and_adapter_and_the_lists_stay_fresh(fleet):
    fleet.mixed += [await fleet.engine(model="a"), await fleet.engine(model="b", adapters=("b1",))]
    await fleet.replica("--probe-interval 0.1")
    for model, engine in zip(("a", "b", "b1"), (*fleet.mixed, fleet.mixed[1]), strict=True):
        for _ in range(2):
            assert route_of(await fleet.ask(chat(model=model)))[1] == engine.address
    for model, status in (("a1", 404), (None, 400)):
        response = await fleet.ask(chat(model=model))
        assert response.status_code == status
        assert response.json()["error"]["message"].endswith("serves a, b, b1")

    fleet.mixed[0].engine.adapters.append("a1")

    async def is_served():
        return (await fleet.ask(chat(model="a1"))).is_success

    await until(is_served)


async def test_a_fleet_with_one_model_needs_none_named(fleet):
    await fleet.up(adapters=("tuned",))
    body = chat()
    del body["model"]
    assert_right(await fleet.ask(body), body)
    assert fleet.prefillers[0].requests


async def test_short_prompts_can_skip_the_prefiller(fleet):
    await fleet.up(flags="--local-prefill-tokens 100")
    for body, prefills in ((completion(), 0), (completion(prompt="word " * 100), 1)):
        response = await fleet.ask(body)
        assert_right(response, body)
        assert "x-degraded" not in response.headers
        assert len(fleet.prefillers[0].requests) == prefills


async def test_the_queue_refuses_times_out_and_lets_a_client_leave(fleet):
    await fleet.up(flags="--max-inflight 1 --queue-size 1 --queue-timeout 0.5")
    await fleet.hold()
    waiting = fleet.later(fleet.ask(chat()))
    await until(lambda: fleet.redis.client.zcard("pd:queue"))
    assert (await fleet.get("/status")).json()["queue"] == {"waiting": 1, "size": 1}
    for response, status in ((await fleet.ask(chat()), 429), (await waiting, 503)):
        assert (response.status_code, response.headers["retry-after"]) == (status, "1")
    assert len(fleet.prefillers[0].requests) == 1


@pytest.mark.parametrize("size", [10, 100_000, 2_000_000])
async def test_a_waiter_that_disconnects_leaves_the_queue(fleet, size):
    await fleet.up(flags="--max-inflight 1")
    await fleet.hold()
    waiting = fleet.later(fleet.ask(chat(user="x" * size)))
    await until(lambda: fleet.redis.client.zcard("pd:queue"))
    waiting.cancel()
    await until(lambda: not fleet.redis.client.zcard("pd:queue"))


@pytest.mark.parametrize("waker", ["an event", "the heartbeat"])
async def test_a_release_on_one_replica_wakes_a_waiter_on_another(fleet, waker):
    if waker == "the heartbeat":
        fleet.redis.client.execute_command("ACL", "SETUSER", "default", "resetchannels")
    await fleet.up(
        replicas=2, flags="--max-inflight 1" + " --replica-ttl 1h" * (waker == "an event")
    )
    running, _ = await fleet.hold(at=0)
    body = chat(stream=True)
    waiting = fleet.later(fleet.ask(body, at=1))
    await until(lambda: fleet.redis.client.zcard("pd:queue"))
    running.cancel()
    assert_right(await waiting, body)


async def test_waiters_outlast_redis(fleet):
    await fleet.up(flags="--max-inflight 1 --replica-ttl 1")
    running, _ = await fleet.hold()
    bodies = [chat() for _ in range(3)]
    waiting = [fleet.later(fleet.ask(body)) for body in bodies]
    await until(lambda: fleet.redis.client.zcard("pd:queue") == 3)
    for is_back in (True, False):
        fleet.redis.kill()
        await until(lambda: not fleet.replicas[0].scheduler.view.is_live)
        if is_back:
            fleet.redis.start()
            await until(lambda: fleet.redis.client.zcard("pd:queue") == 3)
    assert len(fleet.decoders[0].requests) == 1
    running.cancel()
    for body, response in zip(bodies, await asyncio.gather(*waiting), strict=True):
        assert_right(response, body)


async def test_a_continuation_goes_before_the_queue(fleet):
    await fleet.up(0, 0, mixed=1, flags="--max-inflight 1", token_time=0.01)
    fleet.mixed[0].fail("evict", after=40)
    body = chat(stream=True, max_tokens=50, ignore_eos=True)
    asking = fleet.later(fleet.ask(body))
    await until(lambda: fleet.mixed[0].running)
    others = [fleet.later(fleet.ask(chat(priority=-1))) for _ in range(3)]
    assert_right(await asking, body)
    await asyncio.gather(*others)
    assert [seen.body.get("priority") for seen in fleet.mixed[0].requests] == [None] * 2 + [-1] * 3


async def test_an_engine_that_others_fill_is_passed_over_and_shown(fleet):
    await fleet.up(1, 2, replicas=2, flags="--probe-interval 0.1", token_time=0.01)
    busy, free = fleet.decoders
    endless = chat(max_tokens=100000, ignore_eos=True)
    for _ in range(5):
        fleet.later(fleet.http.post(f"{busy.url}/v1/chat/completions", json=endless))

    async def is_shown():
        backends = (await fleet.get("/status")).json()["backends"]
        engine = next(each["engine"] for each in backends if each["address"] == busy.address)
        return engine == {
            "running": 5,
            "waiting": 0,
            "kv_usage": pytest.approx(5 / 256),
            "excess": 5,
        }

    await until(is_shown)
    for at in (0, 1, 0, 1):
        assert route_of(await fleet.ask(chat(), at))[1] == free.address
    await fleet.idle()
