"""Requests that go well."""

import gc
import json
import logging
import re
import weakref

import openai
import pytest
from starlette.responses import JSONResponse

from proxy.protocol.body import Body
from tests.support.basics import until
from tests.support.requests import assert_right, chat, completion, expected, text_of

every_shape = pytest.mark.parametrize(
    ("make", "stream"), [(chat, False), (chat, True), (completion, False), (completion, True)]
)


async def test_the_openai_client_gets_what_one_engine_would_say(fleet):
    await fleet.up()
    async with openai.AsyncOpenAI(base_url=fleet.replicas[0].url + "/v1", api_key="-") as client:
        body = chat()
        answer = await client.chat.completions.create(**body)
        assert answer.choices[0].message.content == expected(body)
        chunks = await client.chat.completions.create(**body, stream=True)
        assert "".join([each.choices[0].delta.content async for each in chunks]) == expected(body)

        body = completion()
        assert (await client.completions.create(**body)).choices[0].text == expected(body)
        chunks = await client.completions.create(**body, stream=True)
        assert "".join([each.choices[0].text async for each in chunks]) == expected(body)
        assert [model.id async for model in client.models.list()] == ["sim"]
    assert len(fleet.prefillers[0].requests) == 4
    assert fleet.decoders[0].engine.ranks[0].cache.queried_tokens == 0, (
        "the decoder prefilled by itself"
    )
    await fleet.idle()


@every_shape
async def test_a_fleet_of_both_kinds_uses_both(fleet, make, stream):
    await fleet.up(1, 1, mixed=1)
    routes = set()
    for _ in range(2):
        body = make(stream=stream)
        assert_right(response := await fleet.ask(body), body)
        routes.add((response.headers["x-prefill-backend"], response.headers["x-decode-backend"]))
        await fleet.idle()
    prefiller, decoder, mixed = fleet.prefillers[0], fleet.decoders[0], fleet.mixed[0]
    assert routes == {(prefiller.address, decoder.address), (mixed.address, mixed.address)}
    assert "kv_transfer_params" not in mixed.requests[0].body


async def test_a_list_of_prompts_and_best_of_skip_the_prefiller(fleet):
    await fleet.up()
    response = await fleet.ask(completion(prompt=["one", "two"]))
    assert [text_of(response, index) for index in (0, 1)] == [
        expected(completion(prompt=prompt)) for prompt in ("one", "two")
    ]
    assert "x-degraded" not in response.headers
    body = chat(n=2, best_of=2, stream=True)
    assert text_of(await fleet.ask(body), 1) == expected(body)
    assert not fleet.prefillers[0].requests


@pytest.mark.parametrize("n", [1, 2])
async def test_a_clients_transfer_parameters_do_not_kill_an_engine(fleet, n):
    await fleet.up(1, 1, mixed=1)
    for _ in range(4):
        body = chat(n=n, kv_transfer_params={"do_remote_prefill": True})
        assert_right(await fleet.ask(body), body)
    assert not any(each.engine.is_dead for each in fleet.prefillers + fleet.decoders + fleet.mixed)


async def test_unknown_fields_and_end_to_end_headers_reach_both_legs(fleet):
    await fleet.up()
    headers = {
        "x-request-id": "mine",
        "traceparent": "00-1-2-01",
        "authorization": "Bearer theirs",
        "connection": "x-hop",
        "x-hop": "1",
        "accept-encoding": "gzip",
    }
    data = json.dumps(chat()).encode()[:-1] + b', "odd": [1.50, 1e999]}'
    response = await fleet.post("/v1/chat/completions?a=%20b", content=data, headers=headers)
    assert (response.headers["x-request-id"], response.json()["id"]) == ("mine", "chatcmpl-mine")
    for seen in fleet.prefillers[0].requests + fleet.decoders[0].requests:
        assert b'"odd":[1.50, 1e999]' in seen.raw
        assert (seen.query, seen.headers["content-type"]) == (b"a=%20b", "application/json")
        assert headers.keys() & seen.headers.keys() == {
            "x-request-id",
            "traceparent",
            "authorization",
        }


async def test_a_stream_carries_its_headers(fleet):
    await fleet.up()
    headers = (await fleet.ask(chat(stream=True))).headers
    assert (headers["cache-control"], headers["x-accel-buffering"]) == ("no-cache", "no")
    assert re.fullmatch(
        r"queue;dur=[\d.]+, prefill;dur=[\d.]+, decoder_wait;dur=[\d.]+", headers["server-timing"]
    )
    for engine in fleet.prefillers + fleet.decoders:
        assert engine.requests[0].headers["x-request-id"] == headers["x-request-id"]


async def test_the_prefillers_load_falls_as_the_request_moves_on(fleet):
    await fleet.up()
    prefiller, decoder = fleet.prefillers[0], fleet.decoders[0]
    prefiller.fail("freeze")
    decoder.fail("freeze")
    fleet.later(
        fleet.ask(completion(prompt=[1] * 2000, stream=True, max_tokens=9999, ignore_eos=True))
    )
    await until(lambda: fleet.redis.load() == {prefiller.address: 189, decoder.address: 2256})
    prefiller.heal()
    await until(lambda: fleet.redis.load() == {prefiller.address: 57, decoder.address: 2256})
    decoder.heal()
    await until(lambda: fleet.redis.load() == {prefiller.address: 0, decoder.address: 2256})


async def test_replicas_fill_decoders_evenly_between_them(fleet):
    await fleet.up(1, 4, replicas=3, token_time=1)
    for number in range(24):
        fleet.later(fleet.hold(at=number % 3))
    await until(lambda: sum(decoder.running for decoder in fleet.decoders) == 24)
    assert [decoder.running for decoder in fleet.decoders] == [6] * 4
    assert (await fleet.get("/healthcheck")).json()["request_num"] == 24


async def test_a_request_goes_to_the_engines_that_list_its_model(fleet):
    fleet.mixed.append(other := await fleet.engine(model="other"))
    await fleet.up(1, 2)
    for model in ("sim", "other") * 3:
        body = chat(model=model)
        assert_right(await fleet.ask(body), body)
    assert len(other.requests) == 3
    assert [card["id"] for card in (await fleet.get("/v1/models")).json()["data"]] == [
        "other",
        "sim",
    ]
    assert (await fleet.ask(chat(model="nope"))).status_code == 404
    assert not fleet.redis.client.keys("*nope*")


async def test_without_a_model_no_kv_crosses_between_unlike_engines(fleet):
    fleet.prefillers.append(await fleet.engine(model="other"))
    await fleet.up()
    for _ in range(2):
        body = chat(model=None)
        assert_right(await fleet.ask(body), body)
    assert not any(prefiller.requests for prefiller in fleet.prefillers)


async def test_the_prefill_leg_asks_for_one_token(fleet):
    await fleet.up()
    options = {"max_completion_tokens": 9, "min_tokens": 5, "stream": True, "top_k": 7}
    options["stop_token_ids"] = [5]
    await fleet.ask(body := chat(**options, stream_options={"include_usage": True}))
    assert fleet.prefillers[0].requests[0].body == {
        "model": "sim",
        "messages": body["messages"],
        "max_tokens": 1,
        "max_completion_tokens": 1,
        "min_tokens": 1,
        "ignore_eos": True,
        "stream": False,
        "top_k": 7,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }


async def test_a_shared_store_needs_no_parameters(fleet):
    fleet.prefillers.append(await fleet.serve(JSONResponse({"kv_transfer_params": None})))
    await fleet.up(0, 1)
    body = chat(model=None)
    assert_right(response := await fleet.ask(body), body)
    assert response.headers["x-prefill-backend"] == fleet.prefillers[0].address
    assert "kv_transfer_params" not in fleet.decoders[0].requests[0].body


async def test_one_log_line_tells_a_requests_story_but_not_its_prompt(fleet, caplog):
    await fleet.up()
    fleet.decoders[0].fail("status", status=429)
    caplog.set_level(logging.INFO, "proxy.request")
    await fleet.ask(completion(prompt="top secret"), headers={"x-request-id": "r1"})
    (record,) = await until(lambda: [each for each in caplog.records if each.msg == "request"])
    fields = record.fields
    assert (fields["id"], fields["model"], fields["outcome"]) == ("r1", "sim", "ok")
    assert [(each.prefill, each.decode, each.cause) for each in fields["attempts"]] == [
        (fleet.prefillers[0].address, fleet.decoders[0].address, cause)
        for cause in ("status 429", "ok")
    ]
    phases = [fields[f"{phase}_ms"] for phase in ("queue", "prefill", "decoder_wait")]
    assert 0 < sum(phases) < fields["total_ms"]
    assert "secret" not in repr(fields)


@every_shape
async def test_a_request_is_freed_without_the_cycle_collector(fleet, monkeypatch, make, stream):
    """A body may be 64 MiB, and the collector goes by the number of objects, not their size."""
    alive, made, init = weakref.WeakSet(), [], Body.__init__

    def tracking(body, *arguments):
        init(body, *arguments)
        alive.add(body)
        made.append(id(body))

    monkeypatch.setattr(Body, "__init__", tracking)
    await fleet.up(token_time=0.02)  # long enough for the watchdog to look at it
    gc.disable()
    try:
        await fleet.ask(make(stream=stream))
        await until(lambda: made and not alive, seconds=3)
    finally:
        gc.enable()
