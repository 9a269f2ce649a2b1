"""What a continuation needs of the answer so far: about a dozen bytes for each token."""

import re

import msgspec

from proxy.relay.continuation.chunk import REASONING_FIELDS, Chunk
from proxy.relay.routes.base import Json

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
        self.field = ""  # that the text went to last
        self.has_all_ids = True
        self.has_reasoning = False
        self.is_just_text = True
        self.reasoning_tokens = 0
        self._plain = _PLAIN_CHAT if is_chat else _PLAIN_COMPLETION
        self._text = bytearray()  # of `field` alone, as inside a JSON string
        self._ids = bytearray()  # each followed by a comma
        self._last_ids = b""
        self._last_logprobs = b""

    @property
    def text(self) -> str:
        return msgspec.json.decode(b'"%s"' % self._text, type=str)

    @property
    def ids(self) -> list[int]:
        return msgspec.json.decode(b"[%s]" % self._ids[:-1], type=list[int])

    @property
    def last_event_tokens(self) -> int:
        return self._last_ids.count(b",") + 1

    @property
    def text_offset(self) -> int:
        """Where the next token's logprob says that it starts, in a text completion."""
        last = self._last_logprobs.rstrip().rpartition(b"data:")[2]
        logprobs = Chunk(msgspec.json.decode(last or b"{}")).choice.get("logprobs") or {}
        offsets = logprobs.get("text_offset")
        return int(offsets[-1] + len(logprobs["tokens"][-1])) if offsets else 0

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
            self._last_logprobs = chunk.encode()
        if not (chunk.text_fields or chunk.ids):
            return
        ids = None if chunk.ids is None else msgspec.json.encode(chunk.ids)[1:-1]
        for field in chunk.text_fields or [self.field]:
            self._add(field, msgspec.json.encode(chunk.said.get(field) or "")[1:-1], ids)
            ids = b""

    def drop_ids(self, count: int) -> None:
        for _ in range(count):
            del self._ids[self._ids.rfind(b",", 0, -1) + 1 :]
        self._last_ids = b""

    def _add(self, field: str, text: bytes, ids: bytes | None) -> None:
        if field != self.field:
            if self.field in REASONING_FIELDS:
                self.reasoning_tokens = self._ids.count(b",")
            self.field, self.has_reasoning = field, self.has_reasoning or field in REASONING_FIELDS
            self._text.clear()
        self._text += text
        if ids:
            self._ids += ids + b","
            self._last_ids = ids
        elif ids is None:
            self.has_all_ids = False
