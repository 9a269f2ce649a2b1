import asyncio
import contextlib
import json

import pytest
from starlette.responses import PlainTextResponse

from tests.support.basics import until
from tests.support.requests import assert_right, chat
from tests.support.tenants import key, with_tenants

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
    assert "memory for the request" in response.json()["error"]["message"]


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


def memory_of(fleet):
    return fleet.replicas[0].replica.intake.memory


@pytest.mark.parametrize("headers", [{}, {"connection": "close"}])
async def test_bodies_of_any_size_share_the_budget_and_the_rest_get_503(fleet, headers):
    await fleet.up(flags="--max-body-size 1MiB --body-memory 8MiB")
    memory = memory_of(fleet)
    free = memory.free
    fleet.decoders[0].fail("freeze", times=None)
    bodies = [chat(user="x" * 400_000) for _ in range(30)]
    asking = [fleet.later(fleet.ask(each, headers=headers)) for each in bodies]
    await until(lambda: sum(each.done() for each in asking) >= 20)
    assert 0 < memory.free < free - 2_000_000
    fleet.decoders[0].heal()
    for reply, body in zip(await asyncio.gather(*asking), bodies, strict=True):
        if reply.status_code == 503:
            assert "no memory left" in reply.text
            assert reply.headers["retry-after"]
        else:
            assert_right(reply, body)
    await until(lambda: memory.free == free)


async def test_one_tenants_flood_leaves_memory_for_another(fleet):
    await with_tenants(fleet, "--max-body-size 1MiB --body-memory 16MiB", replicas=1, a={}, b={})
    fleet.decoders[0].fail("stall", times=13)
    flood = [fleet.later(fleet.ask(chat(user="x" * 300_000), headers=key("a"))) for _ in range(40)]
    await until(lambda: any(each.done() and each.result().status_code == 503 for each in flood))
    await until(lambda: not fleet.decoders[0].engine.faults.has("stall"))
    assert_right(await fleet.ask(body := chat(user="x" * 300_000), headers=key("b")), body)


async def test_a_body_of_unknown_length_is_counted_too(fleet):
    async def in_parts():
        data = json.dumps(body).encode()
        for start in range(0, len(data), 100_000):
            yield data[start : start + 100_000]

    await fleet.up()
    free, body = memory_of(fleet).free, large()
    fleet.decoders[0].fail("slow", seconds=1)
    url = f"{fleet.replicas[0].url}/v1/chat/completions"
    asking = fleet.later(fleet.http.post(url, content=in_parts()))
    await until(lambda: fleet.decoders[0].running)
    assert 2 * 1024**2 < free - memory_of(fleet).free < 6 * 1024**2
    assert_right(await asking, body)


async def test_an_open_chat_holds_its_body_and_little_else(fleet):
    await fleet.up(token_time=0.05)
    memory = memory_of(fleet)
    free = memory.free
    await fleet.hold(messages=[{"role": "user", "content": "ab" * 50_000}])
    await until(lambda: 100_000 < free - memory.free < 160_000)


async def test_what_a_slow_client_has_yet_to_take_is_counted_until_it_has(fleet):
    await fleet.up(0, 0, replicas=0)
    engine = await fleet.serve(PlainTextResponse(json.dumps({"data": "x" * 30_000_000})))
    await fleet.replica(f"--mixed {engine.address}")
    memory = memory_of(fleet)
    free, url = memory.free, f"{fleet.replicas[0].url}/v1/embeddings"
    async with fleet.http.stream("POST", url, json={"input": "a"}) as reply:
        await until(lambda: free - memory.free > 10_000_000)
        await reply.aread()
        await until(lambda: memory.free == free)


async def test_uploads_of_unknown_length_do_not_wait_for_each_other(fleet):
    async def in_parts():
        data = json.dumps(chat(user="x" * 1_500_000)).encode()
        yield data[:1_200_000]
        await together.wait()
        yield data[1_200_000:]

    await fleet.up(flags="--body-memory 256MiB")
    together, url = asyncio.Barrier(30), f"{fleet.replicas[0].url}/v1/chat/completions"
    replies = await asyncio.gather(*(fleet.http.post(url, content=in_parts()) for _ in range(30)))
    assert {each.status_code for each in replies} == {200}


async def test_choices_and_what_is_no_field_of_a_body_are_counted(fleet):
    await fleet.up(flags="--max-body-size 4MiB --body-memory 8MiB", token_time=0.05)
    memory = memory_of(fleet)
    free = memory.free
    await fleet.hold(kv_transfer_params="x" * 1_000_000)
    await until(lambda: 1_000_000 < free - memory.free < 1_100_000)
    await fleet.hold(n=64)
    assert (await fleet.ask(chat(n=64))).status_code == 503
