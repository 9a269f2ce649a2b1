"""What a continuation relies on, and the hazards that it must avoid."""

import pytest

from proxy.sim import model
from proxy.sim.tokens import THINK_END, bytes_of, detokenize, id_of, tokenize
from tests.support.requests import chat, completion, events_of, expected, path_of, text_of

WITH_IDS = {"stream": True, "return_token_ids": True}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


async def ask(fleet, engine, body):
    return await fleet.http.post(engine.url + path_of(body), json=body)


def choices_of(response):
    return [choice for event in events_of(response) for choice in event["choices"]]


def ids_of(choices):
    return [each for choice in choices for each in choice.get("token_ids") or []]


@pytest.mark.parametrize("seed", range(8))
def test_any_prefix_of_an_answer_is_continued_to_the_same_end(seed):
    prompt = tokenize(f"{seed} and so it was")
    answer = [id_of(token) for token in model.generate(model.kv_of(prompt))]
    assert len(answer) > 32
    for cut in [*range(30), *range(len(answer) - 10, len(answer))]:
        context = prompt + answer[:cut]
        assert [id_of(token) for token in model.generate(model.kv_of(context))] == answer[cut:]
        if "\ufffd" not in detokenize(context):
            assert tokenize(detokenize(context)) == context


@pytest.mark.parametrize("tokens_per_event", [1, 3])
async def test_the_text_is_as_expected_wherever_the_limit_falls(fleet, tokens_per_event):
    engine = await fleet.engine(tokens_per_event=tokens_per_event, token_time=0)
    for limit in [*range(1, 40), None]:
        body = chat(max_tokens=limit, stream=True)
        assert text_of(await ask(fleet, engine, body)) == expected(body)


async def test_a_prompt_that_ends_inside_a_character_is_repeated(fleet):
    body = completion(prompt=tokenize("smile🙂")[:-2], max_tokens=2, stream=True)
    choices = choices_of(await ask(fleet, await fleet.engine(), body))
    assert [choice["text"] for choice in choices] == ["", "smile🙂"]


async def test_a_chat_is_continued_from_text_when_its_ids_are_ignored(fleet):
    engine, body = await fleet.engine(ignore_prompt_ids=True), chat(max_tokens=None)
    start = expected(body | {"max_tokens": 9})
    rest = body | {
        "messages": [*body["messages"], {"role": "assistant", "content": start}],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "kv_transfer_params": {"prompt_token_ids": [1]},
    }
    assert start + text_of(await ask(fleet, engine, rest)) == expected(body)


async def test_text_is_held_back_for_a_stop_string_until_the_finish(fleet):
    engine, body = await fleet.engine(), completion(prompt="a tale", max_tokens=30, **WITH_IDS)
    text = expected(body)
    stop = text[20:32]
    choices = choices_of(await ask(fleet, engine, body | {"stop": stop}))
    assert (choices[0]["text"], choices[-1]["stop_reason"]) == ("", stop)
    assert "".join(choice["text"] for choice in choices) == text[:20]
    kept = body | {"stop": [stop], "include_stop_str_in_output": True}
    assert text_of(await ask(fleet, engine, kept)) == text[:32]
    engine.fail("evict", after=3)
    last = choices_of(await ask(fleet, engine, body | {"stop": "x" * 50}))[-1]
    assert (last["text"], last["stop_reason"]) == (expected(body | {"max_tokens": 3}), "recomputed")


async def test_echo_is_left_out_with_ids_and_logprobs_have_offsets(fleet):
    engine, body = await fleet.engine(), completion(echo=True)
    assert text_of(await ask(fleet, engine, body)) == body["prompt"] + expected(body)
    choices = choices_of(await ask(fleet, engine, body | WITH_IDS | {"logprobs": 1}))
    texts = [choice["text"] for choice in choices]
    assert "".join(texts) == expected(body)
    offsets = [[len("".join(texts[:at]))] for at in range(12)]
    assert [choice["logprobs"]["text_offset"] for choice in choices] == offsets


async def test_a_continuation_from_ids_lands_in_the_right_phase(fleet):
    engine = await fleet.engine(reasoning=True, calls_tools=True)
    body = chat(max_tokens=None, tools=TOOLS, **WITH_IDS)
    response = await ask(fleet, engine, body)
    prompt, choices = events_of(response)[0]["prompt_token_ids"], choices_of(response)[1:]
    assert "reasoning" in choices[7]["delta"]
    assert (choices[8]["delta"], bytes_of(choices[8]["token_ids"])) == ({}, THINK_END)
    assert choices[15]["delta"]["tool_calls"][0]["function"] == {"name": "look"}
    assert choices[-1]["finish_reason"] == "tool_calls"
    for cut in (8, 9):
        params = {"kv_transfer_params": {"prompt_token_ids": prompt + ids_of(choices[:cut])}}
        rest = choices_of(await ask(fleet, engine, body | params))[1:]
        assert ids_of(rest) == ids_of(choices[cut:])
        assert rest[: 15 - cut] == choices[cut:15]


async def test_an_engine_can_lack_ids_and_detokenize(fleet):
    engine = await fleet.engine(no_token_ids=True, no_detokenize=True)
    assert ids_of(choices_of(await ask(fleet, engine, chat(**WITH_IDS)))) == []
    response = await fleet.http.post(engine.url + "/detokenize", json={"tokens": [1]})
    assert response.status_code == 404
