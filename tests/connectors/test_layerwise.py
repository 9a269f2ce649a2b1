import asyncio

import httpx
import pytest

from proxy.config.settings import read_settings
from proxy.connectors.ascend_layerwise import MAX_CALLBACK_BYTES
from proxy.core.errors import UsageError
from tests.connectors.test_handshakes import up
from tests.support.basics import until
from tests.support.requests import assert_right, chat

NAME = "ascend-layerwise"


def callback_of(decoder):
    return decoder.requests[-1].body["kv_transfer_params"]["metaserver"]


async def test_requests_that_share_their_clients_id_get_their_own_kv(fleet):
    await up(fleet, NAME, prefill_time=0.1)
    bodies = [chat() for _ in range(4)]
    asking = (fleet.ask(body, headers={"x-request-id": "same"}) for body in bodies)
    for reply, body in zip(await asyncio.gather(*asking), bodies, strict=True):
        assert_right(reply, body)
        assert reply.headers["x-request-id"] == "same"


async def test_a_retry_has_a_new_id_and_a_cut_answer_goes_on(fleet):
    await up(fleet, NAME)
    fleet.prefillers[0].fail("status")
    body = chat(stream=True)
    assert_right(await fleet.ask(body), body)
    assert len({each.headers["x-request-id"] for each in fleet.decoders[0].requests}) == 2
    fleet.decoders[0].fail("cut", after=4)
    assert_right(await fleet.ask(body), body)
    await fleet.idle()


async def test_the_push_outlives_a_client_that_leaves(fleet):
    await up(fleet, NAME, prefill_time=0.5)
    asking = fleet.later(fleet.ask(chat(stream=True)))
    await until(lambda: fleet.prefillers[0].running)
    asking.cancel()
    await until(lambda: not fleet.decoders[0].running)
    await until(lambda: not fleet.decoders[0].held, seconds=3)
    await fleet.idle()


async def test_a_callback_acts_once_and_then_expires(fleet):
    await up(fleet, NAME, prefill_time=0.5)
    asking = fleet.later(fleet.ask(body := chat()))
    await until(lambda: fleet.prefillers[0].running)
    url = callback_of(fleet.decoders[0])
    blocks = fleet.prefillers[0].requests[0].body["kv_transfer_params"]
    assert (await fleet.http.post(url, json=blocks)).status_code == 200
    assert (await fleet.http.post(url[:-1], json=blocks)).status_code == 404
    assert_right(await asking, body)
    assert len(fleet.prefillers[0].requests) == 1

    async def has_expired():
        return (await fleet.http.post(url, json=blocks)).status_code == 404

    await until(has_expired)


async def test_an_idle_callback_connection_is_kept_as_long_as_a_clients(fleet, monkeypatch):
    """uvicorn would close it after 5 s, just when the decoder's httpx may still use it."""
    monkeypatch.setattr("proxy.protocol.shortcut.KEEP_ALIVE_SECONDS", 0.1)
    await up(fleet, NAME)
    assert_right(await fleet.ask(body := chat()), body)
    for url in map(httpx.URL, (callback_of(fleet.decoders[0]), fleet.replicas[0].url)):
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(b"GET /no/such/route HTTP/1.1\r\nhost: localhost\r\n\r\n")
        async with asyncio.timeout(4):
            assert (await reader.read()).startswith(b"HTTP/1.1 404")
        writer.close()


@pytest.mark.parametrize(
    "content", [b"[]", b'{"remote_block_ids": []}', b" " * 2 * MAX_CALLBACK_BYTES], ids=len
)
async def test_a_callback_that_would_kill_a_prefiller_is_not_passed_on(fleet, content):
    await up(fleet, NAME, flags="--max-retries 1")
    fleet.decoders[0].engine.sleep.is_paused = True
    asking = fleet.later(fleet.ask(chat()))
    await until(lambda: fleet.decoders[0].running)
    fleet.later(fleet.http.post(callback_of(fleet.decoders[0]), content=content))
    assert "names no blocks" in (await asking).text
    assert not fleet.prefillers[0].requests


async def test_a_callback_through_a_balancer_reaches_the_replica_that_waits(fleet):
    await up(fleet, NAME, flags="--admin-key secret")
    other = fleet.replicas[0]
    await fleet.replica(f"--connector {NAME} --admin-key secret --callback-host {other.address}")
    assert_right(await fleet.ask(body := chat(stream=True), at=1), body)
    url = httpx.URL(callback_of(fleet.decoders[0]))
    assert url.port == other.port

    _, route, _, seal, token = url.path.split("/")
    elsewhere = fleet.prefillers[0].address.encode().hex()
    assert (await fleet.post(f"/{route}/{elsewhere}/{seal}/{token}")).status_code == 404
    assert not any(token in each.path for each in fleet.prefillers[0].seen)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("10.0.0.7", ("10.0.0.7", None)),
        ("fd00::1", ("[fd00::1]", None)),
        ("http://LB:8000/", ("lb", 8000)),
    ],
)
def test_the_callback_host_is_a_host_or_a_balancer(text, parsed):
    assert read_settings(["--callback-host", text, "--admin-key", "k"], {}).callback_host == parsed


def test_a_balancer_needs_a_key_that_signs():
    with pytest.raises(UsageError, match="--admin-key"):
        read_settings(["--callback-host", "lb:8000"], {})


@pytest.fixture(params=[NAME, "ascend-push"])
async def either(fleet, request):
    fleet.prefillers += [
        await fleet.engine(connector=request.param, role="prefill") for _ in range(2)
    ]
    fleet.decoders.append(await fleet.engine(connector=request.param))
    await fleet.up(0, 0, flags=f"--connector {NAME}")
    return fleet.share_faults(fleet.prefillers)


@pytest.mark.parametrize("failures", [0, 1, 3])
async def test_a_failed_prefill_leaves_no_blocks_on_the_decoder(fleet, either, failures):
    for _ in range(failures):
        either.fail("status")
    reply = await fleet.ask(body := chat(stream=True))
    if failures < 3:
        assert_right(reply, body)
    assert len(fleet.decoders[0].requests) == min(failures + 1, 3)
    await until(lambda: not fleet.decoders[0].held)
    await fleet.idle()


async def test_a_callback_that_comes_long_after_its_client_has_left_frees_its_blocks(fleet, either):
    decoder = fleet.decoders[0]
    post, may_call = decoder.engine.client.post, asyncio.Event()

    async def late(*arguments, **options):
        await may_call.wait()
        return await post(*arguments, **options)

    decoder.engine.client.post = late
    asking = fleet.later(fleet.ask(chat(stream=True)))
    await until(lambda: decoder.held)
    asking.cancel()
    await fleet.idle()
    may_call.set()
    await until(lambda: not decoder.held)
