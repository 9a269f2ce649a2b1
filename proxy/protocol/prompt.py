"""The one reading of a request's prompt, on any route: its size, its media and its turns.

The prompt is first respelt as an engine will see it, however the client wrote the JSON. Only
numbers and hashes are kept, so a reading takes no memory to speak of.
"""

import bisect
import itertools
import operator
import re
from collections.abc import Mapping
from typing import Any

import msgspec
import xxhash
from msgspec import Raw

# Lengths that grow by half: few hashes cover any prompt, and all prompts share them.
_LADDER = [round(512 * 1.5**step) for step in range(64)]
MAX_RUNGS = 6
# The ends of the latest turns tell apart conversations whose own part is small beside a shared
# system prompt.
MAX_TURNS = 3

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 1000  # an image or a sound, whatever the length of its base64
# About a million tokens. Respelling more would stall other requests, so the rest counts as it came.
MAX_RESPELT_BYTES = 4 * 1024**2
MAX_ELEMENTS = 50_000  # of a list that is gone through
MAX_DEPTH = 6  # a tool's screenshot is four levels inside its message

# A body's fields that hold a prompt. A template puts them in this order, wherever they stand.
_ITEMS = (
    *("tools", "system", "instructions", "instruction", "documents", "previous_input_messages"),
    *("prompt", "suffix", "token_ids", "input_ids", "tokens", "texts", "inputs"),
    *("query", "queries", "items", "text_1", "text_2", "data_1", "data_2"),
)
_ANY_JSON = ("state", "questions", "data", "chat_template_kwargs")
_MEDIA_LISTS = ("images", "audio", "videos", "content_parts", "prompt_embeds")
_CONVERSATIONS = ("messages", "input")
_IN_ORDER = (*_ITEMS, *_ANY_JSON, *_MEDIA_LISTS, *_CONVERSATIONS)
PROMPT_FIELDS = frozenset(_IN_ORDER)

# JSON has none of these bytes, so in a respelt prompt they can mark what is no text.
_PADDING, _MEDIUM, _MAY_DIFFER, _NAMED = b"\0", b"\1", b"\2", b"\3"
_NOTHING = (b"null", b'""', b"[]", b"{}")
_ABSENT, _NULL = Raw(), Raw(b"null")
# A coding agent starts each turn with a new such block, and vLLM drops it.
_BILLING_BLOCK = "x-anthropic-billing-header"
_BY_THE_MODEL = b'{"role":"assistant"'
_IDS = re.compile(rb"\[[\s\[]*\d")
_LINK = re.compile(rb'"(?:https?|file):', re.IGNORECASE)
_LINK_BYTES = 256  # it comes early
_UUID = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"\s*:')
_BYTES_OF_A_STEP = 50  # an element takes as long as so many bytes, however short it is
_MOST_ESCAPING = 3  # `\u0436` for two bytes


class Prefixes(msgspec.Struct, frozen=True):
    """Hashes by which Redis knows a prompt again without seeing any of its text."""

    digests: list[bytes]
    lengths: list[int]  # in bytes, of the prefix that each stands for
    length: int  # of the whole prompt
    opening: bytes  # a hash of what all turns share: all before the model's first answer
    last_turn: int = 0  # the number of the prefix that was the turn before, from 1
    answered: int = 0  # the length of that with the model's answer

    def salted(self, salt: bytes) -> list[str]:
        seed = xxhash.xxh3_64_intdigest(salt)
        return [xxhash.xxh3_64_hexdigest(digest, seed) for digest in self.digests]


def hash_prefixes(pieces: list[bytes], turn_ends: list[int], answer_end: int = 0) -> Prefixes:
    """`turn_ends` has the index of the last piece of each turn's prompt, and `answer_end` that
    of the model's last answer."""
    ends = list(itertools.accumulate(map(len, pieces)))
    if not (ends and ends[-1]):
        return Prefixes([], [], 0, b"")
    top = bisect.bisect_left(_LADDER, ends[-1])
    turns = map(ends.__getitem__, turn_ends[-MAX_TURNS:])
    lengths = sorted({*_LADDER[max(0, top - MAX_RUNGS) : top], *turns})
    opening = ends[turn_ends[0] if turn_ends else -1]
    digests = _digests_at(sorted({*lengths, opening}), pieces)
    prefixes = Prefixes([digests[each] for each in lengths], lengths, ends[-1], digests[opening])
    if len(turn_ends) < 2 or answer_end <= turn_ends[-2]:
        return prefixes
    last_turn = lengths.index(ends[turn_ends[-2]]) + 1
    return msgspec.structs.replace(prefixes, last_turn=last_turn, answered=ends[answer_end])


def _digests_at(lengths: list[int], pieces: list[bytes]) -> dict[int, bytes]:
    digests: dict[int, bytes] = {}
    state, hashed, start = xxhash.xxh3_64(), 0, 0
    for piece in pieces:
        data, end = memoryview(piece), start + len(piece)
        for length in lengths[len(digests) : bisect.bisect_right(lengths, end)]:
            state.update(data[hashed - start : length - start])
            digests[length], hashed = state.digest(), length
        state.update(data[hashed - start :])
        hashed = start = end
    return digests


class Prompt(msgspec.Struct, frozen=True):
    tokens: int  # estimated, unless they are given as ids
    prefixes: Prefixes
    # Two engines may not read it alike: each fetches a link by itself, or makes up a missing id.
    may_differ: bool
    may_name_media: bool  # by a `uuid`, under which an engine keeps them for everybody
    has_media: bool = False  # or may have, in a part that was not read


class _Item(msgspec.Struct, omit_defaults=True, gc=False):
    """A message, a part of one, a tool or a call, in any of the APIs.

    It drops what templates leave out, such as `type`, `cache_control` and ids.
    """

    role: str | None = None
    type: str | None = None
    id: str | None = None
    name: str | None = None
    content: "str | list[str | _Item] | None" = None
    output: "str | _Item | list[str | _Item] | None" = None
    text: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    summary: "list[_Item] | None" = None
    tool_calls: "list[_Item] | None" = None
    tools: "list[_Item] | None" = None
    function: "_Item | None" = None
    description: str | None = None
    parameters: Any = None
    input_schema: Any = None
    format: Any = None
    arguments: Any = None
    input: Any = None
    # MEDIA_FIELDS, which are never decoded. Afterwards the first holds the marks of all.
    source: Raw = _ABSENT
    image_url: Raw = _ABSENT
    audio_url: Raw = _ABSENT
    video_url: Raw = _ABSENT
    input_audio: Raw = _ABSENT
    image_embeds: Raw = _ABSENT
    audio_embeds: Raw = _ABSENT
    video_embeds: Raw = _ABSENT
    file: Raw = _ABSENT
    file_data: Raw = _ABSENT
    file_url: Raw = _ABSENT
    uuid: Raw = _ABSENT

    def __post_init__(self) -> None:
        if any(_media_of(self)):
            given = dict(zip(MEDIA_FIELDS, _media_of(self), strict=True))
            for name in MEDIA_FIELDS:
                setattr(self, name, _ABSENT)
            self.source = Raw(_medium_in(given)) or _ABSENT
        if kind := self.type:
            # On /v1/responses, a model's turn may be nothing but its reasoning and its calls.
            if kind == "reasoning" or kind.endswith("_call"):
                self.role = "assistant"
            elif kind == "tool_use" and not self.id:
                self.source = Raw(_MAY_DIFFER)
        content = self.content
        self.content = (_as_text(content) if isinstance(content, list) else content) or None
        self.tool_calls = self.tool_calls or None
        self.type = self.id = None


MEDIA_FIELDS = _Item.__struct_fields__[_Item.__struct_fields__.index("source") :]

_media_of = operator.attrgetter(*MEDIA_FIELDS)
_decode_items = msgspec.json.Decoder(str | _Item | list[str | _Item] | None).decode
_decode_list = msgspec.json.Decoder(list[Raw]).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder(order="deterministic").encode
_MALFORMED = (ValueError, msgspec.DecodeError, RecursionError)


def read_prompt(fields: Mapping[str, Raw], is_crowded: bool) -> Prompt:
    """A crowded body has too many elements to look at. What is malformed counts as plain text."""
    reader = _Reader(0 if is_crowded else MAX_RESPELT_BYTES)
    for name in sorted(PROMPT_FIELDS.intersection(fields), key=_IN_ORDER.index):
        # A chat's documents are any JSON for its template, and a ranking's may be pictures.
        is_json = name in _ANY_JSON or (name == "documents" and "messages" in fields)
        reader.read(name, fields[name], is_json)
    return reader.prompt()


def is_list(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("[")


def is_object(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("{")


class _Reader:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._pieces: list[bytes] = []
        self._first_message: int | None = None  # among the pieces
        self._ids = self._bytes_of_ids = 0
        self._has_unread = False

    def read(self, name: str, raw: Raw, is_json: bool) -> None:
        if _IDS.match(memoryview(raw)):
            self._pieces.append(ids := bytes(raw).translate(None, b" \t\r\n"))
            self._ids += ids.count(b",") + 1
            self._bytes_of_ids += len(ids)
        elif name in _CONVERSATIONS:
            self._first_message = len(self._pieces)
            self._pieces += map(self._respell, self._messages_in(raw))
        elif name in _MEDIA_LISTS:
            self._pieces += (
                _medium_in({"source": each}) + _mark_names(bytes(each))
                for each in self._elements(raw)
            )
        else:
            self._pieces.append(self._respell(raw, is_item=not is_json))

    def prompt(self) -> Prompt:
        pieces = self._pieces
        size, marks = sum(map(len, pieces)) - self._bytes_of_ids, bytearray()
        for piece in pieces:
            if _MEDIUM in piece or _MAY_DIFFER in piece or _NAMED in piece:
                size -= piece.count(_PADDING)
                for mark in (_MEDIUM, _MAY_DIFFER, _NAMED):
                    marks += mark * piece.count(mark)
        tokens = self._ids + size // BYTES_PER_TOKEN + marks.count(_MEDIUM) * MEDIA_TOKENS
        prefixes = hash_prefixes(pieces, *self._turn_ends())
        has_media = _MEDIUM in marks or _NAMED in marks or self._has_unread
        return Prompt(tokens, prefixes, _MAY_DIFFER in marks, _NAMED in marks, has_media)

    def _turn_ends(self) -> tuple[list[int], int]:
        """The index of the piece that ended each turn's prompt, and that of the last answer."""
        if self._first_message is None or self._first_message == len(self._pieces):
            return [], 0
        is_models = [piece.startswith(_BY_THE_MODEL) for piece in self._pieces]
        last = len(is_models) - 1
        asked = range(self._first_message, last)
        ends = [at for at in asked if is_models[at + 1] and not is_models[at]]
        return [*ends, last], next((at for at in reversed(asked) if is_models[at]), 0)

    def _messages_in(self, raw: Raw) -> list[Raw]:
        if memoryview(raw)[0] == ord('"') and len(raw) <= self._budget:  # short for a first message
            return [Raw(_encode({"role": "user", "content": raw}))]
        return self._elements(raw)

    def _elements(self, raw: Raw) -> list[Raw]:
        try:
            elements = _decode_list(raw) if self._budget > 0 and is_list(raw) else [raw]
        except _MALFORMED:
            return [raw]
        return elements if len(elements) <= MAX_ELEMENTS else [raw]

    def _respell(self, raw: Raw, is_item: bool = True, depth: int = MAX_DEPTH) -> bytes:
        self._budget -= _BYTES_OF_A_STEP
        if len(raw) <= _MOST_ESCAPING * self._budget:
            try:
                value = _decode_items(raw) if is_item else msgspec.json.decode(raw)
                text = _encode(_as_text(value) if is_item and isinstance(value, list) else value)
            except _MALFORMED:
                pass
            else:
                self._budget -= len(text)
                return b"" if text in _NOTHING else text
        if depth and self._budget > 0 and (is_list(raw) or is_object(raw)):
            try:
                return self._respell_parts(raw, depth - 1)
            except _MALFORMED:
                pass
        self._has_unread = True
        return (unread := bytes(raw)) + _mark_names(unread)

    def _respell_parts(self, raw: Raw, depth: int) -> bytes:
        """Of what is too large to decode at once, or has an unusual shape somewhere."""
        medium = b""
        if is_list(raw):
            parts = _decode_list(raw)
        else:
            fields = _decode_object(raw)
            medium = _medium_in({name: fields.pop(name) for name in MEDIA_FIELDS if name in fields})
            parts = list(fields.values())
        if len(parts) > MAX_ELEMENTS:
            raise ValueError
        return medium + b"".join([self._respell(each, depth=depth) for each in parts])


def _medium_in(fields: Mapping[str, Raw]) -> bytes:
    """What stands for a medium: its hash, padded to weigh in a prefix as its tokens would."""
    given = {name: memoryview(raw) for name, raw in fields.items() if raw and raw != _NULL}
    name = given.pop("uuid", None)
    marks = _NAMED + xxhash.xxh3_64_hexdigest(name).encode() if name else b""
    if not given:
        return marks
    state = xxhash.xxh3_64()
    for data in given.values():
        state.update(data)
    is_linked = any(_LINK.search(data[:_LINK_BYTES]) for data in given.values())
    padding = min(sum(map(len, given.values())), MEDIA_TOKENS * BYTES_PER_TOKEN)
    marks += _MEDIUM + _MAY_DIFFER * is_linked
    return marks + state.hexdigest().encode() + _PADDING * padding


def _mark_names(unread: bytes) -> bytes:
    # The pattern stops at every quote, which is slow in a long list of messages.
    may_match = b'uuid"' in unread or b"\\u00" in unread
    return _NAMED if may_match and _UUID.search(unread) else b""


def _as_text(parts: list[str | _Item]) -> str | list[str | _Item]:
    """A text part counts as its text, and so does a list of just one."""
    plain = [
        part if isinstance(part, str) or part.text is None or part.source else part.text
        for part in parts
    ]
    kept = [
        part for part in plain if not (isinstance(part, str) and part.startswith(_BILLING_BLOCK))
    ]
    return kept[0] if len(kept) == 1 and isinstance(kept[0], str) else kept
