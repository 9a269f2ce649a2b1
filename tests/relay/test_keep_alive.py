"""SSE comments: an engine's own, and those of --keep-alive."""

import asyncio
import json

import openai
import pytest
from starlette.responses import Response, StreamingResponse

from tests.support.basics import until
from tests.support.requests import chat, expected

CHAT = "/v1/chat/completions"
STREAMS = {
    CHAT: chat(stream=True),
    "/v1/completions": {"prompt": "a", "stream": True, "n": 2},
    "/generate": {"token_ids": [1], "stop_conditions": {"max_tokens": 5}},
}


@pytest.mark.parametrize("path", STREAMS)
async def test_an_engines_comment_arrives_at_once_and_a_later_failure_is_an_event(fleet, path):
    has_arrived = asyncio.Event()

    async def queued(scope, receive, send):
        async def events():
            yield b": still here\n\n"
            await has_arrived.wait()
            yield b'data: {"error": {"message": "no room", "code": 503}}\n\n'

        stream = StreamingResponse(events(), media_type="text/event-stream")
        await (stream if scope["method"] == "POST" else Response())(scope, receive, send)

    fleet.mixed.append(await fleet.serve(queued))
    await fleet.up(0, 0)
    async with fleet.http.stream("POST", fleet.replicas[0].url + path, json=STREAMS[path]) as reply:
        lines = reply.aiter_lines()
        assert await anext(lines) == ": still here"
        has_arrived.set()
        *_, error, done = [line async for line in lines if line]
    assert (json.loads(error[5:])["error"]["message"], done) == ("no room", "data: [DONE]")


async def test_a_stream_is_kept_alive_in_the_queue_and_can_still_be_retried(fleet):
    await fleet.up(flags="--keep-alive 0.1 --max-inflight 1")
    holder, _ = await fleet.hold()
    fleet.decoders[0].fail("status", status=503)
    body = chat(stream=True)
    async with openai.AsyncOpenAI(base_url=fleet.replicas[0].url + "/v1", api_key="-") as client:
        stream = await client.chat.completions.create(**body)  # returns with the headers
        assert fleet.redis.client.zcard("pd:queue") == 1
        holder.cancel()
        chunks = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected(body)
    assert chunks[0].id == f"chatcmpl-{stream.response.headers['x-request-id']}"


async def test_only_a_silent_stream_gets_comments(fleet):
    await fleet.up(flags="--keep-alive 0.4 --stall-timeout 1 --continuation never", token_time=0.01)
    fleet.decoders[0].fail("stall", after=60)
    events = (await fleet.ask(chat(stream=True, max_tokens=99, ignore_eos=True))).text.split("\n\n")
    first = events.index(": keep-alive")
    assert first > 50
    assert set(events[first:-3]) == {": keep-alive"}
    assert "waiting for the next token" in events[-3]


async def test_an_unstreamed_request_keeps_its_status(fleet):
    await fleet.up(flags="--keep-alive 0.1 --max-inflight 1 --queue-timeout 0.4")
    await fleet.hold()
    reply = await fleet.ask(chat())
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, 503)
    await until(lambda: not fleet.redis.client.zcard("pd:queue"))
