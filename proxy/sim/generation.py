"""Serves one route that generates, streamed or not."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from proxy.core.aliases import Json
from proxy.protocol.errors import JSON_TYPE, Reply
from proxy.relay.client import Client, ClientGone
from proxy.sim.choice import Choice
from proxy.sim.engine import Engine
from proxy.sim.errors import Cut, EndedEarly, EngineError, rejecting_bad_input
from proxy.sim.routes.answer import Answer
from proxy.sim.routes.responses import ResponsesAnswer


class Generation:
    def __init__(self, engine: Engine, route: type[Answer]) -> None:
        self._engine = engine
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, client = Request(scope, receive), Client(receive, send)
        self._engine.running += 1
        try:
            # Leaving with the answer unfinished makes uvicorn break the connection.
            with contextlib.suppress(ClientDisconnect, ClientGone, Cut):
                await client.while_connected(self._answer(request, await request.body(), client))
        finally:
            self._engine.running -= 1

    async def _answer(self, request: Request, data: bytes, client: Client) -> None:
        engine, fault = self._engine, self._engine.faults.take()
        request_id = request.headers.get("x-request-id", uuid.uuid4().hex)
        try:
            with rejecting_bad_input():
                body = msgspec.convert(json.loads(data), Json)
                if self._route is ResponsesAnswer:
                    body = engine.store.with_history(body)
                answer = self._route(body, request_id, engine.settings)
            with engine.on_a_rank(answer, request.headers.get("x-data-parallel-rank")):
                await engine.admit(answer, fault)
                ready = await engine.start(answer, fault, request.scope["server"])
                if isinstance(answer, ResponsesAnswer):
                    engine.store.keep(answer)
                    if answer.is_background and not answer.ask.stream:
                        engine.store.finish_later(answer, ready)
                        content = msgspec.json.encode(answer.as_it_stands())
                        return await client.reply(Reply(200, [JSON_TYPE], content), [])
                await (_stream if answer.ask.stream else _reply)(answer, ready, client)
        except EngineError as error:
            content = msgspec.json.encode(self._route.error_body(error, engine.settings))
            await client.reply(Reply(error.status, [JSON_TYPE], content), [])


async def _reply(answer: Answer, ready: AsyncIterator[Choice], client: Client) -> None:
    try:
        async for _ in ready:
            pass
    except (Cut, EndedEarly):
        await client.start(200, [JSON_TYPE, (b"content-length", b"1000")])
        await client.write(b'{"id":"half an ans')
        raise Cut from None
    await client.reply(Reply(200, [JSON_TYPE], msgspec.json.encode(answer.whole())), [])


async def _stream(answer: Answer, ready: AsyncIterator[Choice], client: Client) -> None:
    async def emit(events: list[Json]) -> None:
        events, opening[:] = opening + events, []
        for event in events:
            await client.write(answer.frame(event))

    await client.start(200, [(b"content-type", b"text/event-stream; charset=utf-8")])
    opening = answer.opening_events()
    if interval := answer.settings.sse_keep_alive_interval:
        ready = _after_comments(ready, interval, client)
    else:
        await emit([])
    try:
        async for choice in ready:
            await emit(answer.delta_events(choice, choice.take()))
        await emit(answer.closing_events())
    except EngineError as error:
        await emit([answer.error_event(error)])
    except Cut:
        await client.write(b'data: {"id":"half an ev')
        raise
    except EndedEarly:
        await client.write(b"", is_last=True)
        return
    if answer.last_bytes:
        await client.write(answer.last_bytes)
    await client.write(b"", is_last=True)


async def _after_comments(
    ready: AsyncIterator[Choice], interval: float, client: Client
) -> AsyncIterator[Choice]:
    first = asyncio.ensure_future(anext(ready))
    try:
        while not (await asyncio.wait([first], timeout=interval))[0]:
            await client.write(b": keep-alive\n\n")
    finally:
        first.cancel()
    yield first.result()
    async for choice in ready:
        yield choice
