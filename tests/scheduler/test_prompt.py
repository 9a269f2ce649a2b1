"""The prefix hashes follow what an engine sees, and nothing else."""

import json
import random

import pytest

from proxy.protocol.body import Body

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"a": 1, "b": ["é"]}}}


def hashes(fields, **style):
    body = Body.parse(json.dumps(fields, **style).encode())
    return body.prompt.prefixes.salted(body.salt)


def conversation(turns=3):
    roles = ["system", *["user", "assistant"] * turns][:-1]
    messages = [{"role": role, "content": f"{n} é/\n" * 200} for n, role in enumerate(roles)]
    return {"model": "é", "tools": [TOOL], "messages": messages}


def respelt(value, rng):
    if isinstance(value, list):
        return [respelt(each, rng) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {name: respelt(each, rng) for name, each in value.items()}
    if "role" in fields:
        part = {"type": "text", "text": fields["content"]}
        cached = part | {"cache_control": {"type": "ephemeral"}}
        fields["content"] = rng.choice([fields["content"], [part], [cached]])
        fields |= rng.choice([{}, {"name": None}, {"tool_calls": []}, {"refusal": None}])
    return dict(rng.sample(list(fields.items()), len(fields)))


@pytest.mark.parametrize("seed", range(20))
def test_the_spelling_does_not_matter(seed):
    rng = random.Random(seed)
    style = {"indent": rng.choice([None, 0, 2]), "ensure_ascii": rng.random() < 0.5}
    assert hashes(respelt(conversation(), rng), **style) == hashes(conversation())


@pytest.mark.parametrize("change", [{"model": "b"}, {"cache_salt": "s"}, {"tools": [TOOL] * 2}])
def test_what_the_engine_sees_does(change):
    assert not set(hashes(conversation() | change)) & set(hashes(conversation()))


async def test_a_coding_agents_turns_stay_with_one_prefiller(fleet):
    await fleet.up(3, 1)
    chosen = set()
    for turn in range(1, 7):
        texts = (f"x-anthropic-billing-header: cch={turn};", "Write good code. " * 200)
        body = {
            "model": "sim",
            "max_tokens": 2,
            "system": [{"type": "text", "text": text} for text in texts],
            "messages": conversation(turn)["messages"][1:],
        }
        chosen.add((await fleet.post("/v1/messages", body)).headers["x-prefill-backend"])
    assert len(chosen) == 1


def test_each_turn_of_a_tool_loop_has_the_end_of_the_one_before():
    items, before = [{"role": "user", "content": "Mend it."}], None
    for turn in range(5):
        fields = {"instructions": "Be brief. " * 3000, "input": items}
        prefixes = Body.parse(json.dumps(fields).encode()).prompt.prefixes
        if before:
            assert before.digests[-1] in prefixes.digests
            assert before.opening == prefixes.opening
        calls = [{"type": "function_call", "name": "f", "arguments": f"{turn}{n}"} for n in "abc"]
        outputs = [{"type": "function_call_output", "output": f"{turn}{n}"} for n in "abc"]
        thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
        items, before = [*items, thought, *calls, *outputs], prefixes


def test_questions_about_one_picture_share_a_prefix_and_those_about_another_do_not():
    def asking(picture, question):
        image = {"type": "image_url", "image_url": {"url": "data:," + "A" * 9000 + picture}}
        content = [image, {"type": "text", "text": question}]
        return set(hashes({"messages": [{"role": "user", "content": content}]}))

    assert asking("1", "What?") & asking("1", "Why?")
    assert not asking("1", "What?") & asking("2", "What?")
