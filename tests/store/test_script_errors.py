"""No request takes a replica off Redis, whatever its body, and neither does a bug in a script."""

import asyncio
import json
import random

import pytest

from proxy.core.placement import SchedulingRequest
from proxy.protocol.routes import ROUTES
from tests.support.basics import until
from tests.support.requests import assert_right, chat

FIELDS = [
    *("prompt", "messages", "input", "token_ids", "tokens", "system", "tools", "query"),
    *("documents", "n", "stream", "stop", "max_tokens", "priority", "cache_salt", "echo"),
    *("role", "content", "type", "text", "sampling_params", "stop_conditions", "tool_choice"),
]
LEAVES = [None, True, 0, 1, -1, 2**70, 0.5, 1e300, "", "a", "\0", "\ud800", "é" * 600, [], {}]
KNOWN_ODD = [{"prompt": ["a"] * 200}, {"messages": [1]}, {"messages": [0, 0]}, {}]


def value_of(rng, depth):
    kind = rng.randrange(4) if depth else 0
    if kind == 1:
        return [value_of(rng, depth - 1)] * rng.choice([1, 2, 50])
    return object_of(rng, depth - 1) if kind == 2 else rng.choice(LEAVES)


def object_of(rng, depth):
    return {name: value_of(rng, depth) for name in rng.sample(FIELDS, rng.randint(1, 3))}


@pytest.mark.parametrize("is_queued", [False, True])
async def test_no_body_on_any_route_takes_a_replica_off_redis(fleet, is_queued):
    caps = "--max-inflight 1" if is_queued else ""
    await fleet.up(replicas=2, flags=f"{caps} --max-retries 1", max_model_len=400, token_time=0)
    rng, paths = random.Random(1), [route.path for route in ROUTES] + ["/generate"]
    schedulers = [replica.scheduler for replica in fleet.replicas]
    for path in paths:
        bodies = KNOWN_ODD + [object_of(rng, 2) for _ in range(8)]
        lease = await schedulers[1].ledger.reserve(plain_request())
        asking = [fleet.later(fleet.post(path, content=json.dumps(body))) for body in bodies]
        if is_queued:  # so that the other replica's script grants the first of them
            await until_queued_or_answered(fleet, asking)
        lease.release()
        for body, reply in zip(bodies, await asyncio.gather(*asking), strict=True):
            assert b"the proxy failed" not in reply.content, (path, body)
    await fleet.idle()
    assert [(each.link.generation, each.link.script_errors) for each in schedulers] == [(1, 0)] * 2


async def until_queued_or_answered(fleet, asking):
    await until(
        lambda: fleet.redis.client.zcard("pd:queue") == sum(not each.done() for each in asking)
    )


def plain_request(**fields):
    return SchedulingRequest(
        plan="whole", tokens=1, prefill_load=1, decode_load=1, alone=True, **fields
    )


@pytest.mark.parametrize("is_queued", [False, True])
async def test_a_bug_in_one_reservation_is_counted_and_costs_no_request(fleet, is_queued, caplog):
    await fleet.up(0, 0, mixed=1, replicas=2, flags="--max-inflight 2")
    ours, other = (replica.scheduler for replica in fleet.replicas)
    blockers = [await other.ledger.reserve(plain_request()) for _ in range(2 * is_queued)]
    # An id that is no text, which the script trips over as it grants the lease.
    faulty = fleet.later(ours.ledger.reserve(plain_request(reply=["a"])))
    asking = fleet.later(fleet.ask(body := chat(), at=1))
    if is_queued:
        await until(lambda: fleet.redis.client.zcard("pd:queue") == 2)
    for blocker in blockers:
        blocker.release()

    lease = await faulty
    assert_right(await asking, body)
    await until(lambda: sum(fleet.redis.load().values()) == lease.decode.load)
    lease.release()
    await fleet.idle()
    assert [each.link.script_errors for each in (ours, other)] == [1, 0]
    assert [each.link.generation for each in (ours, other)] == [1, 1]
    assert "a bug in pd-proxy" in caplog.text


async def test_a_bug_in_another_script_fails_only_that_call(fleet):
    await fleet.up()
    link = fleet.replicas[0].scheduler.link
    link.send("forget", addresses=7)
    assert await link.call("status")
    assert (link.script_errors, link.generation) == (1, 1)
