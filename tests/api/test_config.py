"""Settings that change while the fleet runs: by the API, the command and the file."""

import json
import signal

import pytest

from proxy.config.applied import Applied, ConfigError, parse_yaml
from proxy.config.tenants import hash_of
from tests.support.basics import until
from tests.support.cluster import PD_PROXY
from tests.support.requests import chat, traffic


def in_force(fleet, name):
    return {getattr(each.scheduler.view.config, name) for each in fleet.replicas}


async def test_a_change_reaches_every_replica_under_traffic_and_is_told(fleet, caplog):
    caplog.set_level("INFO", "proxy.api")
    await fleet.up(2, 2, replicas=2, flags="--max-inflight 1")
    changes = [
        {"policy": "round-robin", "max-inflight": None},
        {"pair-by-group": True, "tenants": {"a": {}}},
        {"max-inflight": 2, "stall-timeout": "5s"},
    ]
    async with traffic([each.url for each in fleet.replicas]) as tally:
        for change in changes:
            version, goal = await fleet.apply(change), tally.answered + 10
            await until(lambda goal=goal: tally.answered > goal)
    assert (in_force(fleet, "stall_timeout"), in_force(fleet, "policy")) == ({5}, {"latency"})
    assert json.loads(fleet.redis.client.hget("pd:config", "config")) == changes[-1]
    events = map(json.loads, fleet.redis.client.lrange("pd:recent:events", 0, -1))
    assert (version, "by 127.0.0.1") in [
        (each.get("version"), each.get("cause")) for each in events
    ]
    assert {"version": version, "caller": "127.0.0.1", "confirmed": True} in [
        getattr(each, "fields", None) for each in caplog.records
    ]
    settings = (await fleet.get("/config", at=1)).json()["settings"]
    assert settings["max-inflight"] == {"value": 2, "source": "applied"}
    assert [settings[name]["source"] for name in ("waiting-retry-interval", "shed")] == [
        "flags",
        "default",
    ]


async def test_a_raised_cap_lets_the_waiters_in(fleet):
    await fleet.up(flags="--max-inflight 1")
    await fleet.hold()
    waiting = fleet.later(fleet.ask(chat()))
    await until(lambda: fleet.redis.client.zcard("pd:queue"))
    await fleet.apply({"max-inflight": 2})
    assert (await waiting).is_success


async def test_what_is_refused_changes_nothing(fleet):
    async def put(path, body, **headers):
        return (
            await fleet.http.put(fleet.replicas[0].url + path, json=body, headers=headers)
        ).status_code

    await fleet.up()
    version = await fleet.apply({"queue-size": 3})
    assert await put("/config", {}, **{"if-match": f'"{version - 1}"'}) == 412
    assert await put("/config", {"queue-size": 4, "port": 1}) == 400
    assert await put("/config?dry-run", {}) == 200
    fleet.redis.client.sadd("pd:replicas", "old")
    fleet.redis.client.set("pd:replica:old", "alive")
    assert await put("/config", {"tenants": {"a": {}}}) == 409
    assert (await fleet.get("/config")).json()["version"] == version
    fleet.redis.kill()
    assert await put("/config", {}) == 503
    assert in_force(fleet, "queue_size") == {3}


async def test_a_restart_with_the_same_file_undoes_nothing_even_after_a_flush(fleet, tmp_path):
    (file := tmp_path / "fleet.yaml").write_text("queue-size: 1")
    await fleet.up(flags=f"--config {file}")
    assert in_force(fleet, "queue_size") == {1}
    await fleet.apply({"queue-size": 2})
    fleet.redis.client.flushall()
    await fleet.replica(f"--config {file}")
    await until(lambda: in_force(fleet, "queue_size") == {2})
    file.write_text("queue-size: many")

    async def is_reported():
        return "queue-size: 'many'" in json.dumps((await fleet.get("/status")).json()["verdict"])

    await until(is_reported)
    file.write_text("queue-size: 3")
    await until(lambda: in_force(fleet, "queue_size") == {3})


async def test_the_file_revokes_a_key_without_redis(fleet, tmp_path):
    async def status_for(key):
        return (await fleet.ask(chat(), headers={"x-api-key": key})).status_code

    (file := tmp_path / "fleet.yaml").write_text("tenants: {a: {keys: [one, two]}}")
    await fleet.up(flags=f"--config {file}")
    assert [await status_for(key) for key in ("one", "three")] == [200, 401]
    fleet.redis.kill()
    file.write_text("tenants: {a: {keys: [two]}}")
    await until(lambda: len(fleet.replicas[0].scheduler.view.config.tenants_by_key) == 1)
    assert [await status_for(key) for key in ("one", "two")] == [401, 200]
    fleet.redis.start()
    await until(lambda: hash_of(b"two") in (fleet.redis.client.hget("pd:config", "config") or ""))
    assert await status_for("one") == 401


async def test_replicas_whose_flags_differ_are_a_warning_unless_it_is_overridden(fleet):
    async def problems():
        return [each["text"] for each in (await fleet.get("/status")).json()["verdict"]["problems"]]

    await fleet.up()
    await fleet.replica("--stall-timeout 7")
    assert await problems() == ["replicas differ in --stall-timeout"]
    await fleet.apply({"stall-timeout": 9})
    assert await problems() == []


async def test_the_commands_and_sighup(cluster, tmp_path):
    async def run(*words, status=0):
        process = cluster.spawn([PD_PROXY, *map(str, words)], {"PD_PROXY_URL": replica.url})
        assert await process.ended() == status, process.log
        return process.log

    async def queue_size():
        return (await cluster.http.get(f"{replica.url}/config")).json()["config"].get("queue-size")

    (own := tmp_path / "own.yaml").write_text("queue-size: 1")
    engine = await cluster.engine()
    flags = ("--require-key", "--workers", "2", "--mixed", engine.address)
    replica = await cluster.replica("--config", str(own), *flags)
    _, key, _, hashed = (await run("key")).split()
    (file := tmp_path / "new.yaml").write_text(f"tenants:\n  chat: {{keys: ['{hashed}']}}")
    assert "- queue-size: 1" in await run("apply", file, "--dry-run")
    assert await queue_size() == 1
    assert f'+ tenants.chat.keys: ["{hashed}"]' in await run("apply", file)
    assert "tenants.chat.keys" in await run("config")
    options = {"json": chat(), "headers": {"x-api-key": key}}
    assert (await cluster.http.post(f"{replica.url}/v1/chat/completions", **options)).is_success

    async def is_counted():
        return "chat    sim" in await run("usage")

    await until(is_counted)
    file.write_text("shard: 1")
    assert "unknown setting `shard`" in await run("apply", file, status=2)
    replica.send_signal(signal.SIGHUP)
    await until(queue_size)
    assert replica.poll() is None


async def test_neither_an_older_nor_an_emptied_file_undoes_a_change(fleet, tmp_path):
    async def has_problem(text):
        problems = (await fleet.get("/status")).json()["verdict"]["problems"]
        return any(text in each["text"] for each in problems)

    current, older = tmp_path / "current.yaml", tmp_path / "older.yaml"
    for file in (current, older):
        file.write_text("tenants: {a: {keys: [revoked-key, good-key]}}")
    await fleet.up(1, 1, flags=f"--config {current}")
    view = fleet.replicas[0].scheduler.view
    current.write_text("tenants: {a: {keys: [good-key]}}")
    await until(lambda: len(view.config.tenants_by_key) == 1)

    await fleet.replica(f"--config {older}")
    await until(lambda: has_problem("older than the file in force"))
    current.write_text("")
    await until(lambda: has_problem("it is empty"))
    for at in (0, 1):
        for key, status in (("revoked-key", 401), ("good-key", 200)):
            assert (
                await fleet.get("/v1/models", at, headers={"x-api-key": key})
            ).status_code == status


@pytest.mark.parametrize("text", ["{a: {keys: 'k1,k2'}}", "{a: {models: 'a, b'}}", "{007: {}}"])
def test_what_yaml_would_misread_is_refused(text):
    with pytest.raises(ConfigError, match=r"as a list|quotes"):
        Applied.of(parse_yaml(f"tenants: {text}".encode()))
