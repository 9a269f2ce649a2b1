"""Runs many conversations, each to its end."""

import asyncio
import inspect
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

from proxy.rollout.chat import ChatReply, ChatRequest, plain
from proxy.rollout.errors import RolloutError
from proxy.rollout.results import Message, Rollout

# What the model is told next. Nothing ends the conversation.
NextMessages = Iterable[Message] | Message | None
Hook = Callable[[Rollout], NextMessages | Awaitable[NextMessages]]


class Batch:
    def __init__(
        self,
        send: Callable[[ChatRequest], Awaitable[ChatReply]],
        request: ChatRequest,
        on_turn: Hook | None,
        max_turns: int | None,
    ) -> None:
        if request.body.get("n") not in (None, 1):
            raise ValueError("n must be 1; for several samples, repeat the conversation")
        if "messages" in request.body:
            raise ValueError("the messages are those of the conversations; leave out messages")
        if max_turns is not None and max_turns < 1:
            raise ValueError("max_turns must be at least 1")
        self._send = send
        self._body = {"logprobs": True, "return_token_ids": True} | request.body
        self._request = request
        self._on_turn = on_turn
        self._max_turns = max_turns

    async def run(
        self, conversations: Iterable[Iterable[Any]], concurrency: int, progress: bool
    ) -> list[Rollout]:
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        rollouts = [Rollout(at, _messages_of(each)) for at, each in enumerate(conversations)]

        async def work(waiting: Iterator[Rollout]) -> None:
            for rollout in waiting:
                try:
                    await self._converse(rollout)
                except Exception as error:
                    rollout.error = error
                bar.update()

        with tqdm(total=len(rollouts), unit="conversation", disable=not progress) as bar:
            waiting = iter(rollouts)
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, len(rollouts))):
                    workers.create_task(work(waiting))
        return rollouts

    async def _converse(self, rollout: Rollout) -> None:
        headers = {"x-session-id": uuid.uuid4().hex} | self._request.headers
        while True:
            body = self._body | {"messages": rollout.messages}
            reply = await self._send(self._request._replace(body=body, headers=headers))
            rollout.turns.append(reply.turn(body))
            rollout.messages.append(reply.message())
            if rollout.turns[-1].finish_reason == "abort":
                raise RolloutError("the answer was aborted before its end")
            if not self._on_turn or len(rollout.turns) == self._max_turns:
                return
            said = await call(self._on_turn, rollout)
            more = [] if said is None else _messages_of([said] if isinstance(said, dict) else said)
            if not more:
                return
            rollout.messages += more


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """A plain function gets a thread, so that a slow tool holds up nothing else."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    result = await asyncio.to_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result


def _messages_of(conversation: Iterable[Any]) -> list[Message]:
    messages: list[Message] = plain(list(conversation))
    if not all(isinstance(message, dict) for message in messages):
        raise TypeError('expected a list of messages, like [{"role": "user", "content": "Hi"}]')
    return messages
