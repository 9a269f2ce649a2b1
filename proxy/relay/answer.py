"""What the client is told, over all attempts. This kind passes an engine's answer on as it is."""

import enum
import re
from collections.abc import Awaitable, Callable

import msgspec

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Kind

# Makes a side request through the whole relay, and gives its answer if it has one.
Ask = Callable[[Request], Awaitable[Json | None]]

_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d{1,9})')
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')


class _Used(msgspec.Struct):
    usage: Json | None = None


class _Event(_Used):
    message: _Used | None = None
    response: _Used | None = None


class Recovery(enum.Enum):
    GIVE_UP = "the client gets the error"
    START_AGAIN = "the last attempt gained nothing"
    GO_ON = "from the tokens so far, or in another way than the one that was refused"


class Answer:
    def __init__(self, request: Request) -> None:
        self.asked = request
        self.request = request  # for the next attempt
        self.unsent = b""
        self.last_sent = b""
        self.is_complete = False
        self.whole: Reply | None = None  # if the client gets one reply rather than events
        self.cached_tokens: int | None = None  # as the prefiller counted them
        self.has_token = False  # in the current attempt
        self.are_ids_ours = False  # the request asks for token ids, but its client did not
        self.is_usage_ours = False  # likewise, for the usage of a stream
        # Whether an engine's `abort` is what an operator asked for, and so the end of the answer.
        self.may_be_aborted: Callable[[], bool] = lambda: False
        self._preamble = bytearray()
        self._first_usage = self._last_usage = b""
        self._prefilled_tokens = self._events = 0

    @property
    def has_output(self) -> bool:
        return bool(self.last_sent or self.unsent)

    def can_move(self) -> bool:
        """Whether the client would lose nothing if this attempt were ended now."""
        return not self.has_output

    def count_tokens(self) -> int:
        """Of the output. Where the engine has not said, each event counts as one."""
        data = self.whole.body if self.whole else self._last_usage
        usage = data.rfind(b'"usage"')
        found = usage >= 0 and _OUTPUT_TOKENS.search(data, usage, usage + 500)
        counted = int(found[1]) if found else 0
        return counted if self.is_complete else max(counted, self._events)

    def count_prompt(self) -> tuple[int, int]:
        """Its tokens, and the cached ones among them; 0 where no engine has said."""
        usage: Json = {}
        for data in (self._first_usage, self.whole.body if self.whole else self._last_usage):
            usage |= {name: each for name, each in _usage_in(data).items() if each is not None}
        route = self.request.route
        cached = route.cached_tokens(usage) if self.cached_tokens is None else self.cached_tokens
        prompt = route.prompt_tokens(usage) or self._prefilled_tokens
        return prompt, max(0, min(cached or 0, prompt))

    def check_prefill(self, answer: bytes, usage: Json) -> None:
        self.cached_tokens = self.request.route.cached_tokens(usage)
        self._prefilled_tokens = self.request.route.prompt_tokens(usage)

    def take_reply(self, reply: Reply) -> None:
        if self.request.route.has_sign(reply.body):
            self._kind_of(reply.body)
        self.whole, self.is_complete = reply._replace(body=self._corrected(reply.body)), True

    def take_plain(self, events: bytes) -> bool:
        """Takes events that are known to be nothing but further tokens, and leaves any others."""
        return False

    def take_events(self, events: bytes) -> None:
        if self.has_token and not (self.request.route.has_sign(events) or b'_tokens"' in events):
            self.unsent += events
            self._events += events.count(b"\n\n")
            return
        # Until the client has output, the request can be tried again. So a preamble is held
        # back: a decoder whose prefiller has died sends its role, and then an error.
        for event in sse.split_events(events):
            data = sse.data_of(event)
            kind = self._kind_of(data) if data else Kind.PREAMBLE
            if b'"usage"' in data:
                self._first_usage, self._last_usage = self._first_usage or data, data
                if self.is_usage_ours and _NO_CHOICES.search(data):
                    continue
            self._events += kind is Kind.OUTPUT
            corrected = self._corrected(data)
            self._preamble += event if corrected is data else sse.with_data(event, corrected)
            self.has_token |= kind is not Kind.PREAMBLE
            if self.has_token:
                self.unsent += self._preamble
                self._preamble.clear()
            if kind is Kind.DONE:
                self.is_complete = True
                break
        check_held(len(self._preamble))

    async def recover(self, failure: Failure, ask: Ask) -> Recovery:
        """Prepares for another attempt, if there can be one."""
        self.has_token = False
        self._preamble.clear()
        return (
            Recovery.START_AGAIN if failure.can_retry and not self.has_output else Recovery.GIVE_UP
        )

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


def check_held(size: int) -> None:
    if size > sse.MAX_EVENT_BYTES:
        raise Failure(Fault.ERROR, 502, "the engine sent too much without any text")


def _usage_in(data: bytes) -> Json:
    event = decode_or(_Event(), data, _Event)
    return (event.message or event.response or event).usage or {}
