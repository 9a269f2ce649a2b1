"""Clients that send nonsense, leave, or read slowly."""

import asyncio
import contextlib
import itertools
import json
import socket

import pytest
from starlette.responses import Response, StreamingResponse

from tests.support.basics import until
from tests.support.requests import assert_right, chat


@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b"{", 400, "not valid JSON"),
        (b"\xff\xfe{", 400, "not valid JSON"),
        (b'{"\xff": 1}', 400, "not valid JSON"),
        (b"[1]", 400, "must be a JSON object"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "nested too deeply"),
        (b'{"a":"' + b"x" * 300_000 + b'"}', 413, "over 262144 bytes"),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_a_bad_body_is_refused_with_its_cause(fleet, data, status, cause):
    async def in_pieces():
        yield data

    await fleet.up(flags="--max-body-size 256KiB")
    for content in (data, in_pieces()):
        response = await fleet.post("/v1/completions", content=content)
        assert response.status_code == status
        assert cause in response.json()["error"]["message"]
        assert response.headers["x-request-id"]
    assert not fleet.prefillers[0].requests


async def test_a_body_declared_too_large_is_refused_before_it_is_sent(fleet):
    await fleet.up()
    reader, writer = await asyncio.open_connection("127.0.0.1", fleet.replicas[0].port)
    with contextlib.closing(writer):
        writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 67108865\r\n\r\n")
        assert b" 413 " in await reader.readline()


async def test_a_client_that_has_closed_its_half_gets_an_answer_that_was_ready(fleet):
    await fleet.up()
    client = socket.create_connection(("127.0.0.1", fleet.replicas[0].port))
    client.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 1\r\n\r\n{")
    client.shutdown(socket.SHUT_WR)
    reader, writer = await asyncio.open_connection(sock=client)
    with contextlib.closing(writer):
        assert b" 400 " in await reader.readline()


async def test_a_body_as_windows_saves_it_just_works(fleet):
    await fleet.up()
    body = chat()
    data = json.dumps(body, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert_right(await fleet.post("/v1/chat/completions", content=data), body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("side", "after"), [("prefillers", 0), ("decoders", 0), ("decoders", 3)])
async def test_leaving_stops_the_engine_and_returns_the_load(fleet, side, after, stream):
    await fleet.up()
    (engine,) = getattr(fleet, side)
    engine.fail("stall", after=after)
    asking = fleet.later(fleet.ask(chat(stream=stream)))
    await until(lambda: engine.running)
    if stream and after:
        await until(lambda: not fleet.redis.load()[fleet.prefillers[0].address])
    asking.cancel()
    await until(lambda: not engine.running)
    await fleet.idle()


class CancelledAt:
    """Runs a coroutine, and cancels its task at the nth point where it waits."""

    def __init__(self, coroutine, point, once_ready):
        self.coroutine, self.point, self.once_ready = coroutine, point, once_ready
        self.was_reached = False

    def __await__(self):
        error = None
        for number in itertools.count():
            try:
                awaited = self.coroutine.throw(error) if error else self.coroutine.send(None)
            except StopIteration:
                return
            error, is_here = None, number == self.point
            self.was_reached |= is_here
            if is_here and not self.once_ready:
                asyncio.current_task().cancel()
            try:
                yield awaited
            except (asyncio.CancelledError, OSError) as raised:
                error = raised
            if is_here and self.once_ready:
                error = asyncio.CancelledError()  # the result came, but too late


async def call_app(app, body):
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        await asyncio.sleep(0)
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        await asyncio.sleep(0)

    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions"}
    await app(scope | {"headers": [], "query_string": b""}, receive, send)


@pytest.mark.parametrize("once_ready", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("trouble", ["none", "a retry", "a swap"])
async def test_cancelling_at_every_await_leaves_no_load(fleet, trouble, stream, once_ready):
    await fleet.up(1, 2, flags="--probe-interval 1h --waiting-retry-interval 1h")
    replica, engines = fleet.replicas[0], fleet.prefillers + fleet.decoders
    if trouble == "a swap":
        await fleet.decoders[0].kill()
        # Its one probe must be over, or it could steer a request away from the swap.
        replica.scheduler.passive_health.to_probe.add(fleet.decoders[0].address)
        await until(lambda: replica.scheduler.passive_health.avoided)
    for point in itertools.count():
        replica.scheduler.passive_health.clear(fleet.decoders[0].address)
        replica.scheduler.outliers.keep_only(())
        fleet.redis.client.hset(
            "pd:turns",
            "pd:pool:decode:sim",
            0 if fleet.decoders[0].address > fleet.decoders[1].address else 1,
        )
        fleet.decoders[0].heal()
        if trouble == "a retry":
            fleet.decoders[0].fail("status", status=503)
        request = call_app(replica.replica.app, chat(stream=stream, max_tokens=3))
        run = CancelledAt(request, point, once_ready)
        await asyncio.wait([asyncio.ensure_future(run)])

        assert (replica.scheduler.ledger.held, replica.scheduler.ledger.pending) == ({}, set())
        # In order behind the request's calls, so no heartbeat has healed anything yet.
        await replica.scheduler.link.call("status")
        assert fleet.redis.is_idle(), f"load is left after await {point}"
        await until(lambda: not any(engine.running for engine in engines))
        if not run.was_reached:
            break
    assert point >= (5 if trouble == "none" else 8)


async def test_leaving_between_the_legs_frees_the_prefillers_blocks(fleet):
    await fleet.up(1, 2, flags="--retry-interval 10 --probe-interval 1h")
    dead, prefiller = fleet.decoders[0], fleet.prefillers[0]
    await fleet.hold()
    if dead.running:
        dead = fleet.decoders[1]
    await dead.kill()
    asking = fleet.later(fleet.ask(chat()))
    await until(lambda: dead.address in fleet.replicas[0].scheduler.passive_health.avoided)
    assert prefiller.held == 1
    asking.cancel()
    await until(lambda: prefiller.held == 0, seconds=3)


async def test_a_slow_client_slows_its_engine_and_is_not_taken_for_a_stall(fleet):
    event, count, produced = b'data: {"text":"%s"}\n\n' % (b"x" * 65000), 2000, [0]

    async def firehose(scope, receive, send):
        async def events():
            for _ in range(count if scope["method"] == "POST" else 0):
                produced[0] += 1
                yield event
            yield b"data: [DONE]\n\n"

        await StreamingResponse(events(), media_type="text/event-stream")(scope, receive, send)

    async def has_stopped_for_longer_than_a_stall():
        before = produced[0]
        await asyncio.sleep(0.8)
        return produced[0] == before

    fleet.mixed.append(await fleet.serve(firehose))
    await fleet.up(0, 0, flags="--stall-timeout 0.4")
    url = fleet.replicas[0].url + "/v1/chat/completions"
    async with fleet.http.stream("POST", url, json=chat(stream=True)) as response:
        await until(has_stopped_for_longer_than_a_stall)
        assert produced[0] < count / 4  # what the kernel's buffers hold
        assert await response.aread() == event * count + b"data: [DONE]\n\n"


async def test_an_unstreamed_request_with_a_long_body_ends_with_its_client(fleet):
    await fleet.up(0, 0, mixed=1, token_time=0.01)
    data = json.dumps(chat(max_tokens=50_000, ignore_eos=True, user="x" * 100_000)).encode()
    _, writer = await asyncio.open_connection("127.0.0.1", fleet.replicas[0].port)
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(data))
    writer.write(data)
    await until(lambda: fleet.mixed[0].running)
    writer.close()
    await until(lambda: not fleet.mixed[0].running)


async def open_without_reading(fleet, body):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", fleet.replicas[0].port))
    data = json.dumps(body).encode()
    client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(data))
    client.sendall(data)
    return client


async def test_a_client_that_stops_reading_keeps_no_slot_once_its_engine_is_done(fleet):
    event = b'data: {"text":"%s"}\n\n' % (b"x" * 65000)
    answer = [event] * 80 + [b"data: [DONE]\n\n"]  # more than the kernel's buffers take
    engine = await fleet.serve(
        answering_posts(lambda: StreamingResponse(iter(answer), media_type="text/event-stream"))
    )
    fleet.mixed.append(engine)
    await fleet.up(0, 0, flags="--max-inflight 1 --send-timeout 1h")
    with await open_without_reading(fleet, chat(stream=True)):
        await until(lambda: fleet.replicas[0].scheduler.outliers.last_answered)
        assert (await fleet.ask(chat(stream=True))).content == b"".join(answer)
        await fleet.idle()


def answering_posts(make_response):
    async def app(scope, receive, send):
        await (make_response() if scope["method"] == "POST" else Response())(scope, receive, send)

    return app


async def test_a_client_that_takes_nothing_is_cut_off_and_its_engine_stopped(fleet):
    await fleet.up(flags="--send-timeout 0.5")
    body = chat(stream=True, max_tokens=100000, ignore_eos=True)
    with await open_without_reading(fleet, body):
        await until(lambda: fleet.decoders[0].running)
        await until(lambda: not fleet.decoders[0].running)
        await fleet.idle()
