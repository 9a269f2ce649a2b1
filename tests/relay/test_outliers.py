"""Engines that pass their probes and fail requests, and requests that fail wherever they go."""

import asyncio
import json
import time
from collections import Counter

import pytest
from starlette.responses import Response

from proxy.relay import retries as budget
from proxy.scheduler import outliers
from tests.support.basics import until
from tests.support.requests import assert_right, chat, traffic

either_side = pytest.mark.parametrize("side", ["prefillers", "decoders"])


def chats(*engines):
    return sum(seen.path == "/v1/chat/completions" for each in engines for seen in each.seen)


def ejected(fleet):
    return {target.backend for target in fleet.replicas[0].scheduler.outliers.ejections}


async def answer(fleet, count, clients=6, **fields):
    async with traffic([each.url for each in fleet.replicas], clients, **fields) as tally:
        await until(lambda: tally.answered >= count or tally.failures, 30)
    return tally.answered


@either_side
@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
async def test_an_engine_that_fails_fast_costs_no_request_and_gets_few(fleet, side, status):
    await fleet.up(3, 3, flags="--policy least-load")
    sick = getattr(fleet, side)[0]
    sick.fail("status", status=status, times=None)
    answered = await answer(fleet, 100, max_tokens=4)
    assert chats(sick) < answered / 5
    assert ejected(fleet) <= {sick.address}


async def test_most_decoders_may_be_overloaded(fleet):
    await fleet.up(1, 6)
    await answer(fleet, 12)
    for sick in fleet.decoders[:4]:
        sick.fail("status", status=503, times=None)
    answered = await answer(fleet, 100, max_tokens=4)
    assert chats(*fleet.prefillers) < 1.4 * answered


async def test_an_ejection_is_shown_and_ends_by_trials(fleet, caplog):
    await fleet.up(1, 2)
    sick, record = fleet.decoders[0], f"pd:backend:{fleet.decoders[0].address}"
    sick.fail("status", status=401, times=None)
    async with traffic([fleet.replicas[0].url], max_tokens=4):
        shown = await until(lambda: json.loads(fleet.redis.client.hget(record, "ejected") or "{}"))
        sick.heal()
        await until(lambda: fleet.redis.client.hget(record, "ejected") == "{}")
        before = chats(sick)
        await until(lambda: chats(sick) > before + 20, 3)
    assert shown == {fleet.replicas[0].scheduler.replica: "status 401"}
    events = [json.loads(each) for each in fleet.redis.client.lrange("pd:recent:events", 0, 1)]
    assert [each["event"] for each in events] == ["readmit", "eject"]
    assert caplog.text.count("is ejected") == 1


@pytest.mark.parametrize("no", [False, 0, "false"])
async def test_a_long_unstreamed_answer_confirms_a_refusal_before_it_ends(fleet, no):
    await fleet.up(1, 2, token_time=0.01)
    sick = fleet.decoders[0]
    sick.fail("status", status=401, times=None)
    bodies = [chat(max_tokens=10000, ignore_eos=True, stream=no) for _ in range(2)]
    asking = [fleet.later(fleet.ask(each)) for each in bodies]
    await until(lambda: ejected(fleet) == {sick.address})
    assert not any(each.done() for each in asking)


async def test_the_last_working_engine_is_tried_again_after_a_hiccup(fleet):
    await fleet.up(1, 2)
    sick, well = fleet.decoders
    sick.fail("status", status=401, times=None)
    await answer(fleet, 10)
    well.fail("status", status=503)
    assert_right(await fleet.ask(body := chat()), body)


async def test_a_lost_adapter_takes_nothing_else_from_its_engine(fleet):
    await fleet.up(1, 2, flags="--probe-interval 1h", adapters=("tuned",))
    forgetful = fleet.decoders[0]
    forgetful.engine.adapters.clear()
    for _ in range(6):
        assert (await fleet.ask(chat(model="tuned"))).status_code == 200
    assert chats(forgetful) == 1
    assert {(await fleet.hold())[1] for _ in range(2)} == {each.address for each in fleet.decoders}
    await until(
        lambda: fleet.replicas[0].scheduler.view.backends[forgetful.address].models == ("sim",)
    )


async def test_waiters_are_not_fed_to_an_engine_that_has_begun_to_fail(fleet):
    await fleet.up(1, 2, flags="--max-inflight 1")
    holders = dict(reversed(each) for each in [await fleet.hold(), await fleet.hold()])
    bodies = [chat(stream=True, max_tokens=2) for _ in range(40)]
    asking = [fleet.later(fleet.ask(body)) for body in bodies]
    await until(lambda: fleet.redis.client.zcard("pd:queue") == len(bodies))
    sick = fleet.decoders[0]
    sick.fail("status", status=503, times=None)
    for holder in holders.values():
        holder.cancel()
    for body, reply in zip(bodies, await asyncio.gather(*asking), strict=True):
        assert_right(reply, body)
    assert chats(sick) < len(bodies) / 4


async def test_waiters_go_to_an_engine_that_is_well_again(fleet):
    await fleet.up(1, 2, flags="--max-inflight 1")
    _, busy = await fleet.hold()
    next(each for each in fleet.decoders if each.address != busy).fail("status", status=503)
    retried = fleet.later(fleet.ask(first := chat()))
    await until(lambda: ejected(fleet))
    assert_right(await fleet.ask(second := chat()), second)
    assert_right(await retried, first)


@either_side
async def test_a_bad_key_is_refused_unchanged_and_ejects_nothing(fleet, side):
    fleet.prefillers += [await fleet.engine() for _ in range(2 * (side == "decoders"))]
    await fleet.up(2 * (side == "prefillers"), 2, api_key="good")
    for _ in range(5):
        reply = await fleet.ask(chat(), headers={"authorization": "Bearer bad"})
        assert (reply.status_code, reply.json()) == (401, {"error": "Unauthorized"})
        assert_right(
            await fleet.ask(body := chat(), headers={"authorization": "Bearer good"}), body
        )
    assert chats(*getattr(fleet, side)) == 5 * 3
    assert not ejected(fleet)


async def test_a_stored_response_is_not_held_against_the_engines_that_lack_it(fleet):
    await fleet.up(0, 2)
    fleet.share_faults(fleet.decoders).fail("status", status=404)
    body = {"model": "sim", "input": "Hi", "previous_response_id": "resp_1"}
    assert (await fleet.post("/v1/responses", body)).status_code == 404
    assert not ejected(fleet)


@either_side
async def test_a_request_that_fails_everywhere_marks_no_engine_and_moves_no_session(fleet, side):
    await fleet.up(3, 3, replicas=0)
    for engine in getattr(fleet, side) + fleet.decoders:
        engine.poison = b"poison"
    await fleet.replica()

    async def places():
        asking = [
            fleet.ask(chat(max_tokens=1), headers={"x-session-id": name}) for name in "abcdef"
        ]
        replies = await asyncio.gather(*asking)
        return [
            (each.headers["x-prefill-backend"], each.headers["x-decode-backend"])
            for each in replies
        ]

    before, scheduler = await places(), fleet.replicas[0].scheduler
    for _ in range(8):
        replies = await asyncio.gather(*(fleet.ask(chat(user="poison")) for _ in range(3)))
        assert {each.status_code for each in replies} == {500}
        assert not (ejected(fleet) or scheduler.passive_health.avoided)
        assert await places() == before


@pytest.mark.parametrize("status", [429, 503])
async def test_retries_do_not_multiply_an_overload(fleet, status, monkeypatch):
    monkeypatch.setattr(budget, "RETRIES_A_SECOND", 0)
    await fleet.up(0, 0, mixed=3)
    fleet.share_faults(fleet.mixed).fail("status", status=status, times=None)
    statuses = Counter()
    for _ in range(20):
        replies = await asyncio.gather(*(fleet.ask(chat()) for _ in range(10)))
        statuses.update(each.status_code for each in replies)
    assert statuses == {status: 200}
    assert 200 + budget.BURST <= chats(*fleet.mixed) <= 200 * 1.2 + budget.BURST + 20


async def test_a_burst_of_retries_is_free_while_an_engine_works(fleet):
    await fleet.up(0, 0, mixed=4)
    bodies = [chat(max_tokens=1) for _ in range(4 * budget.BURST)]
    for engine in fleet.mixed:
        engine.fail("freeze")
    asking = [fleet.later(fleet.ask(body)) for body in bodies]
    await until(lambda: chats(*fleet.mixed) == len(bodies))
    for engine in fleet.mixed:
        engine.heal()
    for sick in fleet.mixed[:2]:
        sick.fail("status", status=503, times=None)
    for body, reply in zip(bodies, await asyncio.gather(*asking), strict=True):
        assert_right(reply, body)


async def test_decoders_that_cannot_pull_kv_cost_few_prefills(fleet):
    await fleet.up(2, 4)
    for sick in fleet.decoders[:2]:
        sick.fail("untransferable", times=None)
    answered = await answer(fleet, 150, max_tokens=4)
    assert chats(*fleet.prefillers) < 1.3 * answered


async def test_a_pair_that_cannot_transfer_is_kept_apart_and_both_go_on_serving(fleet):
    await fleet.up(2, 2)
    prefiller, decoder = fleet.prefillers[0], fleet.decoders[0]
    decoder.fail("untransferable", peer=prefiller.address, times=None)
    answered = await answer(fleet, 300, max_tokens=2)
    assert chats(*fleet.prefillers) < 1.1 * answered
    assert min(chats(prefiller), chats(decoder)) > answered / 10


async def test_a_queued_retry_is_not_spent_on_trials(fleet):
    await fleet.up(1, 2, flags="--max-inflight 1")
    stream, busy = await fleet.hold()
    sick = next(each for each in fleet.decoders if each.address != busy)
    sick.fail("status", status=503, times=None)
    before, asking = chats(sick), fleet.later(fleet.ask(body := chat()))
    ejections = fleet.replicas[0].scheduler.outliers.ejections
    await until(lambda: ejections)
    await until(lambda: all(time.monotonic() > e.next_trial + 0.6 for e in ejections.values()))
    assert chats(sick) == before + 1
    stream.cancel()
    assert_right(await asking, body)


async def test_tokenizing_is_no_trial_and_no_sign_of_life(fleet):
    await fleet.up(0, 0, mixed=2, flags="--policy round-robin")
    fleet.mixed[0].fail("status", status=500)
    for _ in range(2):
        await fleet.ask(chat())
    scheduler, sick = fleet.replicas[0].scheduler, fleet.mixed[0]
    (ejection,) = scheduler.outliers.ejections.values()
    ejection.next_trial, last_alive = 0, dict(scheduler.passive_health.last_alive)
    for _ in range(10):
        await fleet.post("/tokenize", {"model": "sim", "prompt": "hi"})
    assert any(seen.path == "/tokenize" for seen in sick.seen)
    assert (ejected(fleet), scheduler.passive_health.last_alive) == ({sick.address}, last_alive)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_a_busy_peer_fails_late_ejects_nothing(fleet, stream):
    delays = [0, 1.3]

    async def failing(scope, receive, send):
        is_post = scope["method"] == "POST"
        await asyncio.sleep(delays.pop(0) if is_post and delays else 0)
        await Response(status_code=500 if is_post else 200)(scope, receive, send)

    engines = [await fleet.serve(failing) for _ in range(2)]
    await fleet.replica(f"--max-retries 2 --mixed {engines[0].url} {engines[1].url}")
    assert (await fleet.ask(chat(stream=stream))).status_code == 500
    assert not ejected(fleet)


async def test_engines_that_are_all_overloaded_do_not_show_as_ejected(fleet, monkeypatch):
    monkeypatch.setattr(outliers, "RECENT_SECONDS", 0)  # as between requests that are far apart
    await fleet.up(0, 0, mixed=3)
    fleet.share_faults(fleet.mixed).fail("status", status=429, times=None)
    for _ in range(4):
        assert (await fleet.ask(chat())).status_code == 429
    assert not fleet.replicas[0].scheduler.outliers.causes()
