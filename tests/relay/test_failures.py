"""Requests whose engines fail. A reused transfer would show as a wrong text."""

import asyncio

import openai
import pytest
from starlette.responses import Response, StreamingResponse

from proxy.config.settings import Settings
from proxy.core.placement import Charge
from proxy.protocol.errors import Failure
from proxy.relay.watchdog import Watchdog
from proxy.scheduler.scheduler import Scheduler
from tests.support.basics import until
from tests.support.requests import (
    assert_right,
    chat,
    completion,
    events_of,
    expected,
    text_of,
    traffic,
)

either_way = pytest.mark.parametrize("stream", [False, True])
NO_PROBES = "--probe-interval 1h --waiting-retry-interval 1h"


@either_way
@pytest.mark.parametrize("side", ["prefillers", "decoders"])
async def test_an_engines_4xx_arrives_unchanged_and_is_not_retried(fleet, side, stream):
    await fleet.up(2, 2)
    engines = getattr(fleet, side)
    fleet.share_faults(engines).fail("status", status=422, times=None)
    response = await fleet.ask(chat(stream=stream))
    assert sum(len(engine.requests) for engine in engines) == 1
    direct = await fleet.http.post(engines[0].url + "/v1/completions", json=completion())
    assert (response.status_code, response.content) == (422, direct.content)
    await fleet.idle()


@either_way
@pytest.mark.parametrize("side", ["prefillers", "decoders"])
@pytest.mark.parametrize(
    "fault", ["status 429", "status 500", "status 503", "cut 500", "end 500", "error 500"]
)
async def test_a_failure_before_output_is_retried_elsewhere(fleet, side, fault, stream):
    await fleet.up(2, 2)
    engines, (kind, status) = getattr(fleet, side), fault.split()
    fleet.share_faults(engines).fail(kind, status=int(status))
    body = chat(stream=stream)
    assert_right(await fleet.ask(body), body)
    assert [len(engine.requests) for engine in engines] == [1, 1]
    await fleet.idle()


@pytest.mark.parametrize("side", ["prefillers", "decoders"])
async def test_a_lone_backend_is_tried_again_and_keeps_its_last_status(fleet, side):
    await fleet.up()
    (engine,) = getattr(fleet, side)
    engine.fail("status", status=429, times=5)
    assert (await fleet.ask(chat())).status_code == 429
    assert len(engine.requests) == 3
    body = chat()
    assert_right(await fleet.ask(body), body)


@pytest.mark.parametrize("kind", ["cut", "error", "evict"])
async def test_an_unstreamed_answer_that_fails_late_starts_again(fleet, kind):
    await fleet.up()
    fleet.decoders[0].fail(kind, after=5)
    body = chat()
    assert_right(await fleet.ask(body), body)


@pytest.mark.parametrize(
    ("kind", "code"), [("cut", 502), ("end", 502), ("error", 500), ("stall", 504), ("evict", 503)]
)
async def test_a_stream_that_is_not_continued_ends_with_one_error_event(fleet, kind, code):
    await fleet.up(1, 2, flags="--stall-timeout 0.5 --continuation never")
    fleet.share_faults(fleet.decoders).fail(kind, after=5)
    body = chat(stream=True)
    response = await fleet.ask(body)
    *events, last = events_of(response)
    assert text_of(response) == expected(body | {"max_tokens": 5})
    assert last["error"]["code"] == code
    assert not any(event["choices"][0]["finish_reason"] for event in events)
    await fleet.idle()


async def test_the_openai_client_raises_on_a_broken_stream(fleet):
    await fleet.up(flags="--continuation never")
    fleet.decoders[0].fail("cut", after=2)
    async with openai.AsyncOpenAI(base_url=fleet.replicas[0].url + "/v1", api_key="-") as client:
        with pytest.raises(openai.APIError, match="connection to the engine broke"):
            async for _ in await client.chat.completions.create(**chat(stream=True)):
                pass


async def test_a_decoder_that_cannot_be_reached_is_swapped_without_a_second_prefill(fleet):
    await fleet.up(1, 2, flags=NO_PROBES)
    await fleet.decoders[0].kill()
    for _ in range(2):
        body = chat()
        assert_right(await fleet.ask(body), body)
        await fleet.idle()
    assert fleet.decoders[0].address in fleet.replicas[0].scheduler.passive_health.avoided
    assert (len(fleet.prefillers[0].requests), fleet.prefillers[0].held) == (2, 0)


async def test_a_mixed_backend_takes_over_from_the_last_decoder(fleet):
    await fleet.up(1, 1, mixed=1, flags=NO_PROBES)
    await fleet.decoders[0].kill()
    for _ in range(2):
        body = chat()
        assert_right(await fleet.ask(body), body)
        await fleet.idle()
    assert len(fleet.prefillers[0].requests) == 1


async def test_blocks_are_freed_when_their_decode_will_never_be_sent(fleet):
    await fleet.up(1, 2, flags=f"--max-retries 1 {NO_PROBES}")
    await fleet.decoders[0].kill()
    statuses = []
    for _ in range(2):
        statuses.append((await fleet.ask(chat())).status_code)
        await fleet.idle()
    assert sorted(statuses) == [200, 503]
    await until(lambda: fleet.prefillers[0].held == 0, seconds=3)


async def test_an_old_prefill_is_not_handed_to_another_decoder(fleet, monkeypatch):
    monkeypatch.setattr("proxy.relay.legs.HANDOFF_SECONDS", 0.01)
    await fleet.up(1, 2, flags=f"--retry-interval 0.05 {NO_PROBES}")
    await fleet.decoders[0].kill()
    for _ in range(2):
        body = chat()
        assert_right(await fleet.ask(body), body)
        await fleet.idle()
    assert len(fleet.prefillers[0].requests) == 3
    await until(lambda: fleet.prefillers[0].held == 0, seconds=3)


@either_way
async def test_a_prefiller_that_dies_between_the_legs_is_ejected_and_not_its_decoder(fleet, stream):
    await fleet.up(2, 1, flags=NO_PROBES)
    passive_health, decoder = fleet.replicas[0].scheduler.passive_health, fleet.decoders[0]
    decoder.fail("freeze")
    body = chat(stream=stream)
    asking = fleet.later(fleet.ask(body))
    await until(lambda: decoder.requests)
    dead = next(prefiller for prefiller in fleet.prefillers if prefiller.held)
    await dead.kill()
    decoder.heal()
    assert_right(await asking, body)
    await until(lambda: passive_health.avoided)
    assert passive_health.avoided == {dead.address}
    assert [each.backend for each in fleet.replicas[0].scheduler.outliers.ejections] == [
        dead.address
    ]


async def test_with_no_prefiller_left_a_decoder_serves_alone(fleet):
    await fleet.up(2, 1)
    async with traffic([fleet.replicas[0].url]):
        for prefiller in fleet.prefillers:
            await prefiller.kill()
            await until(lambda: fleet.redis.state(prefiller.address) == "down")  # noqa: B023
    body = chat()
    assert_right(response := await fleet.ask(body), body)
    assert response.headers["x-degraded"] == "no-prefiller"
    health = (await fleet.get("/healthcheck")).json()
    assert (health["status"], health["degraded"]) == ("degraded", ["no-prefiller"])


@pytest.mark.parametrize(
    ("side", "flags"), [("decoders", ""), ("prefillers", "--require-prefiller")]
)
async def test_without_a_needed_backend_the_answer_is_503(fleet, side, flags):
    await fleet.up(flags=flags)
    (engine,) = getattr(fleet, side)
    await engine.kill()
    for _ in ("before it is known to be down", "and after"):
        response = await fleet.ask(chat())
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        await until(lambda: fleet.redis.state(engine.address) == "down")
    await fleet.idle()


@pytest.mark.parametrize(
    ("side", "flag"),
    [
        ("prefillers", "--prefill-timeout"),
        ("decoders", "--first-token-timeout"),
        ("mixed", "--prefill-timeout"),
    ],
)
async def test_each_wait_has_its_own_limit(fleet, side, flag):
    counts = (0, 0, 1) if side == "mixed" else (1, 1, 0)
    await fleet.up(*counts, flags=f"{flag} 0.2 --max-retries 1")
    (engine,) = getattr(fleet, side)
    engine.fail("stall")
    assert (await fleet.ask(chat(stream=True))).status_code == 504
    await until(lambda: not engine.running)
    await fleet.idle()


async def test_an_unstreamed_answer_has_no_limit_while_its_engine_is_healthy(fleet):
    await fleet.up(flags="--first-token-timeout 0.1 --stall-timeout 0.1", token_time=0.05)
    body = chat()
    assert_right(await fleet.ask(body), body)
    assert [seen.path for seen in fleet.decoders[0].requests].count("/v1/chat/completions") == 1


async def test_a_prefiller_that_is_no_engine_is_not_trusted(fleet):
    fleet.prefillers.append(await fleet.serve(Response("<html>")))
    await fleet.up(0, 1, flags="--require-prefiller")
    response = await fleet.ask(chat(model=None))
    assert (response.status_code, fleet.decoders[0].requests) == (502, [])


async def test_keep_alive_comments_do_not_hide_a_stall(fleet):
    async def wedged(scope, receive, send):
        async def events():
            yield b'data: {"choices":[{"index":0,"text":"a"}]}\n\n'
            for _ in range(1000 if scope["method"] == "POST" else 0):
                yield b": keep-alive\n\n"
                await asyncio.sleep(0.02)

        await StreamingResponse(events(), media_type="text/event-stream")(scope, receive, send)

    fleet.mixed.append(await fleet.serve(wedged))
    await fleet.up(0, 0, flags="--stall-timeout 0.3 --continuation never")
    assert "waiting for the next token" in (await fleet.ask(completion(stream=True))).text


async def test_an_option_that_a_continuation_would_read_is_checked_at_once(fleet):
    await fleet.up()
    for name in ("stop", "tool_choice", "stream_options", "min_tokens"):
        reply = await fleet.ask(chat(stream=True, **{name: ["x" * 2**20]}))
        assert (reply.status_code, f"`{name}` is over" in reply.text) == (400, True)


@pytest.mark.parametrize("policy", ["latency", "least-load"])
async def test_a_request_with_a_huge_template_is_answered_and_logged(fleet, caplog, policy):
    caplog.set_level("INFO", "proxy.request")
    await fleet.up(flags=f"--policy {policy}")
    assert (await fleet.ask(chat(chat_template="x" * 2**20))).is_success
    (line,) = await until(lambda: [e.fields for e in caplog.records if e.name == "proxy.request"])
    assert (line["outcome"], line["shape"].model) == ("ok", "sim")


async def test_an_error_in_one_watch_leaves_the_others_timed(fleet):
    scheduler = Scheduler(Settings(redis_url=fleet.redis.url))
    scheduler.view.overdue, watchdog = {"drained:1"}, Watchdog(scheduler)
    drained = Charge("drained:1", "http://drained:1", "decode", 1)
    fleet.later(watchdog.run())
    with pytest.raises(ZeroDivisionError), watchdog.watch(drained, 60, "a token") as watch:
        watch.can_move = lambda: 1 / 0
        await asyncio.Future()
    with pytest.raises(Failure, match="timed out"), watchdog.watch(None, 0, "a token"):
        await asyncio.Future()
