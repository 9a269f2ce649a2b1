"""An interrupted answer must equal what one engine says without any interruption."""

import json
import re

import pytest

from proxy.protocol.body import Body
from proxy.protocol.errors import Reply
from proxy.protocol.request import Request
from proxy.protocol.routes import ROUTES
from proxy.relay.continuation.chunk import Chunk
from proxy.relay.continuation.completions import CompletionAnswer
from tests.support.basics import until
from tests.support.requests import (
    assert_right,
    chat,
    completion,
    events_of,
    expected,
    path_of,
    text_of,
)

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
LONG = {"max_tokens": 40, "ignore_eos": True}

both_routes = pytest.mark.parametrize("make", [chat, completion])
every_shape = pytest.mark.parametrize(
    ("make", "shape"),
    [(chat, {}), (chat, USAGE), (completion, {}), (completion, USAGE)],
    ids=["chat", "chat stream", "completion", "completion stream"],
)


def summary(response):
    """All that a client can learn from an answer, however it was cut into events."""
    assert response.status_code == 200, response.text
    events = events_of(response)
    assert not any("error" in event for event in events), events[-1]
    chunks = [Chunk(event) for event in events]
    said = [chunk.choice.get("message") or chunk.said for chunk in chunks]
    usage = events[-1].get("usage") or {}
    logprobs = [chunk.choice.get("logprobs") or {} for chunk in chunks]
    return {
        **{
            f: "".join(each.get(f) or "" for each in said) for f in ("reasoning", "content", "text")
        },
        "heads": len({(event["id"], event["created"]) for event in events}),
        "roles": sum("role" in each for each in said),
        "ends": [
            (c.choice["finish_reason"], c.choice["stop_reason"]) for c in chunks if c.is_finish
        ],
        "usage": [usage.get(f"{part}_tokens") for part in ("prompt", "completion", "total")],
        "ids": [each for chunk in chunks for each in chunk.ids or ()],
        "prompts": [
            ids for c in chunks for h in (c.fields, c.choice) if (ids := h.get("prompt_token_ids"))
        ],
        "logprobs": {
            name: [entry for each in logprobs for entry in each.get(name) or ()]
            for name in ("content", "tokens", "token_logprobs", "text_offset")
        },
    }


class Pair:
    """A fleet whose answering engines share their faults, and one engine that has none."""

    def __init__(self, fleet):
        self.fleet = fleet

    async def up(self, p=1, d=2, mixed=0, flags="", **settings):
        settings = {"token_time": 0} | settings
        await self.fleet.up(p, d, mixed, flags=flags, **settings)
        self.plain = await self.fleet.engine(**settings)
        self.faulty = self.fleet.share_faults(self.fleet.decoders + self.fleet.mixed)

    async def uninterrupted(self, body):
        return summary(await self.fleet.http.post(self.plain.url + path_of(body), json=body))

    async def interrupted(self, body, *faults):
        self.faulty.heal()
        for kind, after in faults:
            self.faulty.fail(kind, after=after)
        return await self.fleet.ask(body)

    async def assert_seamless(self, body, *faults):
        assert summary(await self.interrupted(body, *faults)) == await self.uninterrupted(body)

    def sent(self):
        return [seen.body for seen in self.fleet.prefillers[0].requests]


@pytest.fixture
def pair(fleet):
    return Pair(fleet)


@every_shape
@pytest.mark.parametrize("kind", ["cut", "end", "error", "evict", "abort"])
async def test_every_cause_is_seamless_even_twice(pair, make, shape, kind):
    await pair.up()
    await pair.assert_seamless(make(**LONG, **shape), (kind, 9), (kind, 7))
    assert sum(len(decoder.requests) for decoder in pair.fleet.decoders) == 3
    await pair.fleet.idle()


@every_shape
async def test_mixed_backends_continue_too(pair, make, shape):
    await pair.up(0, 0, mixed=2)
    await pair.assert_seamless(make(**LONG, **shape), ("evict", 9), ("cut", 7))


async def test_a_stall_is_continued(pair):
    await pair.up(flags="--stall-timeout 0.3")
    await pair.assert_seamless(chat(**LONG, **USAGE), ("stall", 9))


@every_shape
async def test_it_goes_on_from_the_ids_with_a_smaller_budget(pair, make, shape):
    await pair.up()
    body = make(max_tokens=40, min_tokens=40, **shape)
    whole = await pair.uninterrupted(body | {"return_token_ids": True})
    await pair.assert_seamless(body, ("evict", 20))
    (last,) = [
        seen.body
        for d in pair.fleet.decoders
        for seen in d.requests
        if seen.body["max_tokens"] < 40
    ]
    done = 40 - last["max_tokens"]
    assert (17 <= done <= 20, last["min_tokens"]) == (True, 40 - done)
    for leg in (pair.sent()[-1], last):
        context = leg["kv_transfer_params"].get("prompt_token_ids") or leg["prompt"]
        assert context == whole["prompts"][0] + whole["ids"][:done]
        assert leg.get("messages") == body.get("messages")


async def test_limits_are_those_of_the_route(pair):
    await pair.up()
    for body in (
        chat(max_tokens=None, **USAGE),
        chat(max_tokens=5, max_completion_tokens=20, **USAGE),
        completion(max_tokens=None, **USAGE),
    ):
        await pair.assert_seamless(body, ("cut", 9))
    decoded = [seen.body for each in pair.fleet.decoders for seen in each.requests]
    assert sum("messages" in body and body["max_tokens"] is None for body in decoded) == 2


OPTIONS = {
    "plain": {},
    "ids": {"return_token_ids": True},
    "logprobs": {"logprobs": 1},
    "continuous usage": {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
}


@every_shape
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
async def test_every_token_can_be_the_resume_point(pair, make, shape, options):
    await pair.up()
    options = options if shape or "stream_options" not in options else {}
    while "🙂" not in expected(body := make(max_tokens=12, **shape | options)):
        pass
    for after in range(12):
        await pair.assert_seamless(body, ("cut" if shape else "evict", after))


@both_routes
@pytest.mark.parametrize("no_detokenize", [False, True])
async def test_events_of_several_tokens_may_end_inside_a_character(pair, make, no_detokenize):
    await pair.up(tokens_per_event=3, no_detokenize=no_detokenize)
    while expected(body := make(**LONG, **USAGE)).count("🙂") < 2:
        pass
    for after in range(0, 40, 3):
        await pair.assert_seamless(body, ("cut", after))


async def test_an_id_that_the_client_has_seen_is_never_told_twice(pair):
    await pair.up(tokens_per_event=3)
    while expected(body := chat(**LONG, **USAGE, return_token_ids=True)).count("🙂") < 3:
        pass
    wanted, refusals = await pair.uninterrupted(body), 0
    for after in range(3, 40, 3):
        response = await pair.interrupted(body, ("cut", after))
        if "error" in events_of(response)[-1]:
            refusals += 1
        else:
            assert summary(response) == wanted
    assert refusals < 13


@every_shape
@pytest.mark.parametrize("include", [False, True])
async def test_a_stop_string_is_found_across_the_resume_point(pair, make, shape, include):
    await pair.up()
    body = make(**LONG, **shape, include_stop_str_in_output=include)
    body["stop"] = ["never said", expected(body)[40:52]]
    wanted = await pair.uninterrupted(body)
    assert wanted["ends"] == [("stop", body["stop"][1])]
    for after in range(wanted["usage"][1]):
        got = summary(await pair.interrupted(body, ("cut" if shape else "evict", after)))
        # The engine's text lags, so it may have made a few more tokens when the match is seen.
        assert 0 <= got["usage"][1] - wanted["usage"][1] <= 12
        assert got | {"usage": None} == wanted | {"usage": None}


async def test_a_stop_string_across_the_resume_point_counts_once_the_minimum_is_reached(pair):
    await pair.up()
    while not expected(body := completion(**LONG, **USAGE))[:60].isascii():
        pass
    body["stop"] = expected(body)[40:52]
    end = (await pair.uninterrupted(body))["usage"][1]
    body["min_tokens"] = end - 1
    for after in range(end - 4, end):
        response = await pair.interrupted(body, ("cut", after))
        assert body["stop"] not in summary(response)["text"]
        assert events_of(response)[-1]["usage"]["prompt_tokens_details"]


@every_shape
async def test_text_that_looks_like_an_event_does_no_harm(pair, make, shape):
    await pair.up()
    pair.fleet.http.headers["x-request-id"] = "metadata:42"
    await pair.assert_seamless(make(**LONG, **shape, logprobs=1), ("evict", 9))


async def test_a_continuation_does_not_report_its_own_first_attempt_as_cached(pair):
    await pair.up(0, 0, mixed=1)
    response = await pair.interrupted(completion(prompt="new words " * 200, **USAGE), ("cut", 5))
    assert events_of(response)[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("shape", [{}, USAGE])
async def test_reasoning_stays_reasoning_and_content_stays_content(pair, shape):
    await pair.up(reasoning=True)
    body = chat(max_tokens=16, **shape)
    wanted = await pair.uninterrupted(body)
    assert wanted["reasoning"]
    assert wanted["content"]
    for after in range(16):
        await pair.assert_seamless(body, ("evict", after), ("evict", 5))


PARTS = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
BY_TEXT = {
    "no ids, chat": ({"no_token_ids": True}, chat, {}),
    "no ids, completion": ({"no_token_ids": True}, completion, {}),
    "ids ignored": ({"ignore_prompt_ids": True}, chat, {}),
    "media": ({}, chat, {"messages": [{"role": "user", "content": PARTS}]}),
    "echo": ({}, completion, {"echo": True}),
    "a prefilled turn": (
        {"no_token_ids": True},
        chat,
        {
            "messages": [
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": PARTS[:1]},
            ],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ),
}


@pytest.mark.parametrize("shape", [{}, USAGE])
@pytest.mark.parametrize(("settings", "make", "fields"), BY_TEXT.values(), ids=BY_TEXT)
async def test_where_ids_do_not_work_the_text_does(pair, settings, make, fields, shape):
    await pair.up(**settings)
    body = make(**LONG, **shape, **fields)
    await pair.assert_seamless(body, *[("evict", 6)] * 12)
    for sent in pair.sent():
        assert sent.get("messages", [None])[0] == body.get("messages", [None])[0]
    await until(lambda: pair.fleet.prefillers[0].held == 0)


async def test_without_ids_limits_still_count_tokens_and_not_events(pair):
    await pair.up(0, 0, mixed=1, no_token_ids=True, tokens_per_event=3)
    while not expected(body := chat(max_tokens=15, **USAGE)).isascii():
        pass
    await pair.assert_seamless(body, ("cut", 7))


TOOLS = {"tools": [{"type": "function", "function": {"name": "weather"}}]}
WRONG_TO_CONTINUE = {
    "several choices on one engine": {"n": 2, "best_of": 2},
    "a grammar": {"response_format": {"type": "json_object"}},
    "a regex": {"structured_outputs": {"regex": "a+"}},
}


@pytest.mark.parametrize("fields", WRONG_TO_CONTINUE.values(), ids=WRONG_TO_CONTINUE)
async def test_what_cannot_be_continued_starts_again_or_ends_with_an_error(pair, fields):
    await pair.up(token_time=0.002)
    await pair.assert_seamless(chat(**fields), ("evict", 4))
    await pair.assert_seamless(chat(**fields, **USAGE), ("cut", 0))
    events = events_of(await pair.interrupted(chat(**fields, **USAGE), ("evict", 4)))
    assert events[-1]["error"]["code"] == 503
    assert not any(Chunk(event).is_finish for event in events)


def chat_with_a_lost_id(**fields):
    """Its parser holds back a comma early, and then at least 20 characters come whole."""
    while not re.match(r"[a-z ]{1,12},[a-z ]{20}", expected(body := chat(**fields))):
        pass
    return body


@pytest.mark.parametrize("fields", [{}, TOOLS], ids=["unseen parser", "tools"])
@pytest.mark.parametrize("no_detokenize", [False, True])
async def test_a_stream_that_lacks_ids_goes_on_from_its_text(pair, fields, no_detokenize):
    await pair.up(drops_held_ids=True, no_detokenize=no_detokenize)
    body = chat_with_a_lost_id(max_tokens=16, **USAGE, **fields)
    for after in range(1, 16, 2):
        await pair.assert_seamless(body, ("cut", after))


async def test_a_stream_that_lacks_ids_ends_with_an_error_if_its_text_will_not_do(pair):
    await pair.up(drops_held_ids=True)
    body = chat_with_a_lost_id(**LONG, **USAGE, include_reasoning=False)
    response = await pair.interrupted(body, ("cut", 12))
    assert "error" in events_of(response)[-1]
    assert expected(body).startswith(text_of(response))


async def test_without_detokenize_ids_are_used_if_the_text_gives_the_same_ones(pair):
    await pair.up(no_detokenize=True)
    await pair.assert_seamless(completion(prompt=[300, 301], **LONG, **USAGE), ("cut", 9))


SGLANG = {"connector": "sglang", "role": "mixed"}


async def test_sglang_goes_on_from_the_ids_of_a_completion(pair):
    await pair.up(0, 0, mixed=1, **SGLANG)
    body = completion(prompt=[300, 301], **LONG, **USAGE, stop="never said")
    await pair.assert_seamless(body, ("cut", 9))


@pytest.mark.parametrize("no", [False, 0, "false"])
async def test_sglang_streams_a_chat_that_declines_ids_in_any_spelling(fleet, no):
    await fleet.up(0, 0, mixed=1, **SGLANG)
    assert_right(await fleet.ask(body := chat(stream=True, return_token_ids=no)), body)


async def test_sglangs_ids_reach_only_the_client_that_asked(pair):
    await pair.up(0, 0, mixed=1, **SGLANG)
    body = chat(**LONG, return_token_ids=True)
    whole = await pair.fleet.http.post(pair.plain.url + path_of(body), json=body)
    assert (await pair.interrupted(body, ("abort", 9))).json()["choices"] == whole.json()["choices"]

    request = Request(ROUTES[0], b"", [], Body({}).changed(**chat(**LONG)))
    answer = CompletionAnswer(request, "always")
    answer.take_reply(Reply(200, [], whole.content))
    [choice] = json.loads(answer.whole.body)["choices"]
    assert not [name for name, value in choice.items() if "token_ids" in name and value]


async def test_text_before_a_tool_call_is_continued_but_without_render_the_call_is_not(pair):
    await pair.up(calls_tools=True, no_render=True)
    body = chat(max_tokens=40, **TOOLS, **USAGE)
    await pair.assert_seamless(body, ("cut", 4))
    assert "error" in events_of(await pair.interrupted(body, ("cut", 11)))[-1]
    await pair.assert_seamless(chat(max_tokens=40, **TOOLS), ("evict", 11))


async def test_attempts_count_only_while_they_give_no_tokens(pair):
    await pair.up(d=1)
    await pair.assert_seamless(chat(**LONG, **USAGE), *[("evict", 5)] * 6)
    before = len(pair.sent())
    response = await pair.interrupted(chat(**LONG, **USAGE), ("evict", 5), *[("evict", 0)] * 9)
    assert (events_of(response)[-1]["error"]["code"], len(pair.sent()) - before) == (503, 4)


async def test_progress_that_is_thrown_away_counts_as_none(pair):
    await pair.up(reasoning=True, ignore_prompt_ids=True, no_render=True)
    response = await pair.interrupted(chat(**LONG), *[("evict", 5)] * 100)
    assert response.status_code in (502, 503)
    assert len(pair.sent()) <= 6


@pytest.mark.parametrize("no_token_ids", [False, True])
async def test_a_poisonous_request_cannot_take_down_the_fleet(pair, no_token_ids):
    await pair.up(d=6, no_token_ids=no_token_ids)
    response = await pair.interrupted(chat(**LONG, **USAGE), ("die", 5), *[("die", 0)] * 5)
    assert "error" in events_of(response)[-1]
    assert sum(decoder.engine.is_dead for decoder in pair.fleet.decoders) == 3


@pytest.mark.parametrize(("mode", "continued"), [("planned", ["evict"]), ("never", [])])
async def test_continuation_can_be_turned_off(pair, mode, continued):
    await pair.up(flags=f"--continuation {mode}")
    for kind in ("evict", "cut", "abort"):
        response = await pair.interrupted(chat(**USAGE), (kind, 5))
        assert ("error" not in events_of(response)[-1]) == (kind in continued)
    assert ("return_token_ids" in pair.fleet.decoders[0].requests[0].body) == (mode != "never")


async def test_a_drains_timeout_moves_what_can_move_and_spares_the_rest(fleet):
    await fleet.up(1, 1, replicas=2, token_time=0.01)
    old, long = fleet.decoders[0], {"max_tokens": 300, "ignore_eos": True}
    bodies = [chat(**long, stream=True), completion(**long), chat(**long, stream=True, best_of=2)]
    asking = [fleet.later(fleet.ask(body, at=1)) for body in bodies]
    await until(lambda: old.running == 3)
    new = await fleet.engine(token_time=0.001)
    await fleet.post("/instances/add", {"type": "decode", "instances": new.url})
    await fleet.post("/instances/drain", {"instances": old.url, "timeout": 0.3})
    await until(lambda: (old.running, len(new.requests)) == (1, 2))
    for body, response in zip(bodies, asking, strict=True):
        assert_right(await response, body)
    await until(lambda: fleet.redis.state(old.address) == "drained")


async def test_a_drains_timeout_spares_a_stream_with_nowhere_to_go(fleet):
    await fleet.up(token_time=0.01)
    decoder, body = fleet.decoders[0], chat(max_tokens=150, ignore_eos=True, stream=True)
    asking = fleet.later(fleet.ask(body))
    await until(lambda: decoder.running)
    await fleet.post("/instances/drain", {"instances": decoder.url, "timeout": 0, "force": True})
    await until(lambda: fleet.replicas[0].scheduler.view.overdue)
    assert decoder.running
    assert_right(await asking, body)


@pytest.mark.parametrize(
    ("make", "fields"), [(chat, {}), (completion, {"prompt": [300]})], ids=["reasoning", "ids"]
)
async def test_a_drains_timeout_spares_a_stream_that_might_not_go_on(pair, make, fields):
    await pair.up(
        reasoning=True, ignore_prompt_ids=True, no_token_ids=make is completion, token_time=0.01
    )
    fleet, body = pair.fleet, make(max_tokens=150, ignore_eos=True, stream=True, **fields)
    asking = fleet.later(fleet.ask(body))
    (old,) = await until(lambda: [each for each in fleet.decoders if each.running])
    await fleet.post("/instances/drain", {"instances": old.url, "timeout": 0.2})
    await until(lambda: fleet.replicas[0].scheduler.view.overdue)
    assert old.running
    assert summary(await asking) == await pair.uninterrupted(body)
    assert sum(seen.body["stream"] for each in fleet.decoders for seen in each.requests) == 1


@pytest.mark.parametrize("make", [chat, completion])
async def test_a_long_prompts_ids_are_not_kept_but_asked_for_again(fleet, make):
    await fleet.up(1, 2, reasoning=make is chat)  # for which the text would not do
    text = "a long story " * 4000
    own = {"prompt": [300] * 9000} if make is completion else {}
    body = make(
        stream=True, max_tokens=30, **own or {"messages": [{"role": "user", "content": text}]}
    )
    whole = await fleet.ask(body)
    fleet.share_faults(fleet.decoders).fail("cut", after=5)
    mended = await fleet.ask(body)
    assert not any("error" in event for event in events_of(mended))
    assert text_of(mended) == text_of(whole) != ""
    limits = [each.body["max_tokens"] for engine in fleet.decoders for each in engine.requests]
    assert sorted(limits)[0] == 1
    assert len(limits) == 4
