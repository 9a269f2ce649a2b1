"""What a continuation needs of the answer so far: about a dozen bytes for each token."""

import re
from typing import TypeVar

import msgspec

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.errors import Failure, Fault
from proxy.relay.continuation.chunk import REASONING_FIELDS, Chunk

T = TypeVar("T")

# An event that is just text, as vLLM writes it. Anything else is left to the JSON parser.
_TEXT = rb'"((?:[^"\\]++|\\.)++)"'
_NULLS = rb'(?:,"\w+":null)*'
_REST = (
    rb',"logprobs":(?:null|\{.*\}),"finish_reason":null'
    rb'%s(?:,"token_ids":\[([\d,]+)\])?%s\}\]' % (_NULLS, _NULLS)
)
_PLAIN_CHAT = re.compile(
    rb'"choices":\[\{"index":0,"delta":\{"(content|reasoning|reasoning_content)":%s\}%s'
    % (_TEXT, _REST)
)
_PLAIN_COMPLETION = re.compile(rb'"choices":\[\{"index":0,"(text)":%s%s' % (_TEXT, _REST))


class Transcript:
    def __init__(self, is_chat: bool) -> None:
        self.head: Json = {}
        self.prompt_ids = b""  # as JSON
        self.field = "content" if is_chat else "text"  # that the text went to last
        self.has_all_ids = True
        self.has_reasoning = False
        self.is_just_text = True
        self.reasoning_tokens = 0
        self._plain = _PLAIN_CHAT if is_chat else _PLAIN_COMPLETION
        self._text = bytearray()  # of `field` alone, as inside a JSON string
        self._earlier_texts: list[bytearray] = []
        self._ids = bytearray()  # each followed by a comma
        self._last_ids = b""
        self._last_has_text = True
        self._last_logprobs = b""

    @property
    def text(self) -> str:
        return _read(b'"%s"' % self._text, str)

    @property
    def parts(self) -> list[str]:
        """All of the text, cut where it went to another field."""
        return [_read(b'"%s"' % part, str) for part in (*self._earlier_texts, self._text) if part]

    @property
    def ids(self) -> list[int]:
        return _read(b"[%s]" % self._ids[:-1], list[int])

    @property
    def prompt(self) -> list[int]:
        return _read(self.prompt_ids, list[int])

    @property
    def ends_cleanly(self) -> bool:
        """One token that gave text: it does not end inside a character."""
        return self._last_has_text and b"," not in self._last_ids

    @property
    def text_offset(self) -> int:
        """Where the next token's logprob says that it starts, in a text completion."""
        *_, last = b"data: {}", *sse.split_events(self._last_logprobs)
        logprobs = Chunk.parse(sse.data_of(last)).choice.get("logprobs") or {}
        try:
            offsets = logprobs.get("text_offset")
            return int(offsets[-1] + len(logprobs["tokens"][-1])) if offsets else 0
        except (LookupError, TypeError, AttributeError):
            raise _malformed() from None

    def count_ids(self) -> int:
        return self._ids.count(b",")

    def scan(self, events: bytes) -> bool:
        """Records events without parsing them, if all of them are plain."""
        tokens = self._plain.findall(events)
        if events.count(b"\n") != 2 * len(tokens):
            return False
        for field, text, ids in tokens:
            self._add(field.decode(), text, ids or None)
        self._last_logprobs = events
        return True

    def add(self, chunk: Chunk) -> None:
        self.head = self.head or chunk.head
        self.is_just_text &= not chunk.says_more_than_text
        if chunk.choice.get("logprobs"):
            self._last_logprobs = sse.event_of(chunk.encode())
        if not (chunk.text_fields or chunk.ids):
            return
        ids = None if chunk.ids is None else msgspec.json.encode(chunk.ids)[1:-1]
        for field in chunk.text_fields or [self.field]:
            self._add(field, msgspec.json.encode(chunk.said.get(field) or "")[1:-1], ids)
            ids = b""

    def drop_ids(self, count: int) -> None:
        for _ in range(count):
            del self._ids[self._ids.rfind(b",", 0, -1) + 1 :]

    def _add(self, field: str, text: bytes, ids: bytes | None) -> None:
        if field != self.field:
            if self.field in REASONING_FIELDS:
                self.reasoning_tokens = self._ids.count(b",")
            self.field, self.has_reasoning = field, self.has_reasoning or field in REASONING_FIELDS
            self._earlier_texts.append(self._text)
            self._text = bytearray()
        self._text += text
        if ids:
            self._ids += ids + b","
            self._last_ids, self._last_has_text = ids, bool(text)
        elif ids is None:
            self.has_all_ids = False


def _read(data: bytes, shape: type[T]) -> T:
    """A scan checks nothing, so this is where a bad escape or id shows."""
    try:
        return msgspec.json.decode(data, type=shape)
    except (ValueError, msgspec.DecodeError):
        raise _malformed() from None


def _malformed() -> Failure:
    return Failure(Fault.ERROR, 502, "the answer cannot be continued from a malformed event")
