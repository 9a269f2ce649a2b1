"""`pd-proxy plan`, on logs of real replicas."""

import asyncio
import json
from xml.etree import ElementTree

import pytest

from proxy.plan.load import Load
from proxy.plan.log import read_log
from tests.support.basics import until
from tests.support.cluster import run
from tests.support.requests import chat

SECRET, PREFILL_TOKEN_SECONDS = "confidential", 5e-5


async def logs_of(fleet, cluster, agents, turns):
    """One replica logs text, and the other JSON."""
    await fleet.up(
        2,
        1,
        replicas=0,
        kv_tokens=200_000,
        token_time=0.002,
        prefill_token_time=PREFILL_TOKEN_SECONDS,
    )
    flags = ["--redis-url", fleet.redis.url, "--keep-roles", "--first-token-target", "0.5"]
    flags += [
        "--prefill",
        *(each.url for each in fleet.prefillers),
        "--decode",
        fleet.decoders[0].url,
    ]
    replicas = [await cluster.replica(*flags, "--log-format", each) for each in ("text", "json")]
    await cluster.answers(replicas[0].url + "/health")

    async def converse(number):
        messages = [{"role": "system", "content": f"{SECRET} rules. " * 100}]
        for turn in range(turns):
            messages.append(
                {"role": "user", "content": f"{number} {turn} {SECRET} " * 40 * (1 + number % 4)}
            )
            body = chat(messages=messages, stream=True, max_tokens=12)
            await cluster.http.post(replicas[turn % 2].url + "/v1/chat/completions", json=body)
            messages.append({"role": "assistant", "content": "Done."})
            await asyncio.sleep(0.05)

    await asyncio.gather(*map(converse, range(agents)))
    await until(lambda: all("kv_tokens" in each.log for each in replicas))
    await until(lambda: sum(each.log.count("hashes") for each in replicas) == agents * turns)
    paths = [cluster.folder / f"replica-{number}.txt" for number in range(2)]
    for path, replica in zip(paths, replicas, strict=True):
        lines = [
            "Started.",
            "{not json",
            *replica.log.splitlines(),
            replica.log.splitlines()[-1][:99],
        ]
        path.write_text("".join(f"proxy-1  | {each}\r\n" for each in lines))
        assert SECRET not in replica.log
    return list(map(str, paths))


def by_fleet_and_traffic(plan, figure):
    return {(each["fleet"], each["traffic"]): each[figure] for each in plan["fleets"]}


async def test_it_finds_the_turns_and_the_speeds_and_ranks_fleets(fleet, cluster, tmp_path):
    paths, chart = await logs_of(fleet, cluster, 8, 8), tmp_path / "plan.svg"
    log = read_log([*paths, paths[0]], None, 1000, lambda: None)
    assert (len(log.requests), sum(each.count for each in log.fleet.engines)) == (64, 3)
    assert [len(each) for each in Load(log.requests)._clients] == [8] * 8

    more = ["--fleet", "1+1", "12+4", "--traffic", "1", "10", "--keep-roles", "--chart", str(chart)]
    plan = json.loads((await run("plan", *paths, *more, "--json")).stdout)
    # The logged speeds are this machine's, so the order is certain, but not what is in time.
    waits = by_fleet_and_traffic(plan, "first_token_p95")
    assert waits["12+4", 10] < waits["1+1", 10]
    assert plan["engine"]["kv_tokens"] == 200_000
    assert plan["replayed"]["cache_hit_rate"] == pytest.approx(
        plan["logged"]["cache_hit_rate"], abs=0.15
    )
    assert (plan["recommended"], "fewer than 500 requests" in plan["doubts"][0]) == ([], True)
    assert "12+4 at 10x" in ElementTree.parse(chart).getroot().itertext()

    for arguments, cause in {
        (paths[0],): "needs 50 requests",
        (str(chart),): "no line is that of a request",
        (*paths, "--fleet", "4x8"): "is not a fleet such as 4+8",
        (*paths, "--model", "other"): "64 for `sim`",
    }.items():
        assert cause in (await run("plan", *arguments)).stderr


async def test_it_searches_for_the_smallest_fleet(tmp_path):
    """Eight requests a second, each with a prefill of 0.3 s, from six prefillers."""
    engines = [
        {"model": "m", "role": role, "ranks": 1, "kv_tokens": 10**6, "retention": 1, "count": count}
        for role, count in (("prefill", 6), ("decode", 1))
    ]
    lines = [
        {"time": "2026-01-01T00:00:00Z", "message": "fleet", "engines": engines, "settings": {}}
    ]
    for number in range(520):
        times = {
            "queue_ms": 1,
            "prefill_ms": 300,
            "decoder_wait_ms": 20,
            "streaming_ms": 200,
            "total_ms": 521,
        }
        minutes, seconds = divmod(number / 8, 60)
        lines.append(
            times
            | {
                "time": f"2026-01-01T00:{minutes:02.0f}:{seconds:06.3f}Z",
                "id": str(number),
                "outcome": "ok",
                "tokens": 20,
            }
            | {"attempts": [{"prefill": f"p{number % 6}", "decode": "d"}]}
            | {"shape": {"model": "m", "tokens": 5000, "bytes": 20_000}}
        )
    (log := tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    plan = json.loads((await run("plan", str(log), "--json")).stdout)
    [best] = plan["recommended"]
    assert (best["engines"], plan["logged"]["in_time"], plan["replayed"]["in_time"]) == (3, 1, 1)
    assert all(each["in_time"] < 0.9 for each in plan["fleets"] if each["engines"] < 3)
    assert (
        "At 1x, 4+1 is the smallest"
        in (await run("plan", str(log), "--fleet", "1+1", "4+1,5+2")).stdout
    )

    more = ["--fleet", "3+1", "6+1", "--traffic", "1", "2", "--keep-roles", "--json"]
    shares = by_fleet_and_traffic(
        json.loads((await run("plan", str(log), *more)).stdout), "in_time"
    )
    assert shares.pop(("3+1", 2)) < 0.5
    assert min(shares.values()) > 0.9

    # A batch that waited long is only load.
    waited = {"queue_ms": 20_000, "total_ms": 20_520, "tenant": "batch"}
    terms = {"terms": {"priority": 1, "queue-timeout": 600}, "is_judged": False}
    batch = [each | waited | {"shape": each["shape"] | terms} for each in lines[300:500]]
    lines[0] |= {"time": "2026-01-01T00:00:30Z", "replica": "a", "busy_replicas": 2}
    log.write_text("\n".join(map(json.dumps, lines + batch)))
    plan = json.loads((await run("plan", str(log), "--fleet", "6+1", "--json")).stdout)
    assert (plan["unjudged"], plan["logged"]["in_time"]) == (["batch"], 1)
    assert (plan["replayed_requests"], plan["replayed"]["requests"]) == (720, 520)
    assert plan["doubts"] == ["the logs of 1 of the replicas are missing"]
