"""/requests, `pd-proxy requests`, traceparent, and the data of the status page."""

import json
import logging

import pytest

from proxy.telemetry.recorder import MAX_UNREPORTED
from proxy.telemetry.tally import BOUNDS, Histogram, quantile
from tests.support.basics import until
from tests.support.cluster import run
from tests.support.requests import assert_right, chat

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def named(request_id):
    return {"headers": {"x-request-id": request_id}}


async def listed(fleet, count, at=0):
    async def has_them():
        found = (await fleet.get("/requests", at)).json().get("requests", [])
        return len(found) >= count and found

    return await until(has_them)


def reported(fleet):
    return sum(json.loads(step)[1] for step in fleet.redis.client.hvals("pd:recent:traffic"))


async def test_slow_retried_and_failed_requests_of_all_replicas_are_listed(fleet):
    await fleet.up(1, 1, replicas=2, flags="--slow-first-token 1 --max-retries 2")
    prefiller = fleet.prefillers[0]
    prefiller.fail("status", status=503)
    await fleet.ask(chat(), **named("again"))
    prefiller.fail("status", status=503, times=2)
    await fleet.ask(chat(), at=1, **named("lost"))
    prefiller.fail("stall")
    waiting = fleet.later(fleet.ask(chat(stream=True), at=1, timeout=1.3, **named("tired")))
    await until(waiting.done)

    tired, lost, again = await listed(fleet, 3)
    assert (again["id"], again["why"], again["outcome"]) == ("again", ["retried"], "ok")
    assert [each["cause"] for each in again["attempts"]] == ["status 503", "ok"]
    assert (lost["why"], lost["status"]) == (["retried", "failed"], 503)
    assert (tired["why"], tired["outcome"]) == (["slow"], "disconnected")
    assert 1000 < tired["prefill_ms"] <= tired["total_ms"]
    assert [again["replica"], lost["replica"]] == [r.scheduler.replica for r in fleet.replicas]
    assert (await fleet.get("/requests?slow")).json() == {"requests": [tired]}
    assert (await fleet.get("/requests?id=lo")).json() == {"requests": [lost]}
    assert "héllo" not in str(fleet.redis.client.lrange("pd:recent:requests", 0, -1))


@pytest.mark.parametrize("stream", [True, False])
async def test_a_long_answer_is_slow_only_if_its_tokens_are(fleet, stream):
    await fleet.up(0, 0, mixed=1, replicas=0, token_time=0.02)
    for at, allowance in enumerate(("0.1", "0.001")):
        await fleet.replica(f"--slow-first-token 0.6 --slow-token {allowance}")
        await fleet.ask(chat(stream=stream, max_tokens=40, ignore_eos=True), at, **named(allowance))
    await until(lambda: reported(fleet) == 2)
    (slow,) = await listed(fleet, 1)
    assert (slow["id"], slow["why"], slow["tokens"]) == ("0.001", ["slow"], 40)
    assert slow["streaming_ms" if stream else "decoder_wait_ms"] > 700


async def test_a_continued_answers_phases_add_up(fleet):
    await fleet.up(1, 1, prefill_time=0.2)
    fleet.decoders[0].fail("cut", after=4)
    await fleet.ask(chat(stream=True))
    (found,) = await listed(fleet, 1)
    phases = sum(found[f"{name}_ms"] for name in ("queue", "prefill", "decoder_wait", "streaming"))
    assert found["prefill_ms"] > 390
    assert found["total_ms"] - 150 < phases < found["total_ms"] + 1


async def test_healthy_and_rejected_requests_write_nothing_to_the_list(fleet):
    await fleet.up(1, 1)
    for body in (chat(), chat(stream=True), chat(model="unknown")):
        await fleet.ask(body)
    await until(lambda: reported(fleet) == 3)
    assert not fleet.redis.client.exists("pd:recent:requests")


async def test_the_newest_failures_wait_out_an_outage_of_redis(fleet):
    await fleet.up(0, 0)
    fleet.redis.kill()
    for number in range(MAX_UNREPORTED + 5):
        await fleet.ask(chat(), **named(str(number)))
    refused = await fleet.get("/requests")
    assert (refused.status_code, "Redis" in refused.json()["error"]) == (503, True)
    fleet.redis.start()
    found = await listed(fleet, MAX_UNREPORTED)
    assert sorted(int(each["id"]) for each in found) == list(range(5, MAX_UNREPORTED + 5))


async def test_a_stopping_replica_reports_what_it_cut_off(fleet):
    await fleet.up(1, 1, replicas=2)
    await fleet.hold(at=1)
    await fleet.replicas[1].stop()
    assert (await listed(fleet, 1))[0]["outcome"] == "broken"


async def test_the_command_lists_them_and_tells_ones_story(fleet):
    await fleet.up(1, 1, flags="--admin-key root")
    target = ["--url", fleet.replicas[0].url, "--admin-key", "root"]
    assert (await run("requests", *target)).stdout.startswith("no recent slow, retried or failed")
    fleet.decoders[0].fail("status", status=503)
    await fleet.ask(chat(), headers={"x-request-id": "a&b #1", "traceparent": TRACEPARENT})
    fleet.decoders[0].fail("status", status=503, times=3)
    await fleet.ask(chat(), **named("lost\x9b2J".encode()))
    await until(lambda: fleet.redis.client.llen("pd:recent:requests") == 2)

    _, again, lost = (await run("requests", *target)).stdout.splitlines()
    pair = f"{fleet.prefillers[0].address} > {fleet.decoders[0].address}"
    assert all(part in again for part in ("a&b #1", "retried", pair, "status 503"))
    assert r"lost\x9b2J" in lost
    story = (await run("requests", "a&b #", *target)).stdout
    assert all(part in story for part in (TRACEPARENT, "decoder wait", f"2  {pair}  ok"))
    assert (await run("requests", "--slow", *target)).stdout == "no recent slow requests\n"
    newest = json.loads((await run("requests", "--json", "--limit", "1", *target)).stdout)
    assert [each["outcome"] for each in newest["requests"]] == ["failed"]
    unknown = await run("requests", "other", *target)
    assert (unknown.returncode, "has that id" in unknown.stderr) == (1, True)
    for path in ("/requests", "/activity"):
        assert (await fleet.get(path)).status_code == 401


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
async def test_traceparent_reaches_both_legs_of_every_attempt_and_the_log(fleet, caplog, connector):
    caplog.set_level(logging.INFO, "proxy.request")
    await fleet.up(1, 1, replicas=0, connector=connector)
    await fleet.replica(f"--connector {connector} --bootstrap-port {fleet.prefillers[0].port}")
    fleet.decoders[0].fail("cut", after=4)
    headers = {"traceparent": TRACEPARENT, "tracestate": "a=b"}
    assert_right(await fleet.ask(body := chat(stream=True), headers=headers), body)
    seen = fleet.prefillers[0].requests + fleet.decoders[0].requests
    assert [headers.items() <= each.headers.items() for each in seen] == [True] * 4
    (line,) = await until(lambda: [r for r in caplog.records if r.name == "proxy.request"])
    assert line.fields["traceparent"] == TRACEPARENT


async def test_any_replica_shows_the_whole_fleets_traffic_and_events(fleet):
    async def has_seen_all():
        activity = (await fleet.get("/activity", at=2)).json()
        rates = [point["requests_per_second"] for point in activity["traffic"]]
        return round(5 * sum(rates)) == 7 and activity

    await fleet.up(1, 2, replicas=3, flags="--max-retries 1", prefill_time=0.25)
    for at in (0, 1) * 3:
        await fleet.ask(chat(stream=True), at)
    fleet.prefillers[0].fail("status", status=503)
    await fleet.ask(chat())
    await fleet.post("/instances/drain", {"instances": fleet.decoders[0].url})
    activity = await until(has_seen_all, 15)
    assert round(5 * sum(point["failures_per_second"] for point in activity["traffic"])) == 1
    timed = [point for point in activity["traffic"] if point["first_token_p50"]]
    assert timed
    assert all(0.25 < point["first_token_p50"] < point["first_token_p95"] for point in timed)
    newest = activity["events"][0]
    assert (newest["event"], newest["backend"]) == ("drain", fleet.decoders[0].address)


def test_quantiles_are_read_between_the_bounds():
    histogram = Histogram()
    assert quantile(0.5, histogram.counts) is None
    for seconds in (0.3, 0.3, 0.6, 10000):
        histogram.observe(seconds)
    found = [quantile(share, histogram.counts) for share in (0.25, 0.5, 0.625, 0.95)]
    assert found == [0.375, 0.5, 0.625, BOUNDS[-1]]
