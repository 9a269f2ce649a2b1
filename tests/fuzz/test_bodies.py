"""Request bodies, against the standard library's JSON parser."""

import contextlib
import json

from hypothesis import given
from hypothesis import strategies as st

from proxy.config.settings import Settings
from proxy.protocol.body import MAX_COPIED_BYTES, TRANSFER_PARAMS, Body
from proxy.protocol.errors import Failure
from proxy.protocol.order import Order, SamplingOptions, StopConditions
from proxy.protocol.routes import ROUTES
from proxy.relay.hints import MAX_PRIORITY, read_hints
from proxy.store.view import View
from tests.support.fuzz import damaged, fuzzed, json_of, made_of, written

VIEW = View(Settings())
TEXTS = made_of(*'a,"\\[]é😀\n\0', "image", "assistant", "nan", "1", most=3)
KNOWN = """model messages input prompt token_ids tools content type role priority n echo stream
    vllm_xargs sampling_params extra_args kv_transfer_params max_tokens"""
NAMES = TEXTS | st.sampled_from(KNOWN.split())
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    TEXTS,
    st.sampled_from(["nan", "inf", "1e400", "null", 10**400]),
)
VALUES = json_of(LEAVES, NAMES)
BODIES = st.dictionaries(NAMES, VALUES, max_size=5)
ID_LISTS = st.lists(st.integers(0, 99), min_size=1, max_size=3)


def inspect(body):
    """Does all that the relay does with a body before an engine has seen it."""
    prefixes = body.prompt.prefixes
    assert len(prefixes.salted(body.salt)) == len(prefixes.lengths)
    assert body.prompt.tokens >= 0
    hints = read_hints({b"x-session-id": b"s"}, body, VIEW, True, None)
    assert abs(hints.priority) <= MAX_PRIORITY
    for route in ROUTES:
        assert route.count_sequences(body) >= 1
        if not (route.obstacle(body) or route.vllm_obstacle(body)):
            route.one_token(body).pieces()


def cleaned(fields, depth=2):
    holders = ("vllm_xargs", "sampling_params", "extra_args") if depth else ()
    return {
        name: cleaned(value, depth - 1) if name in holders and isinstance(value, dict) else value
        for name, value in fields.items()
        if name != TRANSFER_PARAMS
    }


@fuzzed
@given(BODIES, st.sets(NAMES, max_size=2), NAMES, VALUES, st.data())
def test_a_spliced_body_means_what_a_rewritten_one_would(fields, large, dropped, new, data):
    fields |= dict.fromkeys(large, "x" * MAX_COPIED_BYTES)
    body = Body.parse(data.draw(written(fields)))
    inspect(body)
    wanted = cleaned(fields) | {"stream": new}
    wanted.pop(dropped, None)
    changed = body.changed(without=(dropped,), stream=new)
    assert json.loads(changed.encode()) == json.loads(b"".join(changed.pieces())) == wanted
    assert json.loads(body.encode()) == cleaned(fields)


@fuzzed
@given(BODIES, st.data())
def test_a_damaged_body_is_refused_or_is_still_json(fields, data):
    text = data.draw(damaged(data.draw(written(fields)), b"\\ud83d", b"e999", b'"', b"[", b" "))
    try:
        body = Body.parse(text)
        inspect(body)
    except Failure as failure:
        assert failure.status == 400
    else:
        assert json.loads(b"".join(body.pieces()).decode(errors="replace")) == cleaned(
            json.loads(text.decode("utf-8-sig", errors="replace"))
        )


@fuzzed
@given(st.lists(TEXTS, min_size=1) | st.lists(ID_LISTS, min_size=1), st.booleans(), st.data())
def test_prompts_are_told_apart(prompts, is_alone, data):
    body = Body.parse(data.draw(written({"prompt": prompts[0] if is_alone else prompts})))
    found = [json.loads(bytes(prompt)) for prompt in body.prompts()]
    assert found == (prompts[:1] if is_alone else prompts)


@fuzzed
@given(st.lists(st.integers(0, 1500), min_size=2, max_size=6), st.data())
def test_a_turn_has_the_mark_of_the_turn_before_and_not_of_another_past(sizes, data):
    def prefixes(messages):
        return Body.parse(json.dumps({"messages": messages}).encode()).prompt.prefixes.digests

    *past, answer = [{"role": "user", "content": "x" * size} for size in sizes]
    turn = [answer | {"role": "assistant"}, {"role": "user", "content": data.draw(TEXTS)}]
    assert prefixes(past)[-1] in prefixes(past + turn)
    assert not set(prefixes([{"role": "system"}, *past, *turn])) & set(prefixes(past + turn))


def options_of(shape):
    return st.dictionaries(st.sampled_from(shape.__struct_fields__), LEAVES | ID_LISTS, max_size=1)


@fuzzed
@given(ID_LISTS, options_of(SamplingOptions), options_of(StopConditions), st.data())
def test_an_order_is_refused_or_loses_no_option(ids, sampling, stops, data):
    fields = {"token_ids": ids, "sampling_options": sampling, "stop_conditions": stops}
    with contextlib.suppress(Failure):
        body = Body.parse(data.draw(written(fields)))
        completion = json.loads(Order.read(body).completion(body, 5).encode())
        assert completion["prompt"] == ids
        assert None not in completion.values()
