"""deploy/nginx.conf, in real nginx, before real replicas."""

import asyncio
import itertools
import signal

import httpx
import pytest

from tests.support.basics import until
from tests.support.requests import assert_right, chat, events_of, traffic

CHAT = "/v1/chat/completions"


@pytest.fixture
def token_time():
    return 0.005


@pytest.fixture
async def stack(fleet, cluster, token_time):
    """Engines that the test can look into, behind two replica processes and nginx."""
    await fleet.up(1, 2, replicas=0, token_time=token_time)
    roles = ["--prefill", fleet.prefillers[0].url, "--decode", *(d.url for d in fleet.decoders)]
    cluster.start_replica = lambda *flags: cluster.replica(
        "--redis-url", fleet.redis.url, *roles, *flags
    )
    cluster.replicas = await asyncio.gather(cluster.start_replica(), cluster.start_replica())
    cluster.url = (await cluster.nginx()).url
    return cluster


async def test_a_replica_added_while_it_runs_gets_traffic(fleet, stack):
    async with traffic([stack.url]):
        added = await stack.start_replica()
        await until(lambda: all('outcome="ok"' in each.log for each in (*stack.replicas, added)))
    await fleet.idle()


async def test_events_arrive_unbuffered_and_a_disconnect_reaches_the_engine(fleet, stack):
    for decoder in fleet.decoders:
        decoder.fail("stall", after=3)  # enough for any character
    async with stack.http.stream("POST", stack.url + CHAT, json=chat(stream=True)) as response:
        assert (await anext(response.aiter_raw())).startswith(b"data: ")
        assert sum(decoder.running for decoder in fleet.decoders) == 1
    await until(lambda: not any(decoder.running for decoder in fleet.decoders))
    await fleet.idle()


async def test_the_body_limit_is_the_replicas_own(stack):
    body = chat(padding="x" * (64 * 1024**2 - 1000))
    assert_right(await stack.http.post(stack.url + CHAT, json=body), body)
    refused = await stack.http.post(stack.url + CHAT, json=chat(padding="x" * 64 * 1024**2))
    assert (refused.status_code, refused.json()["error"]["code"]) == (413, 413)


async def test_a_post_that_a_replica_accepted_is_not_replayed(fleet, stack):
    prefiller = fleet.prefillers[0]
    prefiller.fail("stall")
    asking = fleet.later(stack.http.post(stack.url + CHAT, json=chat()))
    (leases,) = await until(lambda: prefiller.running and fleet.redis.client.keys("pd:leases:*"))
    pid = int(fleet.redis.client.get(leases.replace("leases", "replica")).split()[-1])
    next(each for each in stack.replicas if each.pid == pid).kill_group()
    assert (await asking).status_code == 502
    assert len(prefiller.requests) == 1

    async with traffic([stack.url]) as tally:  # though DNS still names the dead replica
        await until(lambda: tally.answered > 20)
    await fleet.idle()


async def test_a_caller_through_nginx_never_looks_local(stack):
    for headers in ({}, {"x-forwarded-for": ""}, {"connection": "x-forwarded-for"}):
        assert (await stack.http.get(stack.url + "/status", headers=headers)).status_code == 403
    assert (await stack.http.get(stack.replicas[0].url + "/status")).status_code == 200


# Each restart waits for the long answers. Few slow tokens take as long on a busy machine too.
@pytest.mark.parametrize("token_time", [0.05])
async def test_a_rolling_restart_under_load_fails_no_request(fleet, stack):
    async with (
        traffic([stack.url], clients=12, max_tokens=3) as short,
        traffic([stack.url], clients=6, max_tokens=50, ignore_eos=True),
    ):
        for old in itertools.islice(stack.replicas, 4):  # the new ones are restarted too
            stack.replicas.append(new := await stack.start_replica())
            await until(lambda: 'outcome="ok"' in new.log)
            old.terminate()
            assert await old.ended(60) == 0
            stack.dns.hosts.remove(old.host)
            assert fleet.redis.client.scard("pd:replicas") == 2
    print(f"{short.answered} short requests")
    await fleet.idle()


async def test_sigterm_fails_readiness_and_ends_late_streams_with_an_error(fleet, stack):
    replica = await stack.start_replica("--shutdown-grace", "1")
    quick, endless = (chat(stream=True, max_tokens=n, ignore_eos=True) for n in (100, 100000))
    asking = [fleet.later(stack.http.post(replica.url + CHAT, json=b)) for b in (quick, endless)]
    await until(lambda: sum(decoder.running for decoder in fleet.decoders) == 2)
    replica.send_signal(signal.SIGTERM)
    await until(lambda: "stopping" in replica.log)
    not_ready = await stack.http.get(replica.url + "/readyz")
    assert (not_ready.status_code, not_ready.headers["connection"]) == (503, "close")

    assert_right(await asking[0], quick)
    assert events_of(await asking[1])[-1]["error"]["message"] == "the proxy is shutting down"
    assert await replica.ended() == 0
    assert fleet.redis.is_idle()
    assert "Traceback" not in replica.log


async def test_an_upload_that_sigterm_cuts_off_is_not_logged_as_a_crash(stack):
    replica = await stack.start_replica("--shutdown-grace", "0")
    url = httpx.URL(replica.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(b"PUT /config HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n")
    writer.write(b"content-length: 2\r\nexpect: 100-continue\r\n\r\n")
    assert b"100 Continue" in await reader.readline()
    replica.send_signal(signal.SIGTERM)
    assert await replica.ended() == 0
    assert "Cancel 1 running task" in replica.log
    assert "Traceback" not in replica.log
    writer.close()


async def test_cells_share_a_redis_and_nothing_else(cluster):
    redis, addresses, engines = cluster.redis(), {}, {}
    for cell in "ab":
        engine = engines[cell] = await cluster.engine("--token-time", "0", "--prefill-time", "0")
        flags = ("--redis-url", redis.url, "--redis-prefix", cell, "--mixed", engine.address)
        replica = await cluster.replica(*flags)
        await cluster.answers(f"{replica.url}/health")
        addresses[f"cell-{cell}:8000 resolve"] = replica.url.removeprefix("http://")
    nginx = await cluster.nginx("nginx-cells.conf", addresses)

    async def backends(headers, count=20):
        url = f"{nginx.url}/v1/chat/completions"
        replies = [await cluster.http.post(url, json=chat(), headers=headers) for _ in range(count)]
        return frozenset(each.headers["x-decode-backend"] for each in replies)

    both = {engine.address for engine in engines.values()}
    assert await backends({}) == both
    sessions = {await backends({"x-session-id": f"s{number}"}, 4) for number in range(10)}
    assert sessions == {frozenset([each]) for each in both}
    assert await backends({"x-model": "qwen"}) == {engines["b"].address}
    assert redis.client.zrange("a:load:mixed", 0, -1) == [engines["a"].address]


async def test_cells_of_different_models_refuse_a_request_that_names_none(fleet, cluster):
    edits = {"default $cell_by_session;": ""}
    for cell, model in (("a", "llama"), ("b", "qwen")):
        engine = await fleet.engine(model=model)
        replica = await fleet.replica(f"--redis-prefix {cell} --mixed {engine.url}")
        await cluster.answers(f"{replica.url}/health")
        edits[f"cell-{cell}:8000 resolve"] = replica.address
    nginx = await cluster.nginx("nginx-cells.conf", edits, {"x-model": "llama"})

    for model in ("llama", "qwen"):
        options = {"json": chat(model=model), "headers": {"x-model": model}}
        assert_right(await cluster.http.post(nginx.url + CHAT, **options), options["json"])
    for headers in ({}, {"x-model": "other"}):
        refused = await cluster.http.post(nginx.url + CHAT, json=chat(), headers=headers)
        assert (refused.status_code, refused.headers["content-type"]) == (400, "application/json")
        assert "X-Model" in refused.json()["error"]["message"]
