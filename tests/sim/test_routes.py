"""The routes other than chat and completions."""

import json

import openai
import pytest

from proxy.sim.tokens import detokenize, tokenize
from tests.sim.helpers import FOR_DECODE, post, shapes
from tests.support.basics import capture
from tests.support.requests import chat, completion, events_of, expected


@pytest.mark.parametrize("route", ["messages", "responses"])
@pytest.mark.parametrize("mode", ["stream", "nonstream"])
async def test_both_legs_have_the_recorded_shape(fleet, route, mode):
    params = {"do_remote_decode": True}
    for name in (f"prefill_{route}", f"decode_{route}_{mode}"):
        request, recorded = capture(name)["request"], capture(name)["response"]
        body = request["body"] | {"kv_transfer_params": params}
        response = await post(fleet, await fleet.engine(model="smol"), body, request["path"])
        # A token that is only part of a character has no event on these routes.
        ours, theirs = (map(repr, shapes(text)) for text in (response.text, recorded["body"]))
        assert list(dict.fromkeys(ours)) == list(dict.fromkeys(theirs))
        if name.startswith("prefill"):
            params = response.json()["kv_transfer_params"]


async def test_the_openai_client_reads_responses_and_embeddings(fleet):
    engine, body = await fleet.engine(), chat()
    client = openai.AsyncOpenAI(base_url=engine.url + "/v1", api_key="-", http_client=fleet.http)
    asked = {"model": "sim", "input": body["messages"], "max_output_tokens": 12}
    assert (await client.responses.create(**asked)).output_text == expected(body)
    async with client.responses.stream(**asked) as stream:
        assert (await stream.get_final_response()).output_text == expected(body)
    first, second = (await client.embeddings.create(model="sim", input=["a", "a"])).data
    assert first.embedding == second.embedding


async def test_generate_transfers_kv_and_streams_ids(fleet):
    prefiller, decoder = [await fleet.engine(model="smol") for _ in range(2)]
    path, body = "/inference/v1/generate", completion()
    asked = {"token_ids": tokenize(body["prompt"]), "sampling_params": {"max_tokens": 1}}
    reply = (await post(fleet, prefiller, asked | FOR_DECODE, path)).json()
    asked |= {"kv_transfer_params": reply["kv_transfer_params"], "sampling_params": {}}
    events = events_of(await post(fleet, decoder, asked | {"stream": True}, path))
    ids = [each for event in events for each in event["choices"][0]["token_ids"]]
    assert (detokenize(ids), prefiller.held) == (expected(body | {"max_tokens": 10000}), 0)


async def test_faults_take_each_routes_own_form(fleet):
    engine, body = await fleet.engine(model="smol"), chat(input="hi")
    engine.fail("evict", after=2)
    assert (await post(fleet, engine, body, "/v1/messages")).json()["stop_sequence"] == "recomputed"
    engine.fail("status")
    assert (await post(fleet, engine, body, "/v1/messages")).json()["type"] == "error"
    for path in ("/v1/messages", "/v1/responses"):
        engine.fail("error", after=2)
        response = await post(fleet, engine, body | {"stream": True}, path)
        name, data = response.text.splitlines()[-3:-1]
        assert (name, json.loads(data.removeprefix("data: "))["type"]) == ("event: error", "error")


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/score", {"text_1": "a", "text_2": ["b", "c"]}, "data"),
        ("/v2/rerank", {"query": "a", "documents": ["b", "c"]}, "results"),
        ("/v1/messages/count_tokens", chat(), "input_tokens"),
    ],
)
async def test_a_single_engine_route_is_deterministic(fleet, path, body, field):
    engine = await fleet.engine(model="smol")
    first, second = [(await post(fleet, engine, body, path)).json()[field] for _ in range(2)]
    assert first == second
    assert (await post(fleet, engine, {}, path)).status_code == 400
