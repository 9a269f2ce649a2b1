import json
import logging

import pytest

from tests.support.basics import free_port, until
from tests.support.requests import chat, traffic


@pytest.fixture
def events(fleet):
    """Returns the names of the events that were published about an address."""
    heard, channel = [], fleet.redis.client.pubsub()
    channel.subscribe("pd:events")

    def about(address):
        while message := channel.get_message(timeout=0.01):
            heard.extend([json.loads(message["data"])] if message["type"] == "message" else [])
        return [each["event"] for each in heard if each.get("backend") == address]

    yield about
    channel.close()


async def test_backends_come_and_go_under_traffic(fleet, events):
    await fleet.up(1, 1, replicas=2)
    old, new = fleet.decoders[0], await fleet.engine()
    async with traffic([replica.url for replica in fleet.replicas]):
        added = await fleet.post("/instances/add", {"type": "decode", "instances": f"{new.url}/v1"})
        assert added.json()["current_decode_instances"] == sorted([old.address, new.address])
        await fleet.post("/instances/remove", {"type": "decode", "instances": [old.address]}, at=1)
        await until(lambda: old.address not in fleet.redis.load())
        await old.kill()
        await until(lambda: len(new.requests) > 20)
    assert events(new.address)[0] == "add"
    assert events(old.address)[-2:] == ["taint", "remove"]


async def test_an_added_backend_waits_for_its_engine(fleet):
    await fleet.up()
    late = await fleet.engine()
    await late.kill()
    reply = (await fleet.post("/instances/add", {"type": "mixed", "instances": late.url})).json()
    assert (reply["message"], reply["current_mixed_instances"]) == (
        f"{late.address} is waiting",
        [],
    )
    await late.start()
    await until(lambda: fleet.redis.state(late.address) == "serving")


async def test_an_added_backend_that_never_answers_is_dropped_with_an_event(fleet, events):
    await fleet.up(flags="--max-waiting-retries 3")
    address = f"127.0.0.1:{free_port()}"
    await fleet.post("/instances/add", {"type": "decode", "instances": address})
    await until(lambda: events(address)[-2:] == ["drop", "remove"])
    assert address not in fleet.redis.load()


async def test_a_drain_is_confirmed_only_when_the_engine_too_has_nothing(fleet):
    await fleet.up(1, 2, token_time=0.05)
    stream, address = await fleet.hold()
    engine = next(each for each in fleet.decoders if each.address == address)
    direct = fleet.later(
        fleet.http.post(
            engine.url + "/v1/chat/completions", json=chat(max_tokens=9999, ignore_eos=True)
        )
    )
    await until(lambda: engine.running == 2)

    async def drain():
        return (await fleet.post("/instances/drain", {"instances": address})).json()["message"]

    assert await drain() == f"{address} is draining (1 in flight)"
    stream.cancel()
    await until(lambda: engine.running == 1 and fleet.redis.is_idle())
    assert await drain() == f"{address} is drained (not confirmed: the engine still has 1)"
    direct.cancel()
    await until(lambda: not engine.running)
    assert await drain() == f"{address} is drained (confirmed)"
    reply = await fleet.post("/instances/undrain", {"instances": address})
    assert reply.json()["message"] == f"{address} is serving"


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("add", "{", "truncated"),
        ("add", "", "is empty"),
        ("add", '{"type": "decode", "instances": "DECODER", "weight": NaN}', "not valid JSON"),
        ("add", '{"type": "decode", "instances": "DECODER", "wieght": 2}', "try `weight`"),
        ("drain", '{"instances": "DECODER", "force": true, "Timeout": 2}', "try `timeout`"),
        ("add", '{"instances": "127.0.0.1:1"}', "type"),
        ("add", '{"type": "gpu", "instances": "127.0.0.1:1"}', "prefill, decode, mixed"),
        ("add", '{"type": "decode"}', "instances"),
        ("add", '{"type": "decode", "instances": []}', "1 to 1000 addresses"),
        ("add", '{"type": "decode", "instances": [7]}', "instances[0]"),
        ("add", '{"type": "decode", "instances": ["127.0.0.1:1", "b"]}', "'b' is not an address"),
        ("add", '{"type": "decode", "instances": "127.0.0.1:1", "weight": 0}', "weight"),
        ("add", '{"type": "prefill", "instances": "DECODER"}', "registered as decode"),
        ("remove", '{"type": "prefill", "instances": "DECODER"}', "registered as decode"),
        ("drain", '{"instances": "DECODER"}', "force"),
        ("undrain", '{"instances": "127.0.0.1:1"}', "not registered"),
    ],
)
async def test_bad_input_is_a_400_and_changes_nothing(fleet, route, body, cause):
    await fleet.up()
    # The last that a replica learns of an engine by itself, after its first probe.
    await until(
        lambda: all(
            each.kv_connector for each in fleet.replicas[0].scheduler.view.backends.values()
        )
    )
    version = fleet.redis.client.hget("pd:meta", "version")
    content = body.replace("DECODER", fleet.decoders[0].address)
    response = await fleet.post(f"/instances/{route}", content=content)
    assert response.status_code == 400
    assert cause in response.json()["error"]
    assert fleet.redis.client.hget("pd:meta", "version") == version


async def test_removing_twice_is_harmless_and_logged_with_its_caller(fleet, caplog):
    await fleet.up(1, 2)
    caplog.set_level(logging.INFO, "proxy.api")
    address = fleet.decoders[0].address
    for state in ("removed", "not registered"):
        reply = await fleet.post("/instances/remove", {"instances": address})
        assert reply.json()["message"] == f"{address} is {state}"
    assert caplog.records[0].fields == {
        "route": "/instances/remove",
        "backends": [address],
        "caller": "127.0.0.1",
        "confirmed": True,
    }


async def test_a_cache_reset_reaches_every_engine_and_names_those_that_failed(fleet):
    await fleet.up(1, 3, flags="--probe-timeout 0.5 --probe-interval 1h", token_time=1)
    response = await fleet.post("/reset_prefix_cache?reset_external=true")
    assert (response.status_code, response.content) == (200, b"")
    for engine in fleet.prefillers + fleet.decoders:
        assert engine.seen[-1][:2] == ("/reset_prefix_cache", b"reset_external=true")

    await fleet.hold()
    busy, hung, _ = sorted(fleet.decoders, key=lambda each: -each.running)
    hung.fail("freeze")
    response = await fleet.post("/reset_prefix_cache")
    assert (response.status_code, response.json()) == (
        500,
        {"failed": sorted([busy.url, hung.url])},
    )
