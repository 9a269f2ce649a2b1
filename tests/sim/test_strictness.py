"""The rules by which engines refuse, crash or mislead, and the faults of engines that half work."""

import time

import pytest

from proxy.sim.tokens import detokenize, tokenize
from tests.sim.helpers import post, prefill
from tests.sim.test_connectors import PREFILL_LEG, decode_leg, pair
from tests.support.basics import until
from tests.support.requests import assert_right, chat, completion, events_of, expected, text_of


def room_at(prefiller):
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefiller.port, "bootstrap_room": 1}


@pytest.fixture
async def sglang(fleet):
    return await fleet.engine(model="smol", connector="sglang", role="mixed", adapters=("law",))


async def test_sglang_gives_a_chats_ids_only_unstreamed_and_under_its_own_names(fleet, sglang):
    body = chat(return_token_ids=True)
    refusal = await post(fleet, sglang, body | {"stream": True})
    assert (refusal.status_code, refusal.json()["object"]) == (400, "error")
    reply = (await post(fleet, sglang, body)).json()
    [choice] = reply["choices"]
    assert "token_ids" not in choice
    assert len(choice["response_token_ids"]) == 12
    assert len(choice["prompt_token_ids"]) == reply["usage"]["prompt_tokens"]
    streamed = await post(fleet, sglang, completion(stream=True, return_token_ids=True))
    assert all(event["choices"][0]["token_ids"] for event in events_of(streamed))


async def test_sglang_ignores_a_chats_prompt_ids(fleet, sglang):
    body = chat(kv_transfer_params={"prompt_token_ids": tokenize("other")}, n=2)
    assert_right(await post(fleet, sglang, body), body)


async def test_sglang_has_its_own_routes_and_names(fleet, sglang):
    cards = (await fleet.http.get(sglang.url + "/v1/models")).json()["data"]
    assert {card["owned_by"] for card in cards} == {"sglang"}
    text = await post(fleet, sglang, {"tokens": tokenize("hi")}, "/detokenize")
    assert text.json() == {"text": "hi"}
    for model, status in [("smol:law", 200), ("smol:tax", 400)]:
        reply = await fleet.http.post(sglang.url + "/v1/completions", json=completion(model=model))
        assert reply.status_code == status
    for path in ("/reset_prefix_cache", "/sleep", "/inference/v1/generate"):
        assert (await fleet.http.post(sglang.url + path)).status_code == 404


@pytest.mark.parametrize(("connector", "status"), [("nixl", 200), ("sglang", 401)])
async def test_only_sglangs_key_guards_more_than_the_api(fleet, connector, status):
    engine = await fleet.engine(model="smol", connector=connector, api_key="key")
    assert (await post(fleet, engine, {"tokens": []}, "/detokenize")).status_code == status
    assert (await fleet.http.get(engine.url + "/health")).status_code == 200


async def test_sglang_flushes_its_cache_only_when_idle(fleet, sglang):
    body = completion(prompt="long " * 100)
    await post(fleet, sglang, body)
    assert (await fleet.http.post(sglang.url + "/flush_cache")).status_code == 200
    sglang.fail("stall")
    fleet.later(post(fleet, sglang, body))
    await until(lambda: sglang.engine.ranks[0].cache.queried_tokens > 200)
    assert sglang.engine.ranks[0].cache.hit_tokens == 0
    assert (await fleet.http.post(sglang.url + "/flush_cache")).status_code == 400


async def test_sglang_under_pd_refuses_what_one_room_cannot_serve(fleet):
    engines = await pair(fleet, connector="sglang")
    room = room_at(engines[0])
    for engine in engines:
        assert (await post(fleet, engine, chat(n=2, **room))).status_code == 400
        assert (await post(fleet, engine, chat(**room), "/v1/messages")).status_code == 400


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/completions", completion()), ("/v1/embeddings", {"input": "hi"})]
)
async def test_an_ascend_decoder_dies_of_a_local_prefill(fleet, path, body):
    (prefiller, decoder), first = await pair(fleet, connector="ascend"), chat()
    assert_right(await post(fleet, decoder, first | await prefill(fleet, prefiller, first)), first)
    assert (await post(fleet, prefiller, body, path)).status_code == 200
    assert (await post(fleet, decoder, body, path)).status_code == 500
    assert (await fleet.http.get(decoder.url + "/health")).status_code == 503


async def test_an_ascend_prefiller_keeps_no_kv_after_a_stop(fleet):
    prefiller, _ = await pair(fleet, connector="ascend")
    body = completion(prompt="one", max_tokens=1)
    body["stop_token_ids"] = tokenize(expected(body))
    assert await prefill(fleet, prefiller, body) == {"kv_transfer_params": None}
    assert prefiller.held == 0


async def test_a_mooncake_decoder_holds_its_blocks_until_a_prefill_finishes(fleet):
    prefiller, decoder = await pair(fleet, connector="mooncake")
    prefiller.fail("stall")
    legs = [
        fleet.later(post(fleet, prefiller, chat(**PREFILL_LEG))),
        fleet.later(post(fleet, decoder, chat(**await decode_leg(fleet, prefiller)))),
    ]
    await until(lambda: prefiller.running and any(e.path == "/sim/kv" for e in prefiller.seen))
    for leg in legs:
        leg.cancel()
    await until(lambda: not prefiller.running and not decoder.running)
    assert decoder.held == 1
    await post(fleet, prefiller, chat(**PREFILL_LEG))
    await until(lambda: (prefiller.held, decoder.held) == (0, 0))


async def test_vllms_messages_drop_min_tokens_and_the_billing_block(fleet):
    engine, body = await fleet.engine(model="smol"), chat(min_tokens=99)
    texts = []
    for first in ("x-anthropic-billing-header: 1", "x-anthropic-billing-header: 2", "other"):
        system = [{"type": "text", "text": text} for text in (first, "Be brief.")]
        reply = await post(fleet, engine, body | {"system": system}, "/v1/messages")
        texts.append(reply.json()["content"])
    assert texts[0] == texts[1] != texts[2]


async def test_comments_come_while_a_slow_engine_has_no_token(fleet):
    engine = await fleet.engine(model="smol", sse_keep_alive_interval=0.02)
    engine.fail("slow", seconds=0.1)
    began = time.monotonic()
    response = await post(fleet, engine, chat(stream=True))
    comments, _, events = response.text.partition("data: ")
    assert time.monotonic() - began >= 0.1
    assert comments.startswith(": keep-alive\n\n")
    assert '"role"' in events.partition("\n")[0]
    assert "keep-alive" not in events


async def test_an_older_parser_loses_ids_but_no_text(fleet):
    engine = await fleet.engine(model="smol", drops_held_ids=True, token_time=0)
    body = chat(stream=True, return_token_ids=True, max_tokens=100, ignore_eos=True)
    response = await post(fleet, engine, body)
    assert_right(response, body)
    ids = [i for event in events_of(response) for i in event["choices"][0].get("token_ids", [])]
    assert 0 < len(detokenize(ids)) < len(text_of(response))


async def test_pulls_fail_from_the_named_prefiller_only(fleet):
    bad, good, decoder = [await fleet.engine(model="smol") for _ in range(3)]
    fault = {"kind": "untransferable", "peer": bad.address, "times": None}
    await fleet.http.post(decoder.url + "/sim/faults", json=fault)
    body, streamed = chat(), chat(stream=True)
    assert_right(await post(fleet, decoder, body), body)
    assert_right(await post(fleet, decoder, body | await prefill(fleet, good, body)), body)
    assert (await post(fleet, decoder, body | await prefill(fleet, bad, body))).status_code == 500
    response = await post(fleet, decoder, streamed | await prefill(fleet, bad, streamed))
    role, error = events_of(response)
    assert (role["choices"][0]["delta"]["role"], error["error"]["code"]) == ("assistant", 500)


async def test_health_hangs_while_tokens_flow_and_are_counted(fleet):
    engine, body = await fleet.engine(model="smol"), chat()
    engine.fail("slow_health")
    health = fleet.later(fleet.http.get(engine.url + "/health"))
    await until(lambda: engine.seen)
    assert_right(await post(fleet, engine, body), body)
    engine.fail("stall", after=5)
    fleet.later(post(fleet, engine, chat()))
    await until(lambda: engine.engine.generated_tokens == 17)
    page = (await fleet.http.get(engine.url + "/metrics")).text
    assert 'vllm:generation_tokens_total{engine="0",model_name="smol"} 17.0' in page
    assert not health.done()
    engine.heal()
    assert (await health).status_code == 200
