import json

import pytest

from tests.connectors.test_handshakes import up
from tests.support.basics import until
from tests.support.requests import chat, completion, events_of, expected, path_of, text_of

LONG = [{"role": "user", "content": "a long question " * 200}]


@pytest.mark.parametrize("connector", ["nixl", "ascend", "ascend-layerwise", "mooncake", "sglang"])
@pytest.mark.parametrize("stream", [False, True])
async def test_each_choice_is_a_transfer_from_one_prefillers_cache(fleet, connector, stream):
    await up(fleet, connector, p=2, d=2, flags="--policy least-load")
    body = chat(messages=LONG, n=3, seed=7, stream=stream)
    reply = await fleet.ask(body)
    assert [text_of(reply, index) for index in range(3)] == [expected(body)] * 3
    [prefiller] = [each for each in fleet.prefillers if each.requests]
    cache = prefiller.engine.ranks[0].cache
    assert cache.hit_tokens > 0.6 * cache.queried_tokens
    assert not any(each.engine.ranks[0].cache.queried_tokens for each in fleet.decoders)
    assert sorted(seen.body["seed"] for each in fleet.decoders for seen in each.requests) == [
        7,
        8,
        9,
    ]
    await fleet.idle()


@pytest.mark.parametrize("make", [chat, completion])
@pytest.mark.parametrize(
    "options", [{}, {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}]
)
async def test_the_answer_is_one_engines(fleet, make, options):
    def comparable(reply):
        events = [event | {"created": 0} for event in events_of(reply)]
        for choice in (choice for event in events for choice in event["choices"]):
            choice.pop("token_ids", None), choice.pop("prompt_token_ids", None)
        for event in events:
            event.pop("prompt_token_ids", None)
        return sorted(events, key=lambda event: [choice["index"] for choice in event["choices"]])

    await fleet.up(1, 2)
    body, headers = make(n=3, **options), {"x-request-id": "mine"}
    alone = await fleet.http.post(
        (await fleet.engine()).url + path_of(body), json=body, headers=headers
    )
    reply = await fleet.ask(body, headers=headers)
    assert comparable(reply) == comparable(alone)
    assert len(fleet.prefillers[0].requests) == 3
    assert reply.headers["x-request-id"] == "mine"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_choice_that_is_cut_goes_on(fleet, stream):
    await fleet.up(1, 2)
    fleet.share_faults(fleet.decoders).fail("cut", after=5, times=2)
    reply = await fleet.ask(body := chat(n=3, stream=stream))
    assert [text_of(reply, index) for index in range(3)] == [expected(body)] * 3
    await fleet.idle()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_choice_that_fails_ends_the_request_with_an_error(fleet, stream):
    await fleet.up(1, 1, flags="--continuation never --max-retries 1")
    fleet.decoders[0].fail("stall", after=2)
    fleet.decoders[0].fail("error", after=3)
    reply = await fleet.ask(chat(n=2, stream=stream))
    assert "error" in events_of(reply)[-1]
    await until(lambda: not fleet.decoders[0].running)
    await fleet.idle()


async def test_a_refused_request_is_sent_once_and_a_client_that_leaves_ends_all(fleet):
    await fleet.up(1, 1)
    assert (await fleet.ask(chat(n=4, max_tokens=0))).status_code == 400
    await fleet.idle()
    task, _ = await fleet.hold(n=4)
    await until(lambda: fleet.decoders[0].running == 4)
    task.cancel()
    await fleet.idle()
    await until(lambda: not fleet.decoders[0].running)


async def test_a_tenant_is_charged_one_request_and_one_prompt(fleet):
    await fleet.up(1, 1, flags="--queue-size 1")
    await fleet.apply({"tenants": {"default": {"requests-per-minute": 1, "max-inflight": 1}}})
    usage = (await fleet.ask(chat(n=4))).json()["usage"]
    assert (await fleet.ask(chat())).status_code == 429

    async def counted():
        used = (await fleet.get("/usage")).json()["tenants"].get("default", {})
        return used.get("requests") and used

    used = await until(counted)
    assert (used["requests"], used["prompt_tokens"], used["completion_tokens"]) == (
        1,
        usage["prompt_tokens"],
        48,
    )


async def test_the_token_routes_fan_out_too(fleet):
    await fleet.up(1, 1)
    order = {
        "token_ids": [300, 301],
        "stop_conditions": {"max_tokens": 4},
        "sampling_options": {"n": 2},
    }
    events = events_of(await fleet.post("/generate", order))
    assert sorted(each["index"] for each in events if each.get("finish_reason")) == [0, 1]
    body = {"token_ids": [300, 301], "sampling_params": {"n": 2, "seed": 1, "max_tokens": 4}}
    reply = await fleet.post("/inference/v1/generate", body)
    assert [each["index"] for each in reply.json()["choices"]] == [0, 1]
    sent = [json.loads(each.raw) for each in fleet.decoders[0].seen if "inference" in each.path]
    assert sorted(each["sampling_params"]["seed"] for each in sent) == [1, 2]
    assert not fleet.decoders[0].engine.ranks[0].cache.queried_tokens


async def test_mixed_backends_alone_get_it_whole(fleet):
    await fleet.up(0, 0, mixed=1)
    await fleet.ask(chat(n=3))
    assert [each.body["n"] for each in fleet.mixed[0].requests] == [3]


async def test_choices_leave_room_in_the_queue_and_are_all_charged_at_once(fleet):
    await fleet.up(1, 1, flags="--max-inflight 1 --queue-size 4")
    await fleet.apply({"tenants": {"default": {"tokens-per-minute": 20000}}})
    await fleet.hold(n=64)
    await until(lambda: fleet.redis.client.zcard("pd:queue"))
    await fleet.replicas[0].scheduler.heartbeat.refresh()
    assert fleet.redis.client.zcard("pd:queue") == 1
    assert "tokens-per-minute" in (await fleet.ask(chat(n=64, max_tokens=256))).text
