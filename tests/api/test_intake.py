import asyncio
import contextlib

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
