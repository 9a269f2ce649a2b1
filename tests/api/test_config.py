"""Settings that change while the fleet runs: by the API, the command and the file."""

import json
import signal

import pytest

from proxy.config.applied import Applied, ConfigError, parse_yaml
from proxy.config.tenants import hash_of
from tests.support.basics import until
from tests.support.cluster import PD_PROXY, run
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
    (file := tmp_path / "fleet.yaml").write_text("tenants: {a: {keys: [one, two]}}")
    await fleet.up(flags=f"--config {file}")
    assert [await status_for(fleet, key) for key in ("one", "three")] == [200, 401]
    fleet.redis.kill()
    file.write_text("tenants: {a: {keys: [two]}}")
    await until(lambda: len(fleet.replicas[0].scheduler.view.config.tenants_by_key) == 1)
    assert [await status_for(fleet, key) for key in ("one", "two")] == [401, 200]
    fleet.redis.start()
    await until(lambda: hash_of(b"two") in (fleet.redis.client.hget("pd:config", "config") or ""))
    assert await status_for(fleet, "one") == 401


async def test_replicas_whose_flags_differ_are_a_warning_unless_it_is_overridden(fleet):
    async def problems():
        return [each["text"] for each in (await fleet.get("/status")).json()["verdict"]["problems"]]

    await fleet.up()
    await fleet.replica("--stall-timeout 7")
    assert await problems() == ["replicas differ in --stall-timeout"]
    await fleet.apply({"stall-timeout": 9})
    assert await problems() == []


async def test_the_commands_and_sighup(cluster, tmp_path):
    async def command(*words, status=0):
        process = cluster.spawn([PD_PROXY, *map(str, words)], {"PD_PROXY_URL": replica.url})
        assert await process.ended() == status, process.log
        return process.log

    async def queue_size():
        return (await cluster.http.get(f"{replica.url}/config")).json()["config"].get("queue-size")

    (own := tmp_path / "own.yaml").write_text("queue-size: 1")
    engine = await cluster.engine()
    flags = ("--require-key", "--workers", "2", "--mixed", engine.address)
    replica = await cluster.replica("--config", str(own), *flags)
    _, key, _, hashed = (await command("key")).split()
    (file := tmp_path / "new.yaml").write_text(f"tenants:\n  chat: {{keys: ['{hashed}']}}")
    assert "- queue-size: 1" in await command("apply", file, "--dry-run")
    assert await queue_size() == 1
    assert f'+ tenants.chat.keys: ["{hashed}"]' in await command("apply", file)
    assert "tenants.chat.keys" in await command("config")
    options = {"json": chat(), "headers": {"x-api-key": key}}
    assert (await cluster.http.post(f"{replica.url}/v1/chat/completions", **options)).is_success

    async def is_counted():
        return "chat    sim" in await command("usage")

    await until(is_counted)
    file.write_text("shard: 1")
    assert "unknown setting `shard`" in await command("apply", file, status=2)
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


async def status_for(fleet, key=None, at=-1):
    return (await fleet.ask(chat(), at, headers={"x-api-key": key} if key else {})).status_code


async def restart_with(fleet, file, text):
    await fleet.replicas.pop(0).stop()
    file.write_text(text)
    await fleet.replica(f"--config {file}")


async def test_an_empty_file_neither_starts_a_replica_nor_is_applied(fleet, tmp_path):
    await fleet.up(flags="--require-key")
    await fleet.apply({"tenants": {"a": {"keys": ["one"]}}})
    (file := tmp_path / "fleet.yaml").write_text("# rendered from a template\n")
    for words in (["apply", str(file), "--url", fleet.replicas[0].url], ["--config", str(file)]):
        finished = await run(*words)
        assert (finished.returncode, "it is empty" in finished.stderr) == (2, True)
    assert await status_for(fleet, "one") == 200


@pytest.mark.parametrize("rest", ["tenants:", "tenants: {a: }", "queue-size: 5", "{}"])
async def test_a_file_that_has_lost_its_keys_opens_no_replica(fleet, tmp_path, rest):
    (file := tmp_path / "fleet.yaml").write_text("tenants: {a: {keys: [one]}}")
    await fleet.up(flags=f"--config {file}")
    for _ in range(2):
        await restart_with(fleet, file, rest)
        await until(lambda: not fleet.replicas[0].scheduler.view.config.tenants_by_key)
        assert await status_for(fleet) == 401
    await fleet.apply({})  # an operator's own command does
    await restart_with(fleet, file, rest)
    assert await status_for(fleet) == 200


async def test_a_replica_without_the_file_asks_for_the_fleets_keys(fleet, tmp_path):
    (file := tmp_path / "fleet.yaml").write_text("tenants: {a: {keys: [one]}}")
    await fleet.up(flags=f"--config {file}")
    await fleet.replica()
    assert [await status_for(fleet, key) for key in (None, "two", "one")] == [401, 401, 200]


async def test_a_rolling_restart_with_an_earlier_file_revokes_keys_and_restores_none(
    fleet, tmp_path
):
    def keys_in_force():
        return {len(each.scheduler.view.config.tenants_by_key) for each in fleet.replicas}

    earlier = "tenants: {a: {keys: [kept, revoked]}}"
    (file := tmp_path / "fleet.yaml").write_text(earlier)
    await fleet.up(replicas=2, flags=f"--config {file}")
    file.write_text("tenants: {a: {keys: [kept]}, guest: {keys: [guest, other]}}")
    await until(lambda: keys_in_force() == {3})
    for _ in range(2):
        await restart_with(fleet, tmp_path / "new.yaml", earlier)
    await until(lambda: keys_in_force() == {1})
    assert [await status_for(fleet, key) for key in ("kept", "revoked", "guest")] == [200, 401, 401]
    for each in fleet.replicas:
        each.replica.configuration.reread()
    await until(lambda: keys_in_force() == {2})


async def test_a_wrong_tag_does_not_end_the_watching(fleet, tmp_path):
    (file := tmp_path / "fleet.yaml").write_text("tenants: {a: {keys: [one, two]}}")
    await fleet.up(flags=f"--config {file}")
    file.write_text("shed: !!bool maybe")
    await until(lambda: "tag" in (fleet.replicas[0].replica.configuration.problem or ""))
    file.write_text("tenants: {a: {keys: [two]}}")
    await until(lambda: len(fleet.replicas[0].scheduler.view.config.tenants_by_key) == 1)
    assert await status_for(fleet, "one") == 401


async def test_a_loop_that_crashes_is_started_again_and_shows(fleet, tmp_path, monkeypatch):
    async def problems():
        return json.dumps((await fleet.get("/status")).json()["verdict"]["problems"])

    async def is_shown():
        return "Configuration.watch crashed" in await problems()

    (file := tmp_path / "fleet.yaml").write_text("queue-size: 1")
    await fleet.up(flags=f"--config {file}")
    with monkeypatch.context() as patch:
        patch.setattr("proxy.fleet.configuration.read_file", lambda path: 1 / 0)
        await until(is_shown)
    file.write_text("queue-size: 2")
    await until(lambda: in_force(fleet, "queue_size") == {2})


async def test_a_crash_among_the_heartbeats_tasks_makes_the_replica_join_anew(fleet, monkeypatch):
    await fleet.up()
    scheduler = fleet.replicas[0].scheduler
    before = scheduler.link.generation
    with monkeypatch.context() as patch:
        patch.setattr(scheduler.heartbeat, "beat", lambda: 1 / 0)
        await until(lambda: scheduler.link.generation > before)
    await until(lambda: scheduler.view.is_live)
    await fleet.apply({"queue-size": 2})


@pytest.mark.parametrize("flags", ["--require-key", "--api-key own"])
async def test_a_replica_that_knows_no_keys_yet_calls_none_wrong(fleet, flags):
    await fleet.up(flags=flags)
    await fleet.apply({"tenants": {"a": {"keys": ["one"]}}})
    fleet.redis.kill()
    late = await fleet.replica(flags)
    assert [await status_for(fleet, key) for key in ("one", "two", None)] == [503, 503, 401]
    fleet.redis.start()
    await until(lambda: late.scheduler.view.config.tenants)
    assert [await status_for(fleet, key) for key in ("one", "two")] == [200, 401]


async def test_a_key_revoked_while_redis_is_away_stays_so_when_it_returns_empty(fleet, tmp_path):
    current, older = tmp_path / "current.yaml", tmp_path / "older.yaml"
    for file in (current, older):
        file.write_text("tenants: {a: {keys: [one, two]}}")
    await fleet.up(flags=f"--config {current}")
    await fleet.replica()
    fleet.redis.kill()
    current.write_text("tenants: {a: {keys: [two]}}")
    await until(lambda: len(fleet.replicas[0].scheduler.view.config.tenants_by_key) == 1)
    fleet.redis.start()
    await until(lambda: len(fleet.replicas[1].scheduler.view.config.tenants_by_key) == 1)
    stale = await fleet.replica(f"--config {older}")
    await until(lambda: stale.replica.configuration.problem)
    assert [await status_for(fleet, "one", at) for at in range(3)] == [401] * 3


async def test_applying_a_config_that_was_cut_short_opens_no_later_replica(fleet, tmp_path):
    (file := tmp_path / "fleet.yaml").write_text("tenants: {a: {keys: [one]}}")
    await fleet.up(flags=f"--config {file}")
    await fleet.apply({"tenants": None})
    await fleet.replica()
    assert await status_for(fleet) == 401
