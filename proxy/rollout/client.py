"""The client, for asyncio."""

import asyncio
import contextvars
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
from openai.types.chat import ChatCompletion

from proxy.core.aliases import Json
from proxy.rollout.batch import Batch, Hook, call
from proxy.rollout.chat import ChatReply, ChatRequest
from proxy.rollout.replicas import Replicas, json_of
from proxy.rollout.results import Rollout

Info = TypeVar("Info")
Callback = Callable[[ChatCompletion | None, Info, Exception | None], Any]

# Each takes a connection, and a process may often open only 1,024 files.
MAX_CONCURRENCY = 512
RETRIES = 4


class Outcome(NamedTuple):
    completion: ChatCompletion | None
    error: Exception | None
    context: contextvars.Context  # in which a submission is the next turn


class AsyncRolloutClient:
    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        model: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        max_concurrency: int = MAX_CONCURRENCY,
        timeout: float | None = None,
        retries: int = RETRIES,
    ) -> None:
        """With no `timeout`, a request waits for as long as the fleet sleeps."""
        if max_concurrency < 1:
            raise ValueError("max_concurrency must be at least 1")
        self._replicas = Replicas(urls, timeout, retries)
        self._defaults = {"model": model} if model else {}
        self._api_headers, self._admin_headers = _bearing(api_key), _bearing(admin_key)
        self._max_concurrency = max_concurrency
        self._slots = asyncio.Semaphore(max_concurrency)
        self._affinity = contextvars.ContextVar[dict[str, str]]("affinity")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._replicas.aclose()

    async def submit_chat_completions(
        self, callback: Callback[Info], callback_additional_info: Info, **request: Any
    ) -> None:
        """Awaits `callback(completion, info, exception)` once, unless it is cancelled first.

        What the callback submits is the conversation's next turn, and goes to the same engine.
        """
        completion, error, context = await self.outcome_of(request)
        calling = call(callback, completion, callback_additional_info, error)
        # A task of its own also keeps a long conversation from deepening the stack.
        await asyncio.create_task(calling, context=context)

    async def generate_sequences(
        self,
        conversations: Iterable[Iterable[Any]],
        *,
        on_turn: Hook | None = None,
        max_turns: int | None = None,
        concurrency: int | None = None,
        progress: bool = True,
        **request: Any,
    ) -> list[Rollout]:
        """Returns a Rollout for each conversation, in their order. One's error spares the others.

        After each answer, `on_turn(rollout)` returns the next messages, or None to end there.
        """
        batch = Batch(self._send, ChatRequest.of(request), on_turn, max_turns)
        concurrency = self._max_concurrency if concurrency is None else concurrency
        return await batch.run(conversations, concurrency, progress)

    async def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Returns once every engine sleeps. Until `wake_up`, requests wait in the proxy."""
        await self.admin("POST", "/sleep", query={"level": level, "mode": mode})

    async def wake_up(self, tags: str | Iterable[str] = ()) -> None:
        """With `tags` it wakes only those parts, such as "weights"."""
        query = {"tags": [tags] if isinstance(tags, str) else list(tags)}
        await self.admin("POST", "/wake_up", query=query)

    async def is_sleeping(self) -> bool:
        return bool((await self.admin("GET", "/is_sleeping"))["is_sleeping"])

    async def admin(
        self, method: str, path: str, body: Json | None = None, query: Json | None = None
    ) -> Json:
        """Calls any admin route. It needs no slot, so requests that wait cannot hold it up."""
        content = b"" if body is None else msgspec.json.encode(body)
        return json_of(await self._replicas.call(method, path, self._admin_headers, content, query))

    async def outcome_of(self, arguments: Json) -> Outcome:
        """A submission, short of its callback."""
        affinity = self._affinity.get({"x-session-id": uuid.uuid4().hex})
        completion = error = None
        try:
            request = ChatRequest.of(arguments)
            headers = request.headers
            if "x-session-id" in headers:
                affinity = {"x-session-id": headers["x-session-id"]}
            elif headers.get("x-request-id", "").startswith("chatcmpl-"):  # as verl chains turns
                affinity = self._affinity.get({"x-request-id": headers["x-request-id"]})
            reply = await self._send(request._replace(headers=affinity | headers))
            completion = reply.completion()
            if "x-request-id" in affinity:
                affinity = {"x-request-id": completion.id}
        except Exception as problem:
            completion, error = None, problem
        context = contextvars.copy_context()
        context.run(self._affinity.set, affinity)
        return Outcome(completion, error, context)

    async def _send(self, request: ChatRequest) -> ChatReply:
        headers = self._api_headers | request.headers
        async with self._slots:
            body = msgspec.json.encode(self._defaults | request.body)
            response = await self._replicas.call(
                "POST", "/v1/chat/completions", headers, body, timeout=request.timeout
            )
        return ChatReply.of(response)


def _bearing(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}
