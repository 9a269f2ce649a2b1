"""A request for n choices, served as n requests. One KV transfer serves only one choice.

The first goes ahead. The others follow it to its prefiller once that has the prompt cached.
Each is retried and continued by itself, and the client gets them as one engine would give them.
"""

import asyncio
import functools
from collections.abc import Callable

import msgspec
from starlette.types import Message

from proxy.core.aliases import Headers, Json
from proxy.core.placement import Charge, Leg
from proxy.core.tasks import Tasks
from proxy.protocol import sse
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.protocol.request import Request
from proxy.relay.answer import Answer
from proxy.relay.client import Client
from proxy.relay.exchange import Exchange
from proxy.relay.hints import model_of
from proxy.relay.legs import Relay
from proxy.telemetry.trace import Trace

MAX_CHOICES = 128  # a request for more goes whole to one backend
MAX_WAITING = 16  # of one request's choices, in the queue or at a prefiller

_REPLACED = frozenset(
    b"content-length x-request-id server-timing x-degraded "
    b"x-prefill-backend x-decode-backend".split()
)


def can_fan_out(request: Request, relay: Relay) -> bool:
    """Only where that keeps a prefill off a decoder. A mixed backend does all choices at once."""
    if not 1 < request.route.count_choices(request.body) <= MAX_CHOICES:
        return False
    view, first = relay.scheduler.view, _choice_of(request, 0)
    pinned = view.backends.get(request.hints.pinned.get("decode", ""))
    return (
        relay.connector.can_split(first)
        and len(first.body.prompts()) <= 1
        and any(view.serving("prefill", model_of(request.body, view)))
        and request.body.prompt.tokens >= view.config.local_prefill_tokens
        and not (pinned and pinned.role == "mixed")
    )


class Choices(Answer):
    def __init__(self, request: Request, answer_for: Callable[[Request], Answer]) -> None:
        super().__init__(request)
        self._answer_for = answer_for
        self._answers: dict[int, Answer] = {}
        self._envelope: Json = {}  # what all events share: that of the first to come
        self._usages: dict[int, Json] = {}  # the events that have nothing else, by choice
        self._headers: Headers = []
        self._writing = asyncio.Lock()

    def count_prompt(self) -> tuple[int, int]:
        return self._answers[0].count_prompt() if self._answers else (0, 0)

    def count_tokens(self) -> int:
        return sum(each.count_tokens() for each in self._answers.values())

    async def run(self, relay: Relay, client: Client, trace: Trace) -> None:
        """Answers the client, or raises the first Failure that ends a choice."""
        self._relay, self._client, self._trace = relay, client, trace
        prefilled: asyncio.Future[Charge] = asyncio.get_running_loop().create_future()

        def on_prefilled(charge: Charge) -> None:
            if not prefilled.done():
                prefilled.set_result(charge)

        count = self.request.route.count_choices(self.request.body)
        turns = asyncio.Semaphore(max(1, min(MAX_WAITING, relay.config.queue_size // 4)))

        async def serve_later(index: int) -> Failure | None:
            await turns.acquire()
            end_turn = functools.cache(turns.release)  # so that it happens once
            try:
                request, own = (
                    _later_choice_of(self.request, index, prefilled),
                    trace.for_choice(index),
                )
                return await self._serve(request, index, own, lambda _: end_turn())
            finally:
                end_turn()

        async with Tasks() as tasks:  # leaving it cancels the choices that are under way
            first = _choice_of(self.request, 0)
            first = first._replace(hints=msgspec.structs.replace(first.hints, choices=count))
            serving = [tasks.start(self._serve(first, 0, trace, on_prefilled))]
            await asyncio.wait([serving[0], prefilled], return_when=asyncio.FIRST_COMPLETED)
            if serving[0].done() and (failure := serving[0].result()):
                raise failure
            serving += [tasks.start(serve_later(index)) for index in range(1, count)]
            for each in asyncio.as_completed(serving):
                if failure := await each:
                    raise failure
        await self._finish()

    async def _serve(
        self,
        request: Request,
        index: int,
        trace: Trace,
        on_prefilled: Callable[[Charge], None] | None = None,
    ) -> Failure | None:
        answer = self._answers[index] = self._answer_for(request)
        client = Client(asyncio.Future, functools.partial(self._take, index, answer, trace))
        try:
            await Exchange(self._relay, answer, client, trace, on_prefilled=on_prefilled).run()
        except Failure as failure:
            return failure
        finally:
            self._trace.take_in(trace)
        trace.finish("ok")
        trace.end(answer.count_tokens(), bool(answer.whole))
        return None

    async def _take(self, index: int, answer: Answer, trace: Trace, message: Message) -> None:
        """Stands where the client's connection would, for one choice."""
        if message["type"] == "http.response.start":
            kept = [each for each in message["headers"] if each[0] not in _REPLACED]
            self._headers = self._headers or kept
        elif not answer.whole:
            events = sse.split_events(message["body"])
            if merged := b"".join(self._renumbered(each, index, trace) for each in events):
                await self._write(merged)

    def _renumbered(self, event: bytes, index: int, trace: Trace) -> bytes:
        data = sse.data_of(event)
        chunk: Json | None = decode_or(None, data, Json)
        if chunk is None:
            return b"" if data == b"[DONE]" else event
        chunk |= self._envelope_for(chunk, trace)
        if chunk.get("choices") == []:
            self._usages[index] = chunk
            return b""
        for choice in chunk.get("choices", [chunk]):  # /generate's events are choices themselves
            choice["index"] = index
        return sse.event_of(msgspec.json.encode(chunk))

    def _envelope_for(self, chunk: Json, trace: Trace) -> Json:
        if not self._envelope:
            own, whole = (each.request_id.decode("latin-1") for each in (trace, self._trace))
            self._envelope = {
                name: value.replace(own, whole) if isinstance(value, str) else value
                for name in ("id", "request_id", "created")
                if (value := chunk.get(name))
            }
        return self._envelope

    async def _write(self, events: bytes) -> None:
        async with self._writing:
            if not self._client.status:
                await self._client.start(200, self._headers + self._trace.headers())
            await self._client.write(events)
        self.last_sent = events

    async def _finish(self) -> None:
        self.is_complete = True
        if self._client.status:
            usages = [chunk for _, chunk in sorted(self._usages.items())]
            usage = sse.event_of(msgspec.json.encode(_with_all_usage(usages))) if usages else b""
            await self._client.end(usage + sse.DONE_EVENT)
            return
        replies: list[Json] = [
            decode_or({}, each.whole and each.whole.body, Json)
            for _, each in sorted(self._answers.items())
        ]
        if not all(each.get("choices") for each in replies):
            raise Failure(Fault.ERROR, 502, "an engine's answer has no choice")
        choices = [each["choices"][0] | {"index": index} for index, each in enumerate(replies)]
        body = msgspec.json.encode(_with_all_usage(replies) | {"choices": choices})
        self.whole = Reply(200, self._headers, body)
        await self._client.reply(self.whole, self._trace.headers())


def _choice_of(request: Request, index: int) -> Request:
    return request._replace(body=request.route.one_choice(request.body, index))


def _later_choice_of(request: Request, index: int, prefilled: asyncio.Future[Charge]) -> Request:
    hints = msgspec.structs.replace(request.hints, follows=None, reply=None, is_later_choice=True)
    if prefilled.done():  # an answer can end before its prefiller's does
        first = prefilled.result()
        leg: Leg = "prefill" if first.role == "prefill" else "decode"
        hints.wanted = hints.wanted | {leg: first.backend}
        hints.wanted_ranks = {} if first.rank is None else {leg: first.rank}
    return _choice_of(request, index)._replace(hints=hints)


def _with_all_usage(replies: list[Json]) -> Json:
    """The first of them. Its prompt counts once, and the output of all."""
    usages = [each["usage"] for each in replies if each.get("usage")]
    if not usages:
        return replies[0]
    total = usages[0] | _sums(usages, ["completion_tokens"])
    total["total_tokens"] = total.get("prompt_tokens", 0) + total["completion_tokens"]
    if details := total.get("completion_tokens_details"):
        parts = [each.get("completion_tokens_details") or {} for each in usages]
        counts = [name for name, value in details.items() if isinstance(value, int)]
        total["completion_tokens_details"] = details | _sums(parts, counts)
    return replies[0] | {"usage": total}


def _sums(parts: list[Json], names: list[str]) -> Json:
    return {name: sum(each.get(name) or 0 for each in parts) for name in names}
