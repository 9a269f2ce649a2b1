"""The fleet's config has one owner, whatever a replica's own flags say."""

import dataclasses
import json
import re
from collections import Counter

from proxy.config.fleet import FleetConfig
from tests.support.basics import ROOT, until
from tests.support.requests import chat


async def test_an_older_replica_follows_the_config_in_redis(fleet):
    await fleet.up(3, 1)
    await fleet.replica("--policy round-robin --queue-size 7")
    await until(lambda: fleet.replicas[0].scheduler.view.config.policy == "round-robin")
    body = chat(messages=[{"role": "user", "content": "the same long prompt " * 500}])
    replies = [await fleet.ask(body, at=0) for _ in range(12)]
    assert list(Counter(each.headers["x-prefill-backend"] for each in replies).values()) == [4] * 3
    assert (await fleet.get("/status")).json()["queue"]["size"] == 7


async def test_a_change_of_the_one_copy_reaches_the_next_request(fleet):
    await fleet.up(1, 1)
    view = fleet.replicas[0].scheduler.view
    assert (await fleet.ask(chat())).is_success
    view.config = dataclasses.replace(view.config, local_prefill_tokens=1000, max_retries=1)
    assert (await fleet.ask(chat())).is_success
    assert len(fleet.prefillers[0].requests) == 1
    fleet.decoders[0].fail("status", status=500)
    assert (await fleet.ask(chat())).status_code == 500


def test_only_the_view_and_the_heartbeat_read_what_the_flags_propose():
    sources = (ROOT / "proxy").rglob("*.py")
    readers = {path.stem for path in sources if re.search(r"settings\.fleet\b", path.read_text())}
    assert readers == {"view", "heartbeat"}


def test_what_is_stored_comes_back_and_leaves_the_rest():
    theirs = FleetConfig(session_ttl=1.5, prefill_base_cost=3, max_prefill_inflight=2)
    ours = FleetConfig(max_inflight=9, stall_timeout=4)
    merged = ours.with_stored(json.dumps(theirs.stored))
    assert merged == dataclasses.replace(theirs, stall_timeout=4)
