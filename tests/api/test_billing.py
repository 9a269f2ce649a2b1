"""A tenant pays for what engines did for its answers, the same on every path, and for good."""

import asyncio
import random
from collections import Counter

import httpx
import pytest
from starlette.responses import JSONResponse

from proxy.sim import model, template, tokens
from proxy.store.endpoint import RedisUnavailable
from tests.support.basics import until
from tests.support.requests import (
    TEXT_ROUTES,
    chat,
    completion,
    data_of,
    events_of,
    on_route,
    text_of,
)
from tests.support.tenants import add_tenants, key, tokens_in, usage_of, with_tenants

RATE = {"tokens-per-minute": 6000}  # 100 a second


async def tokens_left(fleet, requests):
    """Of tenant a's rate, once that many requests are settled."""
    await usage_of(fleet, "a", requests)
    return float(fleet.redis.client.hget("pd:tenant:a", "tokens"))


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
async def test_counting_tokens_spends_none_and_works_in_debt(fleet, path):
    await with_tenants(fleet, a=RATE)
    body = on_route("/v1/messages", "word " * 8000)
    assert (await fleet.post(path, body, headers=key("a"))).is_success
    assert await tokens_left(fleet, 1) == 6000
    assert (await fleet.post("/v1/messages", body, headers=key("a"))).is_success
    assert await tokens_left(fleet, 2) < 0
    assert (await fleet.post(path, body, headers=key("a"))).is_success


@pytest.mark.parametrize("no", [False, "false"])
async def test_a_stream_that_declines_its_usage_is_billed_by_the_engines_count(fleet, no):
    await with_tenants(fleet, up=(0, 0, 1), a=RATE)
    body = completion(prompt="word " * 200, stream=True, stream_options={"include_usage": no})
    for _ in range(2):
        reply = await fleet.ask(body, headers=key("a"))
        assert not any(each.get("usage") for each in events_of(reply))
    assert (await usage_of(fleet, "a", 2))["cached_tokens"] > 0


@pytest.mark.parametrize("side", ["prefillers", "decoders"])
@pytest.mark.parametrize("status", [400, 500])
async def test_an_error_costs_nothing_whichever_engine_gives_it(fleet, side, status):
    await with_tenants(fleet, "--require-prefiller", a=RATE)
    getattr(fleet, side)[0].fail("status", status=status, times=None)
    assert (await fleet.ask(completion(prompt=[300] * 900), headers=key("a"))).status_code == status
    assert await tokens_left(fleet, 1) == 6000
    assert tokens_in(await usage_of(fleet, "a", 1)) == (0, 0)


@pytest.mark.parametrize(
    "fields", [{"n": 8}, {"prompt": ["a"] * 8}, {"prompt": ["a", "b"], "n": 4}]
)
async def test_every_sequence_counts_against_the_rate_at_once(fleet, fields):
    await with_tenants(fleet, up=(0, 0, 1), a=RATE)
    fleet.mixed[0].fail("slow", times=None)
    body = completion(max_tokens=200, ignore_eos=True, **fields)
    replies = await asyncio.gather(*(fleet.ask(body, headers=key("a")) for _ in range(8)))
    assert Counter(each.status_code for each in replies) == {200: 3, 429: 5}


@pytest.mark.parametrize("up", [(1, 1), (0, 0, 1)])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{"n": 6}, {"prompt": ["one", "two", "three"], "n": 2}])
async def test_sequences_beyond_a_cap_take_turns_and_never_time_out(fleet, up, stream, fields):
    async def watch():
        while True:
            running.append(engine.running)
            await asyncio.sleep(0.005)

    flags, slow = "--queue-timeout 0.2", {"token_time": 0.02}
    await with_tenants(fleet, flags, up=up, engines=slow, a={"max-inflight": 1})
    engine, running = (fleet.decoders or fleet.mixed)[0], []
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    body = completion(stream=stream, **usage, **fields)
    alone = await fleet.http.post(engine.url + "/v1/completions", json=body)
    fleet.later(watch())
    reply = await fleet.ask(body, headers=key("a"))
    assert [text_of(reply, at) for at in range(6)] == [text_of(alone, at) for at in range(6)]
    assert {each.body.get("n", 1) for each in engine.requests[1:]} == {1}
    assert max(running) == 1
    told = tokens_in(events_of(alone)[-1]["usage"])
    assert tokens_in(events_of(reply)[-1]["usage"]) == told
    assert tokens_in(await usage_of(fleet, "a", 1)) == told


@pytest.mark.parametrize("has_redis", [True, False])
async def test_a_request_takes_a_slot_for_each_of_its_sequences(fleet, has_redis):
    await with_tenants(fleet, up=(0, 0, 1), replicas=1, a={"max-inflight": 4})
    if not has_redis:
        fleet.redis.kill()
    endless = chat(n=3, stream=True, max_tokens=100000, ignore_eos=True)
    first = fleet.later(fleet.ask(endless, headers=key("a")))
    await until(lambda: fleet.mixed[0].running)
    assert (await fleet.ask(chat(), headers=key("a"))).is_success
    second = fleet.later(fleet.ask(chat(n=2), headers=key("a")))
    await until(lambda: fleet.replicas[0].scheduler.ledger.waiters)
    first.cancel()
    assert (await second).is_success
    beams = await fleet.ask(chat(n=5, use_beam_search=True), headers=key("a"))
    assert (beams.status_code, "5 sequences at once" in beams.text) == (400, True)
    if has_redis:
        await until(lambda: not fleet.redis.client.exists("pd:tenants:inflight"))


async def test_an_unstreamed_answer_that_is_given_up_costs_its_time(fleet):
    await with_tenants(fleet, a=RATE)
    body = completion(prompt=[300] * 100, max_tokens=100000, ignore_eos=True)
    with pytest.raises(httpx.TimeoutException):
        await fleet.ask(body, headers=key("a"), timeout=4)
    assert await tokens_left(fleet, 1) < 6000 - 100 - 300


@pytest.mark.parametrize("path", TEXT_ROUTES[:3])
async def test_cached_tokens_need_no_flag_on_the_engines(fleet, path):
    await with_tenants(fleet, engines={"no_cached_usage": True}, a={})
    fleet.decoders[0].fail("status", status=503)  # its retry finds only its own prefill cached
    for requests in (1, 2):
        await fleet.post(path, on_route(path, "so it went on " * 50), headers=key("a"))
        usage = await usage_of(fleet, "a", requests)
        whole_blocks = usage["prompt_tokens"] // requests // 32 * 32
        assert usage["cached_tokens"] == (requests - 1) * whole_blocks


@pytest.mark.parametrize("tenants", [{}, {"a": {}}])
async def test_a_stream_of_structured_output_counts_its_tokens(fleet, tenants, caplog):
    caplog.set_level("INFO", "proxy.request")
    await fleet.up(flags="--api-key key-of-a" if not tenants else "--require-key")
    await add_tenants(fleet, **tenants)
    body = chat(stream=True, response_format={"type": "json_object"}, max_tokens=5)
    await fleet.ask(
        body | {"messages": [{"role": "user", "content": plain_text(5)}]}, headers=key("a")
    )
    (logged,) = await until(lambda: [e.fields for e in caplog.records if e.name == "proxy.request"])
    assert logged["tokens"] == 5


@pytest.mark.parametrize(
    ("path", "reply", "billed"),
    [
        ("/v2/embed", {"meta": {"billed_units": {"input_tokens": 7, "image_tokens": 2}}}, (9, 0)),
        (
            "/v1/responses",
            {"usage": {"input_tokens": 7, "output_tokens": 3}, "user": "usage"},
            (7, 3),
        ),
    ],
)
async def test_the_usage_is_read_wherever_a_route_has_it(fleet, path, reply, billed):
    engine = await fleet.serve(JSONResponse(reply))
    await fleet.replica(f"--require-key --mixed {engine.address}")
    await add_tenants(fleet, a={})
    assert (await fleet.post(path, {"input": "word " * 100}, headers=key("a"))).is_success
    assert tokens_in(await usage_of(fleet, "a", 1)) == billed


async def test_a_background_response_is_billed_once_it_has_ended(fleet):
    async def has_output():
        return (await usage_of(fleet, "a", 1))["completion_tokens"]

    await with_tenants(fleet, a={})
    body = on_route("/v1/responses", "Hi", background=True)
    queued = (await fleet.post("/v1/responses", body, headers=key("a"))).json()
    await until(has_output)
    told = (await fleet.get(f"/v1/responses/{queued['id']}", headers=key("a"))).json()["usage"]
    assert tokens_in(await usage_of(fleet, "a", 1)) == (told["input_tokens"], 12)


async def test_totals_outlast_an_old_snapshot_and_the_replicas_that_counted_them(fleet):
    await with_tenants(fleet, a={})
    body = completion(prompt=[300] * 100, ignore_eos=True)
    await fleet.ask(body, headers=key("a"))
    await usage_of(fleet, "a", 1)
    since = (await fleet.get("/usage")).json()["since"]
    fleet.redis.client.save()
    await fleet.ask(body, headers=key("a"))
    await fleet.replicas.pop(0).stop()
    await usage_of(fleet, "a", 2)
    fleet.redis.kill()
    await fleet.ask(body, headers=key("a"))
    fleet.redis.start()
    assert tokens_in(await usage_of(fleet, "a", 3)) == (300, 36)
    assert (await fleet.get("/usage")).json()["since"] == since


async def test_a_report_whose_answer_is_lost_counts_once(fleet):
    await with_tenants(fleet, replicas=1, a={})
    await fleet.ask(chat(), headers=key("a"))
    link = fleet.replicas[0].scheduler.link
    call, lost = link.call, []

    def losing(script, /, **arguments):
        reply = call(script, **arguments)
        if arguments.get("rows") and not lost:
            lost.append(reply)
            return fail_after(reply)
        return reply

    async def fail_after(reply):
        await reply
        link.close(problem := RedisUnavailable("no answer"))
        raise problem

    link.call = losing
    await fleet.ask(chat(), headers=key("a"))
    await until(lambda: lost)
    await fleet.ask(chat(), headers=key("a"))
    assert (await usage_of(fleet, "a", 3))["completion_tokens"] == 36


def prompt_of(path, text):
    is_chat = path != "/v1/completions"
    rendered = template.render_chat([{"role": "user", "content": text}]) if is_chat else text
    return tokens.tokenize(rendered)


def plain_text(count, path="/v1/chat/completions", rng=None):
    """A prompt whose answer starts with that many tokens that are an event each on any route."""
    rng = rng or random.Random(1)
    while True:
        text = f"{rng.random()} and so on " * rng.randint(1, 9)
        answer = model.generate(model.kv_of(prompt_of(path, text)))
        if all(next(answer).isascii() for _ in range(count)):
            return text


class History:
    """Random requests of one tenant, with what the model does for their answers."""

    def __init__(self, fleet, rng):
        self.fleet, self.rng = fleet, rng
        self.requests = self.prompt = self.output = 0
        self.faults = fleet.share_faults(fleet.decoders)

    async def post(self, path, body):
        self.requests += 1
        return await self.fleet.post(path, body, self.rng.randrange(2), headers=key("a"))

    async def answered(self):
        rng, path = self.rng, self.rng.choice(TEXT_ROUTES)
        text, limit, is_continued = (
            f"{rng.random()}" * rng.randint(1, 9),
            rng.randint(9, 30),
            path.endswith("completions"),
        )
        choices = rng.choice([1, 1, 3]) if is_continued else 1
        fields = {"stream": rng.random() < 0.6, **({"n": choices} if choices > 1 else {})}
        if fault := rng.choice([None, "status", *(["cut", "evict", "abort"] * is_continued)]):
            self.faults.fail(fault, after=rng.randint(0, 8), status=503)
        reply = await self.post(path, on_route(path, text, limit, **fields))
        assert not any(each.get("error") for each in data_of(reply)), reply.text
        self.prompt += len(prompt_of(path, text))
        self.output += choices * limit

    async def answered_in_ids(self):
        ids, limit = [300] * self.rng.randint(1, 99), self.rng.randint(9, 30)
        path, body = self.rng.choice(
            [
                ("/generate", {"stop_conditions": {"max_tokens": limit, "ignore_eos": True}}),
                (
                    "/inference/v1/generate",
                    {"sampling_params": {"max_tokens": limit, "ignore_eos": True}},
                ),
            ]
        )
        self.faults.fail("cut" if path == "/generate" else "status", after=4)
        assert (await self.post(path, body | {"token_ids": ids})).is_success
        self.prompt, self.output = self.prompt + len(ids), self.output + limit

    async def embedded(self):
        self.prompt += len(tokens.tokenize(text := f"{self.rng.random()}"))
        assert (await self.post("/v1/embeddings", {"input": text})).is_success

    async def free(self):
        path = self.rng.choice([*TEXT_ROUTES, "/tokenize"])
        body = {"prompt": "Hi"} if path == "/tokenize" else on_route(path, "Hi", limit=10**9)
        assert (await self.post(path, body)).status_code == (200 if path == "/tokenize" else 400)

    async def left(self):
        path, made = self.rng.choice(TEXT_ROUTES), self.rng.randint(1, 5)
        text = plain_text(made, path, self.rng)
        self.faults.fail("stall", after=made)
        url, body = self.fleet.replicas[0].url + path, on_route(path, text, stream=True)
        async with self.fleet.http.stream("POST", url, json=body, headers=key("a")) as reply:
            lines, seen = reply.aiter_lines(), 0
            while seen < made:
                line = await anext(lines)
                is_token = "_delta" in line or ".delta" in line or '"token_ids"' in line
                seen += line.startswith("data:") and is_token
        self.requests += 1
        self.prompt, self.output = self.prompt + len(prompt_of(path, text)), self.output + made

    async def flushed(self):
        self.fleet.redis.client.flushall()


@pytest.mark.parametrize("seed", range(4))
async def test_usage_is_what_the_engines_did_over_any_history(fleet, seed):
    async def watch():
        while True:
            for at in (0, 1):
                if (reply := await fleet.get("/usage", at)).is_success:
                    totals.append(reply.json()["tenants"].get("a", {}).get("prompt_tokens", 0))
            await asyncio.sleep(0.05)

    await with_tenants(fleet, up=(2, 2), a={})
    history, totals = History(fleet, rng := random.Random(seed)), []
    fleet.later(watch())
    steps = [history.answered] * 16 + [history.left] * 8 + [history.flushed] * 3
    steps += [history.answered_in_ids, history.embedded, history.free] * 4
    for step in rng.sample(steps, len(steps)):
        await step()
    for at in (0, 1):
        usage = await usage_of(fleet, "a", history.requests, at)
        assert tokens_in(usage) == (history.prompt, history.output)
    assert totals == sorted(totals)
    assert len(set(totals)) > 1


async def test_single_requests_do_not_starve_one_that_needs_all_of_the_cap(fleet):
    async def keep_asking():
        while True:
            await fleet.ask(chat(max_tokens=rng.randint(20, 40)), headers=key("a"))

    await with_tenants(fleet, "--queue-timeout 3", up=(0, 0, 1), a={"max-inflight": 4})
    rng = random.Random(1)
    for _ in range(3):
        fleet.later(keep_asking())
    await until(lambda: fleet.mixed[0].running == 3)
    assert (await fleet.ask(chat(n=4), headers=key("a"))).is_success


async def test_prompts_that_were_still_waiting_when_the_client_left_cost_nothing(fleet):
    await with_tenants(fleet, a={"max-inflight": 1})
    fleet.decoders[0].fail("stall", after=5)
    with pytest.raises(httpx.TimeoutException):
        await fleet.ask(completion(prompt=[[300] * 100] * 20), headers=key("a"), timeout=0.5)
    assert (await usage_of(fleet, "a", 1))["prompt_tokens"] == 100


@pytest.mark.parametrize(
    "fields", [{"n": 2}, {"stream": 0}, {"stream": True, "include_reasoning": False}]
)
async def test_no_other_way_of_leaving_makes_output_free(fleet, fields):
    await with_tenants(fleet, a=RATE)
    if "n" in fields:  # the first choice ends
        fleet.decoders[0].fail("empty")
    fleet.decoders[0].fail("held", after=1, seconds=30)
    with pytest.raises(httpx.TimeoutException):
        await fleet.ask(chat(max_tokens=5000, **fields), headers=key("a"), timeout=1)
    assert await tokens_left(fleet, 1) <= 6000 - 256


async def test_an_absurd_n_is_refused_and_costs_nothing(fleet):
    await with_tenants(fleet, a=RATE)
    assert (await fleet.ask(chat(n=10**14), headers=key("a"))).status_code == 400
    assert (await fleet.ask(chat(), headers=key("a"))).is_success


async def test_a_cancelled_background_response_costs_its_prompt(fleet):
    async def is_billed():
        return (await usage_of(fleet, "a", 1))["prompt_tokens"] > 500

    await with_tenants(fleet, a={})
    body = on_route("/v1/responses", "word " * 500, 100000, background=True, ignore_eos=True)
    queued = (await fleet.post("/v1/responses", body, headers=key("a"))).json()
    await fleet.post(f"/v1/responses/{queued['id']}/cancel", headers=key("a"))
    await until(is_billed)


async def test_a_replica_that_stops_leaves_its_counts_with_a_peer(fleet):
    await with_tenants(fleet, a={})
    await fleet.get("/usage", at=1)
    await fleet.ask(chat(), headers=key("a"))
    await fleet.replicas.pop(0).stop()
    fleet.redis.client.flushall()
    await usage_of(fleet, "a", 1)
