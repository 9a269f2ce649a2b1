import asyncio
import json
from collections import Counter

import httpx
import pytest

from proxy.core.backend import Reading
from proxy.fleet.pages import read_loads, read_ranks
from tests.support.basics import until
from tests.support.requests import assert_right, chat
from tests.support.stepped import Stepped

HEADER = "x-data-parallel-rank"
IDLE = Reading(running=0, kv_usage=0, capacity=1000)


async def up(fleet, connector="nixl", flags="", d=1):
    for role, group, count in (("prefill", fleet.prefillers, 1), ("decode", fleet.decoders, d)):
        for _ in range(count):
            group.append(await fleet.engine(connector=connector, role=role, data_parallel_size=4))
    ports = f"--connector {connector} --bootstrap-port {fleet.prefillers[0].port}"
    await fleet.up(0, 0, replicas=2, flags=f"{ports} --probe-interval 0.2 {flags}")
    await until(lambda: all(ranks_of(fleet.redis, address) for address in fleet.redis.load()))


def ranks_of(server, address):
    return json.loads(server.client.hget(f"pd:backend:{address}", "ranks") or "[]")


def loads_of(server, address="d1:1"):
    return [rank["load"] for rank in ranks_of(server, address)]


def seen_by(engine):
    return Counter(each.headers.get(HEADER) for each in engine.requests)


@pytest.mark.parametrize("connector", ["nixl", "mooncake", "sglang"])
async def test_streams_spread_over_ranks_and_a_conversation_stays_on_one(fleet, connector):
    await up(fleet, connector)
    held = [await fleet.hold(at=number % 2) for number in range(8)]
    assert [rank.running for rank in fleet.decoders[0].engine.ranks] == [2] * 4
    [decoder] = [
        b for b in (await fleet.get("/status")).json()["backends"] if b["role"] == "decode"
    ]
    assert ([rank["requests"] for rank in decoder["ranks"]], decoder["inflight"]) == ([2] * 4, 8)
    for task, _ in held:
        task.cancel()

    fleet.prefillers[0].seen.clear()
    messages = []
    for turn in range(5):
        messages.append({"role": "user", "content": f"turn {turn} " * 500})
        body = chat(messages=messages)
        assert_right(reply := await fleet.ask(body, at=turn % 2), body)
        messages.append(reply.json()["choices"][0]["message"] | {"role": "assistant"})
    assert len(seen_by(fleet.prefillers[0])) == 1
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 3000
    await fleet.idle()
    assert loads_of(fleet.redis, fleet.decoders[0].address) == [0] * 4


async def test_a_session_keeps_its_ranks_under_any_policy(fleet):
    await up(fleet, flags="--policy round-robin")
    for turn in range(4):
        await fleet.ask(chat(), at=turn % 2, headers={"x-session-id": "s"})
    assert len(seen_by(fleet.prefillers[0])) == len(seen_by(fleet.decoders[0])) == 1
    for _ in range(4):
        await fleet.ask(chat())
    assert len(seen_by(fleet.prefillers[0])) == len(seen_by(fleet.decoders[0])) == 4


@pytest.mark.parametrize("connector", ["nixl", "mooncake", "sglang"])
async def test_a_clients_own_rank_is_kept(fleet, connector):
    await up(fleet, connector)
    for body in (chat(), chat(stream=True)):
        assert_right(await fleet.ask(body, headers={HEADER: "2"}), body)
    assert seen_by(fleet.prefillers[0]) == seen_by(fleet.decoders[0]) == {"2": 2}


async def test_no_rank_is_named_or_charged_on_a_route_that_ignores_it(fleet):
    await up(fleet)
    decoder = fleet.decoders[0]
    decoder.fail("stall")
    fleet.later(fleet.post("/v1/responses", {"model": "sim", "input": "Hi"}))
    await until(lambda: decoder.running)
    assert fleet.redis.load()[decoder.address] > sum(loads_of(fleet.redis, decoder.address)) == 0
    assert not any(HEADER in each.headers for each in decoder.seen)


async def test_a_cap_counts_the_address(fleet):
    await up(fleet, flags="--max-inflight 2 --queue-size 0")
    await asyncio.gather(fleet.hold(), fleet.hold())
    assert (await fleet.ask(chat())).status_code == 429


async def test_an_engine_competes_by_its_best_rank(any_redis):
    replica = await Stepped(any_redis, "a", "--decode d1:1 d2:1").start()
    replica.membership.report_load("d1:1", IDLE, [IDLE] * 3)
    leases = [await replica.reserve("whole") for _ in range(8)]
    placed = Counter((each.decode.backend, each.decode.rank) for each in leases)
    assert placed == {("d1:1", 0): 2, ("d1:1", 1): 2, ("d1:1", 2): 2, ("d2:1", None): 2}
    assert any_redis.load() == {"d1:1": 660, "d2:1": 220}


async def test_each_rank_admits_by_its_own_memory(start_line):
    replica, line = await start_line("--decode d1:1")
    replica.membership.report_load("d1:1", IDLE, [IDLE, IDLE])
    for name in "abc":
        await line.add(name, 1, plan="whole", decode_load=700)
    granted = await line.granted()
    assert {name: lease.decode.rank for name, lease in granted.items()} == {"a": 0, "b": 1}
    granted["b"].release()
    assert (await line.granted())["c"].decode.rank == 1


async def test_ranks_are_counted_anew_after_a_flush(any_redis):
    replica = await Stepped(any_redis, "a", "--decode d1:1").start()
    replica.membership.report_load("d1:1", IDLE, [IDLE] * 2)
    first = await replica.reserve("whole", decode_load=70)
    await replica.reserve("whole", decode_load=30)
    any_redis.client.flushall()
    await replica.join()
    replica.membership.report_load("d1:1", IDLE, [IDLE] * 2)
    assert loads_of(any_redis) == [80, 40]
    first.release()
    assert loads_of(any_redis) == [0, 40]


@pytest.mark.parametrize("change", ["it has one now", "it is down"])
async def test_ranks_that_may_be_gone_are_not_named(any_redis, change):
    replica = await Stepped(any_redis, "a", "--decode d1:1").start()
    replica.membership.report_load("d1:1", IDLE, [IDLE] * 2)
    replica.membership.report_load("d1:1", Reading())
    assert (await replica.reserve("whole")).decode.rank == 0
    if change == "it is down":
        await replica.membership.report_health("d1:1", "cannot be reached")
        await replica.membership.report_health("d1:1", None)
    else:
        replica.membership.report_load("d1:1", IDLE)
    assert (await replica.reserve("whole")).decode.rank is None


def test_ranks_are_in_the_order_of_their_labels_as_numbers():
    page = "".join(f'vllm:num_requests_running{{engine="{n}"}} {n}\n' for n in (10, 8, 9))
    assert [each.running for each in read_ranks(page)] == [8, 9, 10]


@pytest.mark.parametrize("page", ['{"loads": [{"dp_rank": 0}, {"dp_rank": 2}]}', "Not Found", ""])
def test_a_list_of_ranks_with_a_gap_is_not_used(page):
    assert read_loads(page) == []


async def with_a_hung_rank(fleet, flags):
    await fleet.up(0, 0, mixed=1, flags=flags, data_parallel_size=3)
    engine = fleet.mixed[0]
    await until(lambda: fleet.redis.client.hget(f"pd:backend:{engine.address}", "ranks"))
    engine.fail("hung_rank", rank=1)
    return engine


def count_on_rank(engine, rank):
    chats = engine.seen_on("/v1/chat/completions")
    return sum(each.headers.get("x-data-parallel-rank") == str(rank) for each in chats)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hung_rank_gets_no_requests_until_it_generates_again(fleet, stream):
    async def ask_some():
        for number in range(9):
            body, session = chat(stream=stream), {"x-session-id": str(number % 3)}
            assert_right(await fleet.ask(body, headers=session if number < 6 else {}), body)

    async def is_reported():
        return "its rank 1 does not generate" in (await fleet.get("/status")).text

    timeouts = "--prefill-timeout 1 --first-token-timeout 1 --stall-timeout 1"
    engine = await with_a_hung_rank(fleet, timeouts)
    await ask_some()
    assert count_on_rank(engine, 1) == 1
    await until(is_reported)
    assert fleet.redis.state(engine.address) == "serving"
    engine.heal()
    await until(lambda: not fleet.replicas[0].scheduler.rank_health.doubts)
    await ask_some()
    assert count_on_rank(engine, 1) > 1


async def test_a_hung_rank_is_found_though_its_clients_leave_before_any_timeout(fleet):
    engine = await with_a_hung_rank(fleet, "--slow-first-token 0.1 --stall-timeout 1")
    with pytest.raises(httpx.TimeoutException):
        await fleet.ask(chat(), headers={"x-data-parallel-rank": "1"}, timeout=0.5)
    await until(fleet.replicas[0].scheduler.rank_health.avoided)
    for _ in range(6):
        assert_right(await fleet.ask(body := chat()), body)
    assert count_on_rank(engine, 1) == 1


async def test_a_hung_rank_is_found_on_a_route_where_the_engine_picks_the_rank(fleet):
    engine = await with_a_hung_rank(fleet, "--prefill-timeout 0.5 --stall-timeout 0.5")
    body = {"input": "Hi", "stream": True, "max_output_tokens": 100, "ignore_eos": True}
    await asyncio.gather(*(fleet.post("/v1/responses", body) for _ in range(3)))
    ranks = fleet.replicas[0].scheduler.rank_health
    await until(lambda: ranks.avoided() == [(engine.address, 1)])
