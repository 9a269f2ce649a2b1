"""format-1.json is what a replica of format 1 had stored, with a lease and a waiter."""

import json
from pathlib import Path

import pytest

from proxy.store.endpoint import RedisUnavailable
from proxy.store.usage import UsageBook
from tests.simulation.invariants import check_store
from tests.support.stepped import Stepped

STORED = json.loads(Path(__file__).with_name("format-1.json").read_text())
FLAGS = "--prefill p1:1 p2:1 --decode d1:1 d2:1 d3:1"


@pytest.fixture
async def new(any_redis):
    client = any_redis.client
    writers = {
        "hash": lambda key, fields: client.hset(key, mapping=fields),
        "set": lambda key, members: client.sadd(key, *members),
        "zset": client.zadd,
        "string": client.set,
    }
    for kind, keys in STORED.items():
        for key, value in keys.items():
            writers[kind](key, value)
    client.hset("pd:backend:p1:1", mapping={"learned": "{}", "slowness": 3})
    replica = Stepped(any_redis, "new", FLAGS)
    await replica.join()
    await replica.sweep()
    return replica


async def test_what_users_stored_opens_whole(new):
    backends = new.view.backends
    assert {address: each.state for address, each in backends.items()} == {
        **dict.fromkeys(["p1:1", "p2:1", "d3:1", "d4:1"], "serving"),
        "d1:1": "drained",
    }
    assert (backends["d1:1"].reason, backends["d4:1"].weight, backends["d4:1"].group) == (
        "new driver",
        2,
        "g",
    )
    config = new.view.config
    assert (config.policy, config.max_inflight, config.tenants["a"].share) == ("latency", 7, 3)
    assert new.view.applied.config == STORED["hash"]["pd:config"]["config"]
    assert (new.view.requires_key, len(config.tenants_by_key)) == (True, 1)
    lease = await new.reserve(session="s")
    assert (lease.prefill.backend, lease.decode.backend) == ("p2:1", "d4:1")
    since, tenants = await UsageBook(new.link, new.view, 1).read()
    assert since == STORED["zset"]["pd:usage"]["a"]
    assert (tenants["a"].models["m"]["requests"], tenants["a"].models["m"]["prompt_tokens"]) == (
        2,
        30,
    )


async def test_the_applied_policy_is_the_one_that_the_scripts_follow(new, any_redis):
    assert any_redis.client.hget("pd:meta", "format") == "2"
    assert (
        any_redis.client.zscore("pd:pool:prefill", "p2:1") == 500
    )  # its backlog, and not its load


async def test_an_old_replica_is_shut_out_and_its_load_goes_with_its_heartbeat(new, any_redis):
    with pytest.raises(RedisUnavailable, match="FENCED"):
        Stepped(any_redis, "old").link.run(("collect", 1, "{}"))
    assert check_store(any_redis.command) == 0
    assert not any_redis.client.keys("pd:ordered:*")
    assert any_redis.load()["d4:1"] == 100
    any_redis.client.delete("pd:replica:old")
    await new.sweep()
    assert any_redis.is_idle()
    assert check_store(any_redis.command) == 0


async def test_speeds_are_learned_anew(new):
    assert {each.speed.slowness for each in (await new.membership.snapshot()).backends} == {1}
