"""POST /generate must give the ids that one engine gives, each of them once."""

import asyncio
import itertools
import json

import pytest
from starlette.responses import JSONResponse, Response

from proxy.sim import model, tokens
from tests.support.basics import capture, until
from tests.support.requests import events_of

PROMPT = tokens.tokenize("once upon a time")
LONG = {"max_tokens": 40, "ignore_eos": True}


def order(prompt=PROMPT, sampling=None, **conditions):
    return {"token_ids": prompt, "stop_conditions": conditions, "sampling_options": sampling or {}}


def wanted(count=None, prompt=PROMPT, least=float("inf")):
    made = model.generate(model.kv_of(prompt), least)
    return [tokens.id_of(token) for token in itertools.islice(made, count)]


def told(response):
    """The ids, and what the last event adds to them."""
    assert response.status_code == 200, response.text
    *middle, last = events_of(response)
    assert all(event.keys() == {"token_ids"} and event["token_ids"] for event in middle)
    return [each for event in (*middle, last) for each in event.pop("token_ids", ())], last


def prompt_with_a_split_character():
    """Its answer has one early, and its ids before that character's last part are returned too."""
    for number in itertools.count():
        prompt = tokens.tokenize(f"{number} 🙂 END")
        for count in range(4, 9):
            ids = wanted(count, prompt)
            if tokens.detokenize(ids).endswith("\ufffd"):
                return prompt, ids
    raise AssertionError


async def up(fleet, flags="", **settings):
    """Returns an engine whose faults strike whichever decoder is chosen."""
    await fleet.up(1, 2, flags=f"--max-engine-failures 9 {flags}", token_time=0, **settings)
    return fleet.share_faults(fleet.decoders)


async def engine_that_says(fleet, stream, cards=({"id": "m"},)):
    async def engine(scope, receive, send):
        reply = JSONResponse({"data": cards})
        if scope["method"] == "POST":
            reply = Response(stream, media_type="text/event-stream")
        await reply(scope, receive, send)

    fleet.mixed.append(await fleet.serve(engine))
    await fleet.up(0, 0)


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
async def test_ids_go_through_a_prefiller_and_a_decoder(fleet, connector):
    fleet.prefillers.append(prefiller := await fleet.engine(connector=connector))
    flags = f"--connector {connector} --bootstrap-port {prefiller.port}"
    await fleet.up(0, 1, flags=flags, connector=connector)
    response = await fleet.post("/generate", order(**LONG))
    assert told(response) == (wanted(40), {"finish_reason": "length"})
    assert response.headers["x-prefill-backend"] == fleet.prefillers[0].address
    assert fleet.decoders[0].requests[0].body["kv_transfer_params"]["do_remote_prefill"]
    await fleet.idle()


async def test_a_mixed_engine_does_both_and_may_merge_tokens(fleet, caplog):
    caplog.set_level("INFO")
    await fleet.up(0, 0, mixed=1, tokens_per_event=7)
    response = await fleet.post("/generate", order(**LONG))
    assert told(response) == (wanted(40), {"finish_reason": "length"})
    await until(lambda: any("/generate" in str(getattr(r, "fields", "")) for r in caplog.records))


@pytest.mark.parametrize("continuation", ["always", "never"])
async def test_its_tokens_count_for_the_time_between_them(fleet, continuation):
    await fleet.up(0, 0, mixed=1, flags=f"--continuation {continuation} --slow-first-token 1ms")
    told(await fleet.post("/generate", order(**LONG)))

    async def listed():
        return (await fleet.get("/requests")).json()["requests"]

    assert [each["tokens"] for each in await until(listed)] == [40]
    assert "pd_proxy_between_tokens_seconds_count 1.0" in (await fleet.get("/metrics")).text


async def test_every_option_reaches_the_engine_and_zero_is_a_value(fleet):
    await fleet.up()
    zeros = ["temperature", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"]
    sampling = dict.fromkeys(zeros, 0) | {"top_p": 0.5, "repetition_penalty": 1.5, "n": 1}
    neutral = {"best_of": 1, "use_beam_search": False, "length_penalty": 1.0}
    limits = {"max_tokens": 3, "min_tokens": 0, "ignore_eos": False, "stop": ["END"]}
    extras = {"model": "sim", "priority": 0, "cache_salt": "pepper"}
    body = order(sampling=sampling | neutral, stop_token_ids_hidden=[0], **limits) | extras
    told(await fleet.post("/generate", body | {"eos_token_ids": [2]}))
    sent = fleet.decoders[0].requests[0].body
    assert sent.items() >= (sampling | limits | extras | {"stop_token_ids": [0, 2]}).items()


async def test_what_is_unset_is_not_sent(fleet):
    await fleet.up(0, 0, mixed=1)
    nulls = dict.fromkeys(("temperature", "top_p", "seed", "n", "best_of", "guided_decoding"))
    notes = {"mdc_sum": "abc", "annotations": [], "eos_token_ids": None, "model": None}
    told(await fleet.post("/generate", order(sampling=nulls, max_tokens=2, stop=None) | notes))
    sent = fleet.mixed[0].requests[0].body
    assert sent == {"prompt": PROMPT, "max_tokens": 2, "stream": True, "return_token_ids": True}


async def test_without_a_limit_the_model_ends_its_answer(fleet):
    await up(fleet)
    ids, ending = told(await fleet.post("/generate", {"token_ids": PROMPT}))
    assert (ids, ending) == (wanted(least=0), {"finish_reason": "stop"})
    assert len(ids) > 16


async def test_without_a_limit_the_shortest_context_ends_it_even_after_a_cut(fleet):
    fleet.decoders += [await fleet.engine(max_model_len=length) for length in (90, 60)]
    await fleet.up(1, 0)
    fleet.share_faults(fleet.decoders).fail("cut", after=20)
    response = await fleet.post("/generate", order(ignore_eos=True))
    assert told(response) == (wanted(60 - len(PROMPT)), {"finish_reason": "length"})
    too_long = await fleet.post("/generate", order(PROMPT * 30))
    assert (too_long.status_code, "context" in too_long.text) == (400, True)


async def test_each_model_has_its_own_context_and_only_the_probes_ask_for_it(fleet):
    fleet.mixed += [await fleet.engine(model=f"m{size}", max_model_len=size) for size in (30, 50)]
    await fleet.up(0, 0)
    for size in (30, 50) * 2:
        body = order(ignore_eos=True) | {"model": f"m{size}"}
        response = await fleet.post("/generate", body, headers={"x-team": "a"})
        assert told(response)[0] == wanted(size - len(PROMPT))
        change = {"type": "mixed", "instances": fleet.mixed[0].address, "weight": size}
        assert (await fleet.post("/instances/add", change)).status_code == 200
    seen = fleet.mixed[0].seen
    assert sum(each.path == "/v1/models" and "x-team" in each.headers for each in seen) == 0


async def engine_that_lists_only_to_probes(fleet):
    """Returns the list of the other calls for its models, which it leaves unanswered."""
    ignored = []

    async def engine(scope, receive, send):
        if b"x-team" not in dict(scope["headers"]):
            await JSONResponse({"data": [{"id": "quiet"}]})(scope, receive, send)
            return
        ignored.append(scope["path"])
        while (await receive())["type"] != "http.disconnect":
            pass

    fleet.mixed.append(await fleet.serve(engine))
    return ignored


async def test_requests_do_not_wait_in_turn_for_a_silent_engines_context(fleet):
    ignored = await engine_that_lists_only_to_probes(fleet)
    await fleet.up(0, 0, flags="--probe-timeout 1")
    asking = (fleet.post("/generate", order(), headers={"x-team": "a"}) for _ in range(5))
    assert [each.status_code for each in await asyncio.gather(*asking)] == [503] * 5
    assert ignored == ["/v1/models"]


async def test_a_model_never_gets_another_models_context(fleet):
    ignored = await engine_that_lists_only_to_probes(fleet)
    await fleet.up(0, 0, mixed=1, max_model_len=20, flags="--probe-timeout 1 --prefill-timeout 1")
    response = await fleet.post("/generate", order() | {"model": "quiet"}, headers={"x-team": "a"})
    assert (response.status_code, ignored) == (503, ["/v1/models"])


async def test_an_unknown_context_asks_for_a_limit(fleet):
    await engine_that_says(fleet, "")
    response = await fleet.post("/generate", order())
    assert (response.status_code, "stop_conditions.max_tokens" in response.text) == (400, True)


async def test_an_empty_fleet_is_unavailable(fleet):
    await fleet.up(0, 0)
    assert (await fleet.post("/generate", order())).status_code == 503


async def test_an_engine_that_wants_the_clients_key_is_asked_once_for_its_context(fleet):
    await fleet.up(0, 0, mixed=1, api_key="theirs", max_model_len=30)
    headers = {"authorization": "Bearer theirs"}
    for _ in range(2):
        response = await fleet.post("/generate", order(ignore_eos=True), headers=headers)
        assert told(response)[0] == wanted(30 - len(PROMPT))
    seen = fleet.mixed[0].seen_on("/v1/models")
    assert sum("authorization" in each.headers for each in seen) == 1


async def test_keys_are_checked_by_the_proxy_and_by_the_engines(fleet):
    await fleet.up(0, 0, mixed=1, api_key="theirs", max_model_len=20)
    assert (await fleet.post("/generate", order())).status_code == 401
    told(await fleet.post("/generate", order(), headers={"authorization": "Bearer theirs"}))
    await fleet.replica("--api-key ours --backend-api-key theirs")
    assert (await fleet.post("/generate", order(), at=1)).status_code == 401
    told(await fleet.post("/generate", order(), at=1, headers={"authorization": "Bearer ours"}))


async def test_a_stop_id_ends_the_answer_and_a_hidden_one_is_left_out(fleet):
    await up(fleet)
    ids = wanted(40)
    at = ids.index(ids[9])
    ending = {"finish_reason": "stop", "stop_reason": ids[at]}
    hidden = order(max_tokens=40, stop_token_ids_hidden=[ids[at]])
    assert told(await fleet.post("/generate", hidden)) == (ids[:at], ending)
    visible = order(max_tokens=40) | {"eos_token_ids": [ids[at]]}
    assert told(await fleet.post("/generate", visible)) == (ids[: at + 1], ending)
    ignored = order(**LONG) | {"eos_token_ids": [ids[at]]}
    assert told(await fleet.post("/generate", ignored))[0] == ids
    *said, eos = wanted(least=0)
    assert told(await fleet.post("/generate", order(stop_token_ids_hidden=[eos])))[0] == said


async def test_several_sequences_are_told_apart_by_index(fleet):
    faulty = await up(fleet)
    events = events_of(await fleet.post("/generate", order(sampling={"n": 2}, **LONG)))
    for index in (0, 1):
        own = [event for event in events if event["index"] == index]
        assert [each for event in own for each in event["token_ids"]] == wanted(40)
        assert own[-1]["finish_reason"] == "length"
    faulty.fail("error", after=5)
    events = events_of(await fleet.post("/generate", order(sampling={"n": 2}, **LONG)))
    for index in (0, 1):
        assert [i for e in events if e["index"] == index for i in e["token_ids"]] == wanted(40)


async def test_a_refusal_names_the_option(fleet):
    await fleet.up()
    for named, body in [
        ("use_beam_search", order(sampling={"use_beam_search": True})),
        ("best_of", order(sampling={"best_of": 3})),
        ("length_penalty", order(sampling={"length_penalty": 0})),
        ("guided_decoding", order(sampling={"guided_decoding": {"regex": "a+"}})),
        ("temperature", order(sampling={"temperature": "warm"})),
        ("temperature", order(sampling={"temperature": "nan"})),
        ("min_p", order(sampling={"min_p": "inf"})),
        ("max_thinking_tokens", order(max_thinking_tokens=0)),
        ("max_tokens", order(max_tokens=0)),
        ("belongs in stop_conditions", order() | {"max_tokens": 2}),
        ("belongs in sampling_options", order() | {"temperature": 0}),
        ("stop", order(stop=[""])),
        ("logprobs", order() | {"output_options": {"logprobs": 0}}),
        ("multi_modal_data", order() | {"multi_modal_data": {"image_url": ["x"]}}),
        *(("token_ids", order(prompt)) for prompt in (None, [], "text", [[1]], [-1], [1.5])),
    ]:
        response = await fleet.post("/generate", body)
        assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)
    assert not fleet.prefillers[0].requests
    by_the_engine = await fleet.post("/generate", order(max_tokens=2, min_tokens=3))
    assert (by_the_engine.status_code, "min_tokens" in by_the_engine.text) == (400, True)


async def test_an_engine_without_ids_is_an_error_and_not_an_empty_answer(fleet):
    await up(fleet, no_token_ids=True)
    response = await fleet.post("/generate", order(**LONG))
    assert (response.status_code, "return_token_ids" in response.text) == (502, True)


async def test_a_stream_that_vllm_sent(fleet):
    stream = capture("decode_completions_stream_token_ids")["response"]["body"]
    await engine_that_says(fleet, stream)
    choices = [json.loads(line[6:])["choices"][0] for line in stream.split("\n\n")[:-2]]
    ids = [each for choice in choices for each in choice["token_ids"]]
    assert told(await fleet.post("/generate", order(**LONG))) == (ids, {"finish_reason": "length"})


@pytest.mark.parametrize("stream", ["data: [DONE]\n\n", 'data: {"choices": 1}\n\n'])
async def test_a_stream_that_makes_no_sense_is_an_error(fleet, stream):
    await engine_that_says(fleet, stream)
    assert (await fleet.post("/generate", order(**LONG))).status_code == 502


@pytest.mark.parametrize("finish", [None, "length"])
async def test_an_answer_that_breaks_off_after_its_last_id_is_whole(fleet, finish):
    last = {"choices": [{"text": "ab", "token_ids": [7, 8], "finish_reason": finish}]}
    await engine_that_says(fleet, f"data: {json.dumps(last)}\n\n")
    response = await fleet.post("/generate", order(max_tokens=2))
    assert told(response) == ([7, 8], {"finish_reason": "length"})


@pytest.mark.parametrize("kind", ["cut", "end", "error", "evict", "abort", "stall"])
async def test_it_goes_on_after_every_cause_even_twice(fleet, kind):
    faulty = await up(fleet, "--stall-timeout 0.3")
    faulty.fail(kind, after=9, times=2)
    response = await fleet.post("/generate", order(max_tokens=40, min_tokens=30))
    assert told(response) == (wanted(40), {"finish_reason": "length"})
    sent = [seen.body for decoder in fleet.decoders for seen in decoder.requests]
    (last,) = [each for each in sent if each["prompt"] == PROMPT + wanted(18)]
    assert (last["max_tokens"], last["min_tokens"]) == (22, 12)
    await fleet.idle()


@pytest.mark.parametrize("stop", [None, "END"])
async def test_ids_that_end_inside_a_character_arrive_once(fleet, stop):
    """The stop string is in the prompt, which vLLM repeats after half a character."""
    faulty = await up(fleet)
    prompt, half = prompt_with_a_split_character()
    faulty.fail("error", after=len(half))
    response = await fleet.post("/generate", order(prompt, stop=stop, **LONG))
    assert told(response) == (wanted(40, prompt), {"finish_reason": "length"})
    response = await fleet.post("/generate", order(prompt, stop=stop, max_tokens=len(half)))
    assert told(response)[0] == half


async def test_a_stop_string_is_found_wherever_the_answer_breaks(fleet):
    faulty = await up(fleet)
    stop = tokens.detokenize(wanted(14)).replace("\ufffd", "")[-12:-1]
    body = order(stop=["never", stop], **LONG)
    ids, ending = told(await fleet.post("/generate", body))
    assert (ids, ending) == (wanted(len(ids)), {"finish_reason": "stop", "stop_reason": stop})
    for after in range(len(ids)):
        faulty.fail("evict", after=after)
        assert told(await fleet.post("/generate", body)) == (ids, ending)


async def test_merged_ids_go_on_unless_a_stop_string_could_be_misjudged(fleet):
    prompt, half = prompt_with_a_split_character()
    faulty = await up(fleet, tokens_per_event=len(half))
    for body, is_whole in [
        (order(prompt, **LONG), True),
        (order(prompt, stop="END", **LONG), False),
    ]:
        faulty.fail("error", after=len(half))
        ids, ending = told(await fleet.post("/generate", body))
        assert (ids, "error" in ending) == (wanted(40, prompt) if is_whole else half, not is_whole)
    assert "\ufffd" not in tokens.detokenize(wanted(len(half)))
    faulty.fail("error", after=len(half))
    assert told(await fleet.post("/generate", order(stop="END", **LONG)))[0] == wanted(40)


@pytest.mark.parametrize(
    ("setting", "kind", "goes_on"),
    [("never", "evict", False), ("planned", "evict", True), ("planned", "error", False)],
)
async def test_the_continuation_flag_applies(fleet, setting, kind, goes_on):
    faulty = await up(fleet, f"--continuation {setting}")
    faulty.fail(kind, after=9)
    ids, ending = told(await fleet.post("/generate", order(**LONG)))
    assert (ids, "error" in ending) == (wanted(40 if goes_on else 9), not goes_on)


async def test_a_drain_with_a_timeout_moves_it(fleet):
    await fleet.up(0, 0, mixed=2, token_time=0.01)
    asking = fleet.later(fleet.post("/generate", order(max_tokens=200, ignore_eos=True)))
    first = await until(lambda: next((each for each in fleet.mixed if each.running), None))
    await fleet.post("/instances/drain", {"instances": first.address, "timeout": 0.1})
    assert told(await asking)[0] == wanted(200)
    assert [len(each.requests) for each in fleet.mixed] == [1, 1]


async def test_a_sleep_aborts_it_if_told_to_and_the_next_one_waits(fleet):
    await fleet.up(0, 0, mixed=2, max_model_len=2000)
    running = fleet.later(fleet.post("/generate", order(max_tokens=1900, ignore_eos=True)))
    await until(lambda: any(each.running for each in fleet.mixed))
    await fleet.post("/sleep?mode=abort")
    ids, ending = told(await running)
    assert (ids, ending) == (wanted(len(ids)), {"finish_reason": "abort"})

    async def is_queued():
        return (await fleet.get("/healthcheck")).json()["queued"]

    waiting = fleet.later(fleet.post("/generate", order()))
    await until(is_queued)
    await fleet.post("/wake_up")
    assert told(await waiting) == (wanted(least=0), {"finish_reason": "stop"})


async def test_a_session_stays_on_its_engine(fleet):
    await fleet.up(0, 0, mixed=3, flags="--policy round-robin")
    for _ in range(3):
        told(await fleet.post("/generate", order(max_tokens=2), headers={"x-session-id": "a"}))
    assert sorted(len(each.requests) for each in fleet.mixed) == [0, 0, 3]
