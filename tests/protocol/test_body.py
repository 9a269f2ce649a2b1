import json

import pydantic
import pytest

from proxy.config.fleet import FleetConfig
from proxy.protocol.body import Body
from proxy.protocol.errors import Failure
from proxy.protocol.prompt import MEDIA_TOKENS
from proxy.protocol.request import Request
from proxy.protocol.routes import ROUTES
from proxy.scheduler.cost import Cost, cost_of

COMPLETIONS = next(route for route in ROUTES if route.path == "/v1/completions")


def body(**fields):
    return Body.parse(json.dumps(fields).encode())


def request(**fields):
    return Request(COMPLETIONS, b"", [], body(**fields))


@pytest.mark.parametrize(
    "word",
    [
        True,
        False,
        1,
        0,
        1.0,
        0.0,
        "1",
        "0",
        "True",
        "FALSE",
        "t",
        "f",
        "y",
        "n",
        "yes",
        "No",
        "on",
        "off",
    ],
)
def test_a_switch_means_what_it_does_to_an_engine(word):
    meant = pydantic.TypeAdapter(bool).validate_python(word)
    given = body(stream=word, store=word, stream_options={"include_usage": word})
    assert {given.is_streamed, given.streams_usage, given.is_on("store", default=True)} == {meant}


@pytest.mark.parametrize("default", [False, True])
def test_a_switch_that_is_null_or_absent_has_its_default(default):
    assert body(echo=None).is_on("echo", default) == body().is_on("echo", default) == default


def test_values_keep_their_bytes():
    data = b'{"a":1.10,"b":12345678901234567890123,"c":"\\u00e9\xc3\xa9","d":[ 1, {"z":1,"y":2} ]}'
    assert Body.parse(data).encode() == data


@pytest.mark.parametrize(
    "data",
    [
        b'{"kv_transfer_params": {"do_remote_prefill": true}}',
        b'{"kv_transfer_param\\u0073": {"do_remote_prefill": true}}',
        b'{"kv_transfer_params": null, "kv_transfer_params": {"do_remote_prefill": true}}',
        b'{"vllm_xargs": {"kv_transfer_params": "x", "kept": 1}}',
        b'{"sampling_params": {"extra_args": {"kv_transfer_params": {}}, "kept": 1}}',
    ],
)
def test_a_clients_transfer_parameters_are_dropped_however_written(data):
    encoded = Body.parse(data).encode()
    assert b"kv_transfer" not in encoded
    assert (b"kept" in encoded) == (b"kept" in data)


@pytest.mark.parametrize(
    ("fields", "can"),
    [
        ({"prompt": "[a], [b]"}, True),
        ({"prompt": ["a"]}, True),
        ({"prompt": [1, 2, 3]}, True),
        ({"prompt": [[1, 2, 3]]}, True),
        ({"prompt": []}, True),
        ({"n": 1, "best_of": None, "use_beam_search": False, "echo": True}, True),
        ({"n": 1.0, "best_of": "1"}, True),
        ({"logprobs": 1}, True),
        ({"use_beam_search": 0, "echo": "false", "logprobs": 1}, True),
        ({"use_beam_search": "yes"}, False),
        ({"prompt": ["a", "b"]}, False),
        ({"prompt": [[1], [2]]}, False),
        ({"n": 2}, False),
        ({"n": "2"}, False),
        ({"best_of": 2}, False),
        ({"use_beam_search": True}, False),
        ({"prompt_logprobs": 0}, False),
        ({"echo": True, "logprobs": 0}, False),
    ],
)
def test_only_one_sequence_goes_through_a_prefiller(fields, can):
    assert (not COMPLETIONS.obstacle(body(**fields))) == can
    assert (not COMPLETIONS.obstacle(Body.parse(json.dumps(fields, indent=80).encode()))) == can


@pytest.mark.parametrize(
    "data",
    [b'{"a": NaN}', b"// a note\n{}", b"{'a': 1}", b"```json\n{}\n```", "{}".encode("utf-16")],
)
def test_a_mistake_in_json_is_refused_with_its_position(data):
    with pytest.raises(Failure, match=r"not valid JSON: .*\(byte \d+\)"):
        Body.parse(data)


def test_extra_arguments_that_cannot_be_inspected_are_refused():
    with pytest.raises(Failure, match="not valid JSON"):
        Body.parse(b'{"vllm_xargs": {"\xed\xa0\x80": 1, "kv_transfer_params": {}}}')


def test_a_body_of_countless_elements_is_not_taken_apart():
    crowded = body(prompt=["abcd"] * 100_000, messages=[{"content": [{"type": "image"}]}] * 100_000)
    assert len(crowded.prompts()) == 2
    assert COMPLETIONS.obstacle(crowded)
    assert COMPLETIONS.count_sequences(crowded) == 100_000
    assert crowded.prompt.tokens == pytest.approx(len(crowded.encode()) / 4, rel=0.01)


def test_text_is_estimated_and_ids_are_counted():
    assert body(prompt="x" * 4000).prompt.tokens == 1000
    assert body(prompt=[123456] * 300).prompt.tokens == 300
    assert body(prompt=[[1, 2], [3]]).prompt.tokens == 3
    assert 2000 < body(messages=[{"content": "x" * 4000}], tools=["y" * 4000]).prompt.tokens < 2010


def places_of_a_picture(data):
    """Bodies that hold one picture, and next to no text."""
    url = "data:image/png;base64," + data
    block = {"type": "image", "source": {"type": "base64", "data": data}}
    part = {"type": "input_image", "image_url": url}
    chat_part = {"type": "image_url", "image_url": {"url": url}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [block]}
    return [
        {"messages": [{"role": "user", "content": [chat_part]}]},
        {"messages": [{"role": "tool", "content": [{"image_url": url}]}]},
        {"messages": [{"role": "user", "content": [result]}]},
        {"messages": [{"role": "user", "name": 7, "content": [result]}]},
        {"messages": [[{"role": "user", "content": [chat_part]}]]},
        {"input": [{"type": "function_call_output", "output": [part]}]},
        {"query": "Which?", "documents": {"content": [chat_part]}},
        {"inputs": [{"content": [chat_part]}]},
        {"images": [url]},
    ]


@pytest.mark.parametrize("size", [450_000, 15_000_000])
def test_a_picture_counts_a_fixed_amount_wherever_it_stands(size):
    for fields in places_of_a_picture("A" * size):
        assert 0 <= body(**fields).prompt.tokens - MEDIA_TOKENS < 30, str(fields)[:100]


@pytest.mark.parametrize("characters", [2000, 1_000_000])
@pytest.mark.parametrize(
    "shape",
    [
        lambda text: {"prompt": text},
        lambda text: {"texts": [text]},
        lambda text: {"input": text},
        lambda text: {"input": [text[:1000], text[1000:]]},
        lambda text: {"queries": "a", "items": [text]},
        lambda text: {"questions": {"q": {"criteria": text}}},
        lambda text: {"messages": [{"role": "assistant", "reasoning": text}]},
        lambda text: {"input": [{"type": "function_call_output", "output": text}]},
    ],
)
def test_text_counts_on_every_route_and_however_it_is_escaped(shape, characters):
    for escapes in (True, False):
        data = json.dumps(shape("ж" * characters), ensure_ascii=escapes).encode()
        assert Body.parse(data).prompt.tokens == pytest.approx(characters / 2, abs=12)


@pytest.mark.parametrize("name", ["input", "token_ids", "input_ids", "tokens"])
def test_ids_count_one_each_on_every_route(name):
    assert body(**{name: [123456] * 300}).prompt.tokens == 300


@pytest.mark.parametrize("odd", [None, 7, "x", {}, [7], [{"content": [7, {"type": 7}]}]])
def test_what_the_engine_will_reject_still_has_a_cost(odd):
    assert cost_of(request(messages=odd, prompt=odd, tools=odd), FleetConfig()).decode > 0


def test_costs_follow_the_settings():
    assert cost_of(request(prompt=[1] * 2000), FleetConfig()) == Cost(
        2000, prefill=189, decode=2256
    )
    cheap = FleetConfig(prefill_base_cost=10, prefill_token_cost=0.01)
    assert cost_of(request(prompt=[1] * 2000), cheap).prefill == 30


def test_a_table_in_the_text_hides_no_picture_and_a_chats_documents_count():
    parts = places_of_a_picture("A" * 450_000)[0]["messages"][0]["content"]
    table = {"type": "text", "text": "1," * 120_000}
    assert body(messages=[{"content": [table, *parts]}]).prompt.tokens < 62_000
    documents = [{"source": "https://example.com", "contents": "x" * 40_000}]
    prompt = body(messages=[], documents=documents).prompt
    assert (prompt.tokens > 10_000, prompt.may_differ) == (True, False)


def test_each_part_of_a_list_gets_its_own_of_sglangs_fields():
    whole = body(prompt=["a", "b"], n=2, lora_path=["x", "y"], rid="r")
    parts = [json.loads(COMPLETIONS.one_choice(whole, index).encode()) for index in range(4)]
    assert [each["prompt"] + each["lora_path"] for each in parts] == ["ax", "ax", "by", "by"]
    assert len({each["rid"] for each in parts}) == 4
