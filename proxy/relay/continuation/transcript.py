"""What a continuation needs of the answer so far: about a dozen bytes for each token."""

import dataclasses
import re
from typing import TypeVar

import msgspec
import xxhash

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.token_ids import without_ids
from proxy.relay.continuation.chunk import REASONING_FIELDS, Chunk, function_of
from proxy.relay.continuation.parts import Part

# About 2,500 tokens. A longer prompt's are asked for again by the few answers that need them.
MAX_KEPT_BYTES = 16 * 1024

T = TypeVar("T")

# An event that is just text, as vLLM writes it. Anything else is left to the JSON parser.
_TEXT = rb'"(?P<text>(?:[^"\\]++|\\.)++)"'
_NULLS = rb'(?:,"\w+":null)*'
_REST = (
    rb',"logprobs":(?:null|\{.*\}),"finish_reason":null'
    rb'%s(?:,"token_ids":\[(?P<ids>[\d,]+)\])?%s\}\]' % (_NULLS, _NULLS)
)
_PLAIN_CHAT = re.compile(
    rb'"choices":\[\{"index":0,"delta":\{"(?P<field>content|reasoning|reasoning_content)":%s\}%s'
    % (_TEXT, _REST)
)
_PLAIN_COMPLETION = re.compile(rb'"choices":\[\{"index":0,"(?P<field>text)":%s%s' % (_TEXT, _REST))
_SPECIAL = frozenset(b'"\\\n')

# Most events differ from the one before in their text and their ids alone. These are the bytes
# before, between and after the two, and all that follows the text once the ids are hidden.
_Template = tuple[bytes, bytes, bytes, bytes]


class PromptIds:
    """As the first engine gave them. They are half as large again as the prompt's text."""

    __slots__ = ("_digest", "count", "kept")

    def __init__(self, listed: bytes = b"", must_keep: bool = False) -> None:
        """`listed` is a list in JSON, or empty."""
        listed = compact(listed)
        self.count = listed.count(b",") + 1 if listed else 0
        self.kept = listed if must_keep or len(listed) <= MAX_KEPT_BYTES else b""
        self._digest = 0 if self.kept else xxhash.xxh3_128_intdigest(listed)

    def restore(self, listed: bytes) -> None:
        """Takes them back, if they are the same."""
        if xxhash.xxh3_128_intdigest(listed) == self._digest:
            self.kept = listed


def compact(listed: bytes) -> bytes:
    return listed.replace(b" ", b"")


class Transcript:
    def __init__(self, is_chat: bool) -> None:
        self.head: Json = {}
        self.prompt_ids = PromptIds()
        self.field = "content" if is_chat else "text"  # that the text went to last
        self.has_all_ids = True
        self.has_reasoning = False
        self.is_known = True
        self.calls: list[Part] = []
        self.reasoning_tokens = 0
        self.ends_cleanly = True  # with one token that gave text, so not inside a character
        self._plain = _PLAIN_CHAT if is_chat else _PLAIN_COMPLETION
        self._text = bytearray()  # of `field` alone, as inside a JSON string
        self._earlier_texts: list[tuple[str, bytearray]] = []  # with their fields
        self._text_before_calls = 0  # its bytes
        self._ids = bytearray()  # each followed by a comma
        self._template: _Template | None = None  # of the last token
        self._last_logprobs = b""

    @property
    def text(self) -> str:
        return _read(b'"%s"' % self._text, str)

    @property
    def is_just_text(self) -> bool:
        return self.is_known and not self.calls

    @property
    def has_text_after_calls(self) -> bool:
        later = self._text[self._text_before_calls :] if self.calls else b""
        return bool(_read(b'"%s"' % later, str).strip())

    @property
    def parts(self) -> list[Part]:
        """Its text is cut where that went to another field. The calls come last."""
        return [
            Part("reasoning" if field in REASONING_FIELDS else "text", _read(b'"%s"' % text, str))
            for field, text in (*self._earlier_texts, (self.field, self._text))
            if text
        ] + [dataclasses.replace(each) for each in self.calls]

    @property
    def ids(self) -> list[int]:
        return _read(b"[%s]" % self._ids[:-1], list[int])

    @property
    def context(self) -> bytes:
        """The ids of the prompt and of the answer so far, as a list in JSON."""
        listed = b"%s,%s" % (self.prompt_ids.kept[:-1], self._ids)
        return msgspec.json.encode(_read(listed[:-1] + b"]", list[int]))

    def end_of_prompt(self, count: int) -> list[int]:
        last = self.prompt_ids.kept[1:-1].rsplit(b",", count)[-count:]
        return _read(b"[%s]" % b",".join(last), list[int])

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

    def count_bytes(self) -> int:
        texts = len(self._text) + sum([len(text) for _, text in self._earlier_texts])
        texts += sum([len(each.text) for each in self.calls])
        return texts + len(self._ids) + len(self.prompt_ids.kept) + len(self._last_logprobs)

    def scan(self, events: bytes) -> bytes:
        """Records events without parsing them, and returns them without ids, if all are plain."""
        if self._template:
            before, between, after, rest_without_ids = self._template
            text, _, ids = events[len(before) : -len(after)].partition(between)
            is_one_token = ids.isdigit()
            has_ids = is_one_token or ids.replace(b",", b"").isdigit()
            fits = text and has_ids and _SPECIAL.isdisjoint(text)
            if fits and events.startswith(before) and events.endswith(after):
                self._text += text
                self._ids += ids + b","
                self.ends_cleanly = is_one_token
                return before + text + rest_without_ids

        tokens = list(self._plain.finditer(events))
        if not tokens or events.count(b"\n") != 2 * len(tokens):
            return b""
        for token in tokens:
            self._add(token["field"].decode(), token["text"], token["ids"])
        self._last_logprobs = events
        if len(tokens) == 1 and token["ids"]:
            (text_start, text_end), (id_start, id_end) = token.span("text"), token.span("ids")
            around = events[:text_start], events[text_end:id_start], events[id_end:]
            self._template = (*around, without_ids(events[text_end:]))
        return without_ids(events)

    def add(self, chunk: Chunk) -> None:
        self.head = self.head or chunk.head
        self.is_known &= not chunk.is_unknown
        if chunk.choice.get("logprobs"):
            self._last_logprobs, self._template = sse.event_of(chunk.encode()), None
        ids = None if chunk.ids is None else msgspec.json.encode(chunk.ids)[1:-1]
        for field in chunk.text_fields or ([self.field] if chunk.ids else []):
            self._add(field, msgspec.json.encode(chunk.said.get(field) or "")[1:-1], ids)
            ids = b""
        for call in chunk.calls:
            self._add_to_call(call)

    def own_chunk(self, text: str, **ending: str | None) -> Chunk:
        """An event of the proxy's making, with text that no token of its own carries."""
        field = self.field
        said = {"text": text} if field == "text" else {"delta": {field: text} if text else {}}
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": None, **ending}
        chunk = Chunk(self.head | {"choices": [choice]})
        chunk.ids = []
        return chunk

    def drop_ids(self, count: int) -> None:
        for _ in range(count):
            del self._ids[self._ids.rfind(b",", 0, -1) + 1 :]

    def _add_to_call(self, call: Json) -> None:
        name, arguments = function_of(call)
        if not self.calls:
            self._text_before_calls = len(self._text)
        if call.get("index") == len(self.calls):
            self.calls.append(Part("call", opening={"id": call.get("id")}))
        if self.calls and call.get("index") == len(self.calls) - 1:
            self.calls[-1].name += name
            self.calls[-1].text += arguments
        else:
            self.is_known = False

    def _add(self, field: str, text: bytes, ids: bytes | None) -> None:
        self._template = None
        if field != self.field:
            if self.field in REASONING_FIELDS:
                self.reasoning_tokens = self._ids.count(b",")
            self._earlier_texts.append((self.field, self._text))
            self.field, self.has_reasoning = field, self.has_reasoning or field in REASONING_FIELDS
            self._text, self._text_before_calls = bytearray(), 0
        self._text += text
        if ids:
            self._ids += ids + b","
            self.ends_cleanly = bool(text) and ids.find(b",") < 0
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
