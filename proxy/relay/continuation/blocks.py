"""Continues the routes whose streams open and close each part: /v1/messages and /v1/responses.

Events are passed on as they came, and read only if the answer breaks. Those that merely open or
close something wait for the next output, so that the client is always left inside a part. After a
break the events are written here, from what is new in the engine's.
"""

import abc
import dataclasses
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.attempt import Attempt
from proxy.protocol.body import Body, decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Kind
from proxy.relay.answer import FALSE_FINISHES, Answer, Ask, Recovery, check_held, usage_in
from proxy.relay.continuation.parts import Part, Splice, text_of
from proxy.relay.continuation.resuming import (
    context_for,
    count_ids,
    is_repeatable,
    takes_ids,
    tokenize,
    with_penalties,
)

MAX_UNREAD_BYTES = 256 * 1024  # of events that were passed on; their text takes far less
_HALF_A_MARKER = re.compile(r"(<[^<>\s]*|\[[A-Z_]*)\Z")


class Step(NamedTuple):
    """What one event does. `framing` adds nothing, and `unknown` could not be continued."""

    does: Literal["open", "say", "close", "framing", "unknown", "nothing"]
    text: str = ""
    part: Part | None = None  # that it opens


class Resumption(NamedTuple):
    request: Request
    given: Sequence[Part] = ()  # the parts in its prompt
    prompt_tokens: int = 0  # of the client's own request, if `given`
    generated: int = 0
    is_spent: bool = False  # the limit is, so it only serves to end the answer
    reasoning_tokens: int = 0  # among those generated


Method = Callable[[list[Part], Ask], Awaitable[Resumption | None]]


class BlockAnswer(Answer, abc.ABC):
    say_mark: ClassVar[bytes]  # stands once in each event that says something, and in no text
    stop_field: ClassVar[str]
    framing_mark: ClassVar[bytes] = b"\0"  # of events that have that, and say nothing

    def __init__(self, request: Request, continuation: str, holds_calls: bool = False) -> None:
        self._holds_calls = holds_calls
        super().__init__(request, continuation)

    # An adapter has these.

    @abc.abstractmethod
    def _step_of(self, event: Json) -> Step: ...

    @abc.abstractmethod
    def _events_for(self, step: Step, parts: list[Part]) -> list[Json]:
        """For a step that opens, adds to or closes the last of the parts."""

    @abc.abstractmethod
    def _ending_for(self, event: Json, parts: list[Part], resumption: Resumption) -> Json | None:
        """One of the last events, made to stand for the whole answer. None for any other."""

    @abc.abstractmethod
    def _with_turn(self, body: Body, parts: Sequence[Part]) -> Body: ...

    @abc.abstractmethod
    def _body_for_the_rest(self, resumption: Resumption, limit: int) -> Body:
        """A limit of 0 is none."""

    @abc.abstractmethod
    def _has_grammar(self) -> bool: ...

    @abc.abstractmethod
    def _allows_several_calls(self) -> bool: ...

    def _is_continuable(self) -> bool:
        return True

    def _all_methods(self) -> list[Method]:
        return [self._by_repeating, self._by_template]

    def _frame(self, event: Json) -> bytes:
        return sse.event_of(msgspec.json.encode(event), str(event["type"]).encode())

    # The stream.

    @property
    def is_silent_by_choice(self) -> bool:
        return self._is_in_held_call or bool(self._splice and not self._splice.has_caught_up)

    def count_bytes(self) -> int:
        told = len(self._unread) + sum([len(each.text) for each in self._told + self._written])
        again = self.request.body.count_bytes() if self._resumption else 0
        return super().count_bytes() + told + again + len(self.request.prompt_ids or b"")

    def take_plain(self, events: bytes) -> bool:
        if not self._is_plain or self.framing_mark in events:
            return False
        count = events.count(self.say_mark)
        if not count or 3 * count != events.count(b"\n"):
            return False
        self._tokens += count
        self._send(events)
        return True

    def check_prefill(self, answer: bytes, attempt: Attempt) -> None:
        if self._resumption:
            self._check_ids_were_used(attempt.prompt_tokens)
        else:
            super().check_prefill(answer, attempt)

    async def recover(self, failure: Failure, ask: Ask) -> Recovery:
        if failure.fault in FALSE_FINISHES and self._first.body.is_set("tools"):
            # The finish has flushed out what a parser held back, and the next one would miss it.
            self._is_known &= not any(_HALF_A_MARKER.search(e.text) for e in self._read_told()[-1:])
        return await super().recover(failure, ask)

    def _check_ids_were_used(self, prompt_tokens: int) -> None:
        if prompt_tokens and self.request.prompt_ids and prompt_tokens != count_ids(self.request):
            self._is_known &= not self._has_progressed  # or the client has a wrong text by now
            raise Failure(Fault.REJECTED, 502, "the engine ignored the ids of the answer so far")

    def _start_over(self) -> None:
        self._told: list[Part] = []
        self._unread = bytearray()
        self._last_told: Json = {}
        self._is_known = True
        self._resumption: Resumption | None = None
        self._methods: list[Method] | None = None  # those that are left
        super()._start_over()

    def _begin_segment(self) -> None:
        super()._begin_segment()
        self._is_in_held_call = self._is_plain = False
        self._splice, self._written = None, []
        if self._resumption:
            self._written = [dataclasses.replace(each) for each in self._read_told()]
            stop: str | list[str] = self._first.body.get(self.stop_field, [], str | list[str])
            stops = [stop] if isinstance(stop, str) else stop
            self._splice = Splice(self._written, self._resumption.given, stops)
            self._source: Part | None = None  # the engine's current part, unless that is dropped

    def _take_event(self, event: bytes, data: bytes) -> Failure | None:
        if not (self._resumption and self._splice):
            return super()._take_event(event, data)
        if b'"usage"' in data and not self._resumption.is_spent:
            self._check_ids_were_used(self.request.route.prompt_tokens(usage_in(data)))
        if data and self._kind_of(data) is not Kind.PREAMBLE:
            self.has_token = True
            for each in self._rewrite(decode_or({}, data, Json), self._resumption, self._splice):
                super()._take_event(own := self._frame(each), sse.data_of(own))
        return None

    def _hold_or_send(self, event: bytes, data: bytes, kind: Kind) -> None:
        step = self._step_of(decode_or({}, data, Json)) if kind is Kind.OUTPUT else Step("nothing")
        is_call = bool(step.part and step.part.kind == "call")
        if self._is_in_held_call and step.does in ("open", "unknown"):
            self._is_in_held_call = False
            self._release()
        self._held += event
        check_held(len(self._held))
        self._is_in_held_call |= is_call and self._holds_calls
        self.has_token |= kind is not Kind.PREAMBLE
        is_output = is_call or step.does in ("say", "unknown")
        is_aside = step.does == "nothing" and self.has_output and len(self._held) == len(event)
        if kind is Kind.DONE or is_aside or (is_output and not self._is_in_held_call):
            self._release()
        self._is_plain = self.has_output and not (self._held or self._splice)

    def _release(self) -> None:
        self._has_progressed = True
        self._send(bytes(self._held))
        self._held.clear()

    def _send(self, events: bytes) -> None:
        self.unsent += events
        if self._continued_after:
            self._unread += events
            if len(self._unread) > MAX_UNREAD_BYTES:
                self._read_told()

    def _read_told(self) -> list[Part]:
        told, said = self._told, list[str]()
        for data in filter(None, map(sse.data_of, sse.split_events(bytes(self._unread)))):
            self._last_told = decode_or({}, data, Json)
            step = self._step_of(self._last_told)
            if step.part:
                _add_text(told, said)
                told.append(step.part)
            self._is_known &= step.does != "unknown" and (bool(told) or step.does == "nothing")
            said.append(step.text)
            if told and step.does == "close":
                told[-1].is_closed = True
        _add_text(told, said)
        self._unread.clear()
        return told

    def _rewrite(self, event: Json, resumption: Resumption, splice: Splice) -> Iterator[Json]:
        step, written = self._step_of(event), self._written
        if ending := self._ending_for(event, written, resumption):
            splice.end()
            yield from self._closing()
            yield ending
        elif step.does == "unknown":
            raise Failure(Fault.REJECTED, 502, "the answer broke off, and its rest did not fit")
        elif resumption.is_spent:
            return
        elif part := step.part:
            is_surplus = resumption.given and splice.has_calls and splice.has_caught_up
            self._source = None if is_surplus and not self._allows_several_calls() else part
            if self._source and part.kind == "call" and splice.open_call(part.name):
                splice.make_ids_new(part.opening)
                yield from self._opening(part)
        source = self._source
        if source and step.text and (new := splice.take(source.kind, step.text)):
            if written[-1].kind != source.kind or written[-1].is_closed:
                yield from self._opening(source)
            written[-1].text += new
            yield from self._events_for(Step("say", new), written)

    def _opening(self, part: Part) -> Iterator[Json]:
        yield from self._closing()
        self._written.append(dataclasses.replace(part, text=""))
        yield from self._events_for(Step("open"), self._written)

    def _closing(self) -> Iterator[Json]:
        if not self._written[-1].is_closed:
            self._written[-1].is_closed = True
            yield from self._events_for(Step("close"), self._written)

    # Going on.

    async def _go_on(self, ask: Ask) -> bool:
        told = self._read_told()
        self._is_known &= not (self._splice and self._splice.has_met_a_stop)
        methods = self._methods = self._all_methods() if self._methods is None else self._methods
        while methods and told and self._is_known and self._is_continuable():
            if resumption := await methods[0](told, ask):
                self._resumption, self.request = resumption, resumption.request
                self._begin_segment()
                return True
            del methods[0]
        return False

    def _give_up_method(self) -> bool:
        if self._resumption and self._methods:
            del self._methods[0]
        return bool(self._resumption)

    def _is_sure_to_go_on(self) -> bool:
        may_repeat = self._methods is None or self._by_repeating in self._methods
        return bool(self._shape()) and may_repeat and is_repeatable(self._first)

    def _shape(self) -> object:
        told = self._read_told()
        if not (told and self._is_known and self._is_continuable()):
            return None
        return len(told), told[-1].is_half_a_call

    async def _could_go_on(self, ask: Ask) -> bool:
        told = [dataclasses.replace(each) for each in self._read_told()]
        for method in self._all_methods() if self._methods is None else list(self._methods):
            if not told[-1].is_half_a_call and await method(told, ask):
                return True
        return False

    async def _by_repeating(self, told: list[Part], ask: Ask) -> Resumption | None:
        return (
            self._resume(Resumption(self._request_again())) if is_repeatable(self._first) else None
        )

    async def _by_template(self, told: list[Part], ask: Ask) -> Resumption | None:
        context = await context_for(self._first, told, self._with_turn, ask)
        if not (context and context.ids):
            return context and self._resume(Resumption(self._request_again()))
        request = replace(self._request_again(), prompt_ids=context.ids)
        if self._is_grammar_under_way(context.given) or not await takes_ids(request, ask):
            return None
        request = request.with_body(with_penalties(request.body, context.answer_ids))
        resumption = Resumption(
            request, context.given, context.prompt_tokens, len(context.answer_ids)
        )
        thought = await tokenize(request, text_of(context.given, "reasoning"), ask)
        return self._resume(resumption._replace(reasoning_tokens=len(thought or ())))

    def _is_grammar_under_way(self, given: Sequence[Part]) -> bool:
        """It would start again. An engine applies it only after the reasoning."""
        return self._has_grammar() and any(each.kind != "reasoning" for each in given)

    def _request_again(self) -> Request:
        return self._first

    def _resume(self, resumption: Resumption) -> Resumption:
        request, generated = resumption.request, resumption.generated
        limit = request.route.output_limit(request.body)
        given = [*map(dataclasses.replace, resumption.given)]
        resumption = resumption._replace(given=given, is_spent=0 < limit <= generated)
        body = self._body_for_the_rest(resumption, limit and max(1, limit - generated))
        return resumption._replace(request=request.with_body(body))


def _add_text(parts: list[Part], said: list[str]) -> None:
    if parts:
        parts[-1].text += "".join(said)
    said.clear()
