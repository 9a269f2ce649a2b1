"""The simulated engine's two completion routes."""

import contextlib
import uuid
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from proxy.relay.client import Client, ClientGone
from proxy.relay.reply import JSON_TYPE, Reply
from proxy.relay.sse import DONE_EVENT, event_of
from proxy.sim.engine import Cut, EndedEarly, Engine
from proxy.sim.wire import Answer, Choice, EngineError, Json, read_ask

Tokens = AsyncIterator[tuple[Choice, str]]


class Completions:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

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
        try:
            ask, prompts = read_ask(data, is_chat="chat" in request.scope["path"])
            await engine.admit(ask, prompts, fault)
            request_id = request.headers.get("x-request-id", uuid.uuid4().hex)
            answer = Answer(ask, request_id, engine.settings.model)
            answer.prompt_tokens = sum(map(len, prompts))
            copies = (prompt for prompt in prompts for _ in range(ask.n or 1))
            answer.choices = [Choice(index, prompt) for index, prompt in enumerate(copies)]
            tokens = engine.generate(ask, answer, fault, request.scope["server"])
            await (_stream if ask.stream else _reply)(answer, tokens, client)
        except EngineError as error:
            await client.reply(
                Reply(error.status, [JSON_TYPE], msgspec.json.encode(error.body)), []
            )


async def _reply(answer: Answer, tokens: Tokens, client: Client) -> None:
    try:
        async for _ in tokens:
            pass
    except (Cut, EndedEarly):
        await client.start(200, [JSON_TYPE, (b"content-length", b"1000")])
        await client.write(b'{"id":"half an ans')
        raise Cut from None
    await client.reply(Reply(200, [JSON_TYPE], msgspec.json.encode(answer.whole())), [])


async def _stream(answer: Answer, tokens: Tokens, client: Client) -> None:
    async def emit(*events: Json) -> None:
        for event in events:
            await client.write(event_of(msgspec.json.encode(event)))

    await client.start(200, [(b"content-type", b"text/event-stream; charset=utf-8")])
    await emit(*answer.role_events())
    try:
        async for choice, piece in tokens:
            await emit(answer.token_event(choice, piece))
        await emit(*answer.usage_events())
    except EngineError as error:
        await emit(error.body)
    except Cut:
        await client.write(b'data: {"id":"half an ev')
        raise
    except EndedEarly:
        await client.end(b"")
        return
    await client.write(DONE_EVENT)
    await client.end(b"")
