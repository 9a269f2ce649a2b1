import asyncio
import contextlib

import pytest

from tests.support.basics import until
from tests.support.requests import assert_right, chat

ROOM_FOR_ONE = "--max-body-size 3MiB --body-memory 3MiB"


def large(**fields):
    return chat(user="x" * 2 * 1024**2, **fields)


async def test_large_bodies_wait_for_memory_and_small_ones_do_not(fleet):
    await fleet.up(flags=ROOM_FOR_ONE)
    holding, _ = await fleet.hold(user="x" * 2 * 1024**2)
    body = large()
    waiting = fleet.later(fleet.ask(body))
    await until(
        lambda: any(each.is_in_queue for each in fleet.replicas[0].replica.watchdog._watches)
    )
    assert (await fleet.ask(chat())).is_success
    assert not waiting.done()
    holding.cancel()
    assert_right(await waiting, body)
    assert fleet.decoders[0].requests[-1].body["user"] == body["user"]


async def test_a_very_large_body_arrives_whole(fleet):
    await fleet.up()
    body = chat(user="é" * 3 * 1024**2)
    assert_right(await fleet.ask(body), body)
    assert fleet.decoders[0].requests[0].body["user"] == body["user"]


async def test_the_wait_for_memory_ends_with_503(fleet):
    await fleet.up(flags=f"{ROOM_FOR_ONE} --queue-timeout 0.2")
    await fleet.hold(user="x" * 2 * 1024**2)
    response = await fleet.ask(large())
    assert response.status_code == 503
    assert "memory for a large body" in response.json()["error"]["message"]


async def test_a_stalled_upload_gets_408_and_gives_its_memory_back(fleet):
    await fleet.up(flags=f"{ROOM_FOR_ONE} --body-timeout 0.5")
    reader, writer = await asyncio.open_connection("127.0.0.1", fleet.replicas[0].port)
    with contextlib.closing(writer):
        writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 3000000\r\n\r\n")
        assert b" 408 " in await reader.readline()
        assert (await fleet.ask(large())).is_success


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/chat/completions", dict.fromkeys(map(str, range(1000)), 0), "over 1000 fields"),
        ("/v1/chat/completions", {"tool_choice": [[]] * 400_000}, "`tool_choice` is over"),
        ("/generate", {"token_ids": [1] * 2_000_100}, "over 2000000 token ids"),
    ],
)
async def test_what_would_be_slow_to_decode_is_refused(fleet, path, fields, cause):
    await fleet.up()
    response = await fleet.post(path, chat(stream=True, **fields))
    assert response.status_code == 400
    assert cause in response.text


async def test_headers_are_served_up_to_a_limit_for_each_request(fleet):
    await fleet.up()
    for _ in range(3):
        assert (await fleet.get("/livez", headers={"cookie": "x" * 60_000})).is_success
    assert (await fleet.get("/livez", headers={"cookie": "x" * 70_000})).status_code == 431


async def test_an_endless_trailer_is_cut_off(fleet):
    await fleet.up()
    reader, writer = await asyncio.open_connection("127.0.0.1", fleet.replicas[0].port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        writer.write(b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")
        writer.write(b"2\r\n{}\r\n0\r\ntrailer: " + b"x" * 200_000)
        assert await asyncio.wait_for(reader.read(), 10) == b""
