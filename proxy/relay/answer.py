"""What the client is told over all attempts, and when an interrupted answer goes on."""

import contextlib
import enum
import functools
import re
from collections.abc import Awaitable, Callable

import msgspec

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.attempt import Attempt
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Kind

# Makes a side request through the whole relay, and gives its answer if it has one.
Ask = Callable[[Request], Awaitable[Json | None]]

FALSE_FINISHES = (Fault.EVICTED, Fault.ABORTED)
# By --continuation, the faults after which an answer goes on.
_CONTINUED = {"always": tuple(Fault), "planned": (Fault.EVICTED, Fault.MOVED), "never": ()}
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')


class _Used(msgspec.Struct):
    usage: Json | None = None


class _Meta(msgspec.Struct):
    billed_units: Json | None = None


class _Event(_Used):
    meta: _Meta | None = None  # Cohere's
    message: _Used | None = None
    response: _Used | None = None


class Recovery(enum.Enum):
    GIVE_UP = "the client gets the error"
    START_AGAIN = "the last attempt gained nothing"
    GO_ON = "from the tokens so far, or in another way than the one that was refused"


class Answer:
    """Passes an engine's answer on as it is. Each attempt's part of it is a segment.

    A route that can be continued has an adapter: a subclass with its own `take_plain`,
    `_take_event`, `_go_on` and `_is_sure_to_go_on`.
    """

    def __init__(self, request: Request, continuation: str = "never") -> None:
        self.asked = self._first = request
        self.unsent = b""
        self.last_sent = b""
        self.is_complete = False
        self.whole: Reply | None = None  # if the client gets one reply rather than events
        self.awaits_check = False  # the engine has ended it, but it may not be whole
        self.usage: Json = {}  # all that the decoder has said of it so far
        self.opening: Json = {}  # see Route.opening_of
        self.cached_tokens: int | None = None  # as the first prefiller counted them
        self.are_ids_ours = False  # the request asks for token ids, but its client did not
        self.is_usage_ours = False  # likewise, for the usage of a stream
        # Whether an engine's `abort` is what an operator asked for, and so the end of the answer.
        self.may_be_aborted: Callable[[], bool] = lambda: False
        # Starts work that makes side requests while the answer goes on.
        self.start_aside: Callable[[Callable[[Ask], Awaitable[None]]], None] = lambda _: None
        self._rehearsed: dict[object, bool] = {}  # by the answer's shape: whether it could go on
        self._continued_after = _CONTINUED[continuation]
        self._prefilled_tokens = self._tokens = self._arriving = 0
        self._start_over()

    @property
    def has_output(self) -> bool:
        return bool(self.last_sent or self.unsent)

    def asking_for_usage(self, request: Request) -> Request:
        """Its client is not sent a usage that it has not asked for."""
        counted = request.route.with_usage(request.body)
        self.is_usage_ours |= counted is not request.body
        return request.with_body(counted)

    @property
    def is_silent_by_choice(self) -> bool:
        """Whether the engine's output is being kept from the client."""
        return False

    def can_move(self) -> bool:
        """Whether the client would lose nothing if this attempt were ended now.

        Where that depends on the engines, they are asked, and a later call knows.
        """
        if not self.has_output or not self._continued_after or self._is_sure_to_go_on():
            return not self.has_output or bool(self._continued_after)
        if (shape := self._shape()) and shape not in self._rehearsed:
            self._rehearsed[shape] = False
            self.start_aside(functools.partial(self._rehearse, shape))
        return self._rehearsed.get(shape, False)

    def reported(self, failure: Failure) -> Failure:
        """An engine that refuses a continuation has found no fault with the client's request."""
        if self.has_output and failure.status < 500 and self.request is not self._first:
            return Failure(Fault.ERROR, 502, f"the answer could not be continued: {failure.cause}")
        return failure

    def count_tokens(self) -> int:
        """Of the output. Where the engine has not said, each event with output counts as one."""
        counted = self.request.route.output_tokens(self.usage)
        return counted if counted and self.is_complete else max(counted, self._tokens)

    def count_prompt(self) -> tuple[int, int]:
        """Its tokens, and the cached ones among them; 0 where no engine has said."""
        route = self.request.route
        # A decoder counts all the KV that it pulled as cached.
        cached = self.cached_tokens if self._prefilled_tokens else route.cached_tokens(self.usage)
        prompt = route.prompt_tokens(self.usage) or self._prefilled_tokens
        return prompt, max(0, min(cached or 0, prompt))

    def counts_in_usage(self) -> tuple[int, int | None]:
        """The prompt's tokens and the cached ones, as the engine that answered gave them."""
        route = self.request.route
        return route.prompt_tokens(self.usage), route.cached_tokens(self.usage)

    def count_bytes(self) -> int:
        """Of the memory that it holds, beyond the client's own body."""
        held = len(self.unsent) + len(self.last_sent) + len(self._held)
        return held + (len(self.whole.body) if self.whole else self._arriving)

    def note_arriving(self, size: int) -> None:
        """Of a reply that is still being read."""
        self._arriving = size

    def check_prefill(self, answer: bytes, attempt: Attempt) -> None:
        # A later prefill finds in the cache what this request itself has put there.
        if not self._prefilled_tokens:
            self._prefilled_tokens = attempt.prompt_tokens
            self.cached_tokens = attempt.cached_tokens

    def take_reply(self, reply: Reply) -> None:
        if self.request.route.has_sign(reply.body):
            self._kind_of(reply.body)
        self._complete_with(reply)

    def take_plain(self, events: bytes) -> bool:
        """The fast path: takes events that are nothing but further tokens, and no others."""
        route = self.request.route
        if not self.has_token or route.has_sign(events) or b'_tokens"' in events:
            return False
        if b"data:" not in events or sse.has_comments(events):
            return False
        self.unsent += events
        self._tokens += events.count(route.token_mark)
        return True

    def take_events(self, events: bytes) -> None:
        for event in sse.split_events(events):
            false_finish = self._take_event(event, sse.data_of(event))
            if self.is_complete or self.awaits_check:
                return
            if false_finish:
                raise false_finish

    async def check(self, ask: Ask, may_be_evicted: bool) -> None:
        """Completes an answer that `awaits_check`, or raises Failure."""

    async def recover(self, failure: Failure, ask: Ask) -> Recovery:
        """Prepares for another attempt, if there can be one."""
        is_our_fault = failure.fault is Fault.REJECTED and self._give_up_method()
        if not (is_our_fault or failure.can_retry):
            return Recovery.GIVE_UP
        if not (is_our_fault or self._has_progressed):
            self._begin_segment()
            return Recovery.START_AGAIN
        if (is_our_fault or failure.fault in self._continued_after) and await self._go_on(ask):
            return Recovery.GO_ON
        if self.has_output:
            return Recovery.GIVE_UP
        self._start_over()
        return Recovery.START_AGAIN

    def _start_over(self) -> None:
        self.request = self._first  # for the next attempt
        self._begin_segment()

    def _begin_segment(self) -> None:
        self.has_token = self._has_progressed = False
        self._held = bytearray()

    def _take_event(self, event: bytes, data: bytes) -> Failure | None:
        """An adapter takes the tokens of an event with a false finish too, and returns that."""
        route, kind = self.request.route, self._kind_of(data) if data else Kind.PREAMBLE
        if b'"usage"' in data:
            self._note_usage(data)
            if self.is_usage_ours and _NO_CHOICES.search(data):
                return None
        self._tokens += kind is Kind.OUTPUT and route.token_mark in event
        if kind is Kind.PREAMBLE and not self.has_output:
            self.opening = route.opening_of(data) or self.opening
        corrected = self._corrected(data)
        self._hold_or_send(
            event if corrected is data else sse.with_data(event, corrected), data, kind
        )
        self.is_complete = kind is Kind.DONE
        return None

    def _hold_or_send(self, event: bytes, data: bytes, kind: Kind) -> None:
        # Until the client has output, the request can be tried again. So a preamble is held
        # back: a decoder whose prefiller has died sends its role, and then an error.
        self._held += event
        if self.has_token or kind is not Kind.PREAMBLE:
            self.has_token = self._has_progressed = True
            self.unsent += self._held
            self._held.clear()
        check_held(len(self._held))

    async def _go_on(self, ask: Ask) -> bool:
        """Sets `request` and begins a segment, or completes the answer. False if it cannot."""
        return False

    def _is_sure_to_go_on(self) -> bool:
        return False

    def _shape(self) -> object:
        """Stays the same for as long as the answer would go on in the same way. None if in none."""
        return None

    async def _could_go_on(self, ask: Ask) -> bool:
        """Does all that `_go_on` would, but changes nothing."""
        return False

    async def _rehearse(self, shape: object, ask: Ask) -> None:
        with contextlib.suppress(Failure):
            self._rehearsed[shape] = await self._could_go_on(ask)

    def _give_up_method(self) -> bool:
        """Whether an engine has rejected a way of going on, rather than the client's request."""
        return False

    def _false_finish_in(self, data: bytes) -> Failure | None:
        """Any other bad end is raised."""
        try:
            if self.request.route.has_sign(data):
                self._kind_of(data)
        except Failure as failure:
            if failure.fault in FALSE_FINISHES:
                return failure
            raise
        return None

    def _complete_with(self, reply: Reply) -> None:
        self.whole, self.is_complete = reply.with_body(self._corrected(reply.body)), True
        self._note_usage(reply.body)

    def _note_usage(self, data: bytes) -> None:
        self.usage |= {name: each for name, each in usage_in(data).items() if each is not None}

    def _kind_of(self, data: bytes) -> Kind:
        route = self.request.route
        try:
            return route.kind_of(data, self.request.body)
        except Failure as failure:
            if failure.fault is Fault.ABORTED and self.may_be_aborted():
                return route.kind_of_abort
            raise

    def _corrected(self, data: bytes) -> bytes:
        if self.cached_tokens is None or b'"cache' not in data:
            return data
        return self.request.route.with_cached_tokens(data, self.cached_tokens)


def usage_in(data: bytes) -> Json:
    event = decode_or(_Event(), data, _Event)
    usage = (event.message or event.response or event).usage
    return usage or (event.meta and event.meta.billed_units) or {}


def check_held(size: int) -> None:
    if size > sse.MAX_EVENT_BYTES:
        raise Failure(Fault.ERROR, 502, "the engine sent too much without any text")
