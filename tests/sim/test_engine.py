"""The simulator against what real vLLM was recorded doing."""

import pytest

from proxy.sim.cache import PrefixCache
from tests.sim.helpers import post, prefill, shapes
from tests.support.basics import capture, until
from tests.support.requests import chat, completion, expected, text_of


@pytest.fixture
async def pair(fleet):
    return [await fleet.engine(model="smol", max_model_len=2048) for _ in range(2)]


@pytest.mark.parametrize(
    "name",
    [
        "prefill_chat",
        "prefill_completions",
        "decode_chat_nonstream",
        "decode_chat_nonstream_token_ids",
        "decode_chat_stream",
        "decode_chat_stream_include_usage",
        "decode_chat_stream_token_ids",
        "decode_completions_nonstream",
        "decode_completions_stream",
        "decode_completions_stream_include_usage",
        "decode_completions_stream_token_ids",
        "decode_chat_nonstream_logprobs",
        "decode_chat_stream_continuous_usage",
        "decode_chat_stream_logprobs",
        "decode_chat_tool_named_nonstream",
        "decode_chat_tool_named_stream",
        "decode_chat_tool_required_stream",
        "decode_completions_stream_continuous_usage",
        "detokenize",
        "tokenize_chat",
        "tokenize_prompt",
        "midstream_abort_by_pause",
        "error_400_max_tokens_too_large_decode_only",
        "error_400_min_tokens_over_max_tokens",
        "error_400_missing_messages",
        "error_400_stream_options_without_stream",
        "error_prefiller_dead_completions_stream",
        "error_prefiller_dead_nonstream",
        "error_prefiller_dead_stream",
    ],
)
async def test_an_answer_has_the_recorded_shape(fleet, pair, name):
    request, recorded = capture(name)["request"], capture(name)["response"]
    body = request["body"]
    if body.get("kv_transfer_params", {}).get("do_remote_prefill"):
        body |= await prefill(fleet, pair[0], body)
    if "prefiller_dead" in name:
        await pair[0].kill()
    if "abort" in name:
        pair[1].fail("abort", after=3)
    response = await post(fleet, pair[1], body, request["path"])
    assert response.status_code == recorded["status"]
    assert response.headers["content-type"] == dict(recorded["headers"])["content-type"]
    assert shapes(response.text) == shapes(recorded["body"])


async def test_parameters_used_twice_give_a_wrong_answer_with_status_200(fleet, pair):
    body = chat()
    params = await prefill(fleet, pair[0], body)
    first, second = [await post(fleet, pair[1], body | params) for _ in range(2)]
    assert (text_of(first), second.status_code) == (expected(body), 200)
    assert text_of(second) != expected(body)


async def test_a_second_prompt_is_decoded_from_the_first_ones_kv(fleet, pair):
    body = completion(prompt=["one", "two"])
    response = await post(fleet, pair[1], body | await prefill(fleet, pair[0], body))
    assert text_of(response, 1) == expected(completion(prompt="one"))


async def test_a_second_choice_leaves_blocks_held(fleet, pair):
    body = chat(n=2)
    await post(fleet, pair[1], body | await prefill(fleet, pair[0], body))
    assert pair[0].held == 1


async def test_a_rejected_request_frees_the_blocks(fleet, pair):
    recorded, params = capture("error_404_unknown_model"), await prefill(fleet, pair[0], chat())
    url = pair[1].url + "/v1/completions"
    response = await fleet.http.post(url, json=recorded["request"]["body"] | params)
    assert (response.status_code, pair[0].held) == (404, 0)
    assert shapes(response.text) == shapes(recorded["response"]["body"])


async def test_bad_parameters_kill_the_engine_but_not_its_model_list(fleet, pair):
    await post(fleet, pair[0], chat(kv_transfer_params={"do_remote_prefill": True}))
    replies = [await fleet.http.get(pair[0].url + path) for path in ("/health", "/v1/models")]
    assert [reply.status_code for reply in replies] == [503, 200]


async def test_faults_are_ordered_and_healed_over_http(fleet, pair):
    faults = pair[0].url + "/sim/faults"
    assert (await fleet.http.post(faults, json={"kind": "melt"})).status_code == 400
    await fleet.http.post(faults, json={"kind": "status", "status": 429, "times": 2})
    assert [(await post(fleet, pair[0], chat())).status_code for _ in range(3)] == [429, 429, 200]
    await fleet.http.post(faults, json={"kind": "freeze"})
    asking = fleet.later(post(fleet, pair[0], chat()))
    await until(lambda: len(pair[0].requests) == 4)
    assert not asking.done()
    await fleet.http.delete(faults)
    assert (await asking).status_code == 200


def test_the_cache_finds_whole_blocks_of_a_prefix_and_evicts_the_oldest():
    cache, prompt = PrefixCache(capacity=4), list(range(100))
    assert [cache.admit(prompt), cache.admit(prompt), cache.admit(prompt[:70] + [0] * 9)] == [
        0,
        96,
        64,
    ]
    assert cache.admit(prompt, salt="another tenant") == 0
    assert cache.admit(prompt) == 32
