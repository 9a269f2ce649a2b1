"""A request for n choices, served as n requests. One KV transfer serves only one choice.

The first goes ahead. The others follow it to its prefiller once that has the prompt cached.
Each is retried and continued by itself, and the client gets them as one engine would give them.

A request with more sequences than its tenant's cap, from choices or from a list of prompts, is
taken apart in the same way, so that some can wait for the others.
"""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable

import msgspec

from proxy.core.aliases import Headers, Json
from proxy.core.memory import REQUEST_BYTES
from proxy.core.placement import Charge, Leg
from proxy.core.tasks import Tasks
from proxy.protocol import sse
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.protocol.request import Request
from proxy.relay.answer import Answer
from proxy.relay.client import Sink
from proxy.relay.exchange import Exchange
from proxy.relay.hints import model_of
from proxy.relay.legs import Relay
from proxy.scheduler.account import Account
from proxy.telemetry.trace import Trace

MAX_CHOICES = 128  # a request for more goes whole to one backend, unless it is over a cap
MAX_PARTS = 2048  # of one that is
MAX_WAITING = 16  # of one request's choices, in the queue or at a prefiller

_OF_ONE_CHOICE = b"x-request-id server-timing x-degraded x-prefill-backend x-decode-backend".split()


def must_fan_out(request: Request, relay: Relay, account: Account | None) -> bool:
    """Where that keeps a tenant within its cap, or a prefill off a decoder. Raises Failure."""
    route, body, cap = request.route, request.body, account and account.tenant.max_inflight
    if account and cap and account.sequences > cap:
        if route.can_take_apart(body) and account.sequences <= MAX_PARTS:
            return True
        problem = f"generates {account.sequences} sequences at once, and its tenant may have {cap}"
        raise Failure(Fault.REJECTED, 400, f"this request {problem}; send fewer at a time")
    if route.count_choices(body) == 1 or route.count_sequences(body) > MAX_CHOICES:
        return False
    if route.count_prompts(body) > 1 and relay.connector.decoders_can_prefill:
        return False
    view = relay.scheduler.view
    pinned = view.backends.get(request.hints.pinned.get("decode", ""))
    obstacle = route.can_take_apart(body) and relay.connector.obstacle(_choice_of(request, 0))
    return (
        (obstacle is None or bool(obstacle and not obstacle.is_certain))
        and any(view.serving("prefill", model_of(body, view)))
        and body.prompt.tokens >= view.config.local_prefill_tokens
        and not (pinned and pinned.role == "mixed")  # which does all choices at once
    )


class _ChoiceSink(Sink):
    """Hands on the events of one choice. A whole reply stays in its Answer."""

    def __init__(self, take: Callable[[Headers, bytes], Awaitable[None]]) -> None:
        self._take = take

    async def reply(self, reply: Reply, extra: Headers) -> None:
        self.is_answered = True

    async def start(self, status: int, headers: Headers) -> None:
        self.status, self._headers = status, headers

    async def write(self, data: bytes, is_last: bool = False) -> None:
        await self._take(self._headers, data)
        self.is_answered = is_last


class Choices(Answer):
    def __init__(self, request: Request, answer_for: Callable[[Request], Answer]) -> None:
        super().__init__(request)
        self._answer_for = answer_for
        self._count = request.route.count_sequences(request.body)
        self._per_prompt = request.route.count_choices(request.body)
        self._answers: dict[int, Answer] = {}
        self._exchanges: set[Exchange] = set()  # those under way
        self._last_ended = -math.inf
        self._envelope: Json = {}  # what all events share: that of the first to come
        self._usages: dict[int, Json] = {}  # the events that have nothing else, by choice
        self._writing = asyncio.Lock()

    def count_prompt(self) -> tuple[int, int]:
        return self._answers[0].count_prompt() if self._answers else (0, 0)

    def count_tokens(self) -> int:
        return sum(each.count_tokens() for each in self._answers.values())

    def count_bytes(self) -> int:
        answers = sum(each.count_bytes() for each in self._answers.values())
        return super().count_bytes() + answers + REQUEST_BYTES * len(self._exchanges)

    async def run(self, relay: Relay, sink: Sink, trace: Trace, account: Account | None) -> None:
        """Answers the client, or raises the first Failure that ends a choice."""
        self._relay, self._sink, self._trace, self._account = relay, sink, trace, account
        prefilled: asyncio.Future[Charge] = asyncio.get_running_loop().create_future()

        def on_prefilled(charge: Charge) -> None:
            if not prefilled.done():
                prefilled.set_result(charge)

        permits = asyncio.Semaphore(max(1, min(MAX_WAITING, relay.config.queue_size // 4)))

        async def serve_later(index: int) -> Failure | None:
            await permits.acquire()
            let_next_in = functools.cache(permits.release)  # so that it happens once
            try:
                first = (
                    prefilled.result() if prefilled.done() and index < self._per_prompt else None
                )
                own = trace.for_part(b"%s-%d" % (trace.request_id, index))
                request = _later_choice_of(self.request, index, first)
                request.hints.repeats_prompt = index % self._per_prompt > 0
                return await self._serve(request, index, own, lambda _: let_next_in())
            finally:
                let_next_in()

        async with Tasks() as tasks:  # leaving it cancels the choices that are under way
            first = _choice_of(self.request, 0)
            serving = [tasks.start(self._serve(first, 0, trace, on_prefilled))]
            await asyncio.wait([serving[0], prefilled], return_when=asyncio.FIRST_COMPLETED)
            if serving[0].done() and (failure := serving[0].result()):
                raise failure
            serving += [tasks.start(serve_later(index)) for index in range(1, self._count)]
            for each in asyncio.as_completed(serving):
                if failure := await each:
                    raise failure
        await self._finish()

    async def _serve(
        self, request: Request, index: int, trace: Trace, on_prefilled: Callable[[Charge], None]
    ) -> Failure | None:
        answer = self._answers[index] = self._answer_for(request)
        sink = _ChoiceSink(functools.partial(self._pass_on, index, trace))
        exchange = None
        try:
            exchange = Exchange(self._relay, answer, sink, trace, self._account)
            exchange.placer.on_prefilled = on_prefilled
            exchange.placer.is_behind_sibling = self._has_been_on_an_engine
            self._exchanges.add(exchange)
            await exchange.run()
        except Failure as failure:
            return failure
        finally:
            self._exchanges.discard(exchange)
            self._trace.take_in(trace)
        self._last_ended = time.monotonic()
        trace.finish("ok")
        trace.end(answer.count_tokens(), bool(answer.whole))
        return None

    def _has_been_on_an_engine(self) -> bool:
        """Within the last --queue-timeout."""
        lately = time.monotonic() - self._relay.config.queue_timeout
        return self._last_ended > lately or any(each.placer.is_placed for each in self._exchanges)

    async def _pass_on(self, index: int, trace: Trace, headers: Headers, events: bytes) -> None:
        merged = b"".join(self._renumbered(each, index, trace) for each in sse.split_events(events))
        if merged:
            async with self._writing:
                if not self._sink.status:
                    await self._sink.start(200, _shared(headers) + self._trace.headers())
                await self._sink.write(merged)
            self.last_sent = merged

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

    async def _finish(self) -> None:
        self.is_complete = True
        if self._sink.status:
            total = self._usages and _with_all_usage(self._usages, self._per_prompt)
            usage = sse.event_of(msgspec.json.encode(total)) if total else b""
            await self._sink.write(usage + sse.DONE_EVENT, is_last=True)
            return
        wholes = [each.whole or Reply(200, [], b"") for _, each in sorted(self._answers.items())]
        replies: list[Json] = [decode_or({}, each.body, Json) for each in wholes]
        if not all(each.get("choices") for each in replies):
            raise Failure(Fault.ERROR, 502, "an engine's answer has no choice")
        choices = [each["choices"][0] | {"index": index} for index, each in enumerate(replies)]
        total = _with_all_usage(dict(enumerate(replies)), self._per_prompt)
        body = msgspec.json.encode(total | {"choices": choices})
        self.whole = Reply(200, _shared(wholes[0].headers), body)
        await self._sink.reply(self.whole, self._trace.headers())


def _shared(headers: Headers) -> Headers:
    return [each for each in headers if each[0] not in _OF_ONE_CHOICE]


def _choice_of(request: Request, index: int) -> Request:
    return request.with_body(request.route.one_choice(request.body, index))


def _later_choice_of(request: Request, index: int, first: Charge | None) -> Request:
    """`first` has its prompt cached. An answer can end before its prefiller's does."""
    hints = msgspec.structs.replace(request.hints, follows=None, reply=None, is_later_choice=True)
    if first:
        leg: Leg = "prefill" if first.role == "prefill" else "decode"
        hints.wanted = hints.wanted | {leg: first.backend}
        hints.wanted_ranks = {} if first.rank is None else {leg: first.rank}
    return msgspec.structs.replace(_choice_of(request, index), hints=hints)


def _with_all_usage(replies: dict[int, Json], per_prompt: int) -> Json:
    """The first of them. Each prompt counts once, and the output of all choices."""
    usages = {index: each["usage"] for index, each in sorted(replies.items()) if each.get("usage")}
    if not usages:
        return replies[min(replies)]
    prompts = [each for index, each in usages.items() if index % per_prompt == 0]
    total: Json = dict(usages[min(usages)])
    for kind, parts in (("prompt", prompts), ("completion", list(usages.values()))):
        total |= _sums(parts, [f"{kind}_tokens"])
        if details := total.get(name := f"{kind}_tokens_details"):
            counts = [field for field, value in details.items() if isinstance(value, int)]
            total[name] = details | _sums([each.get(name) or {} for each in parts], counts)
    total["total_tokens"] = total["prompt_tokens"] + total["completion_tokens"]
    return replies[min(replies)] | {"usage": total}


def _sums(parts: list[Json], names: list[str]) -> Json:
    return {name: sum(each.get(name) or 0 for each in parts) for name in names}
