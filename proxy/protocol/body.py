"""A request's JSON body. Only its top level is parsed, so each value travels byte for byte."""

import codecs
import functools
import itertools
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from proxy.protocol.errors import Failure, Fault
from proxy.protocol.prompt import MAX_ELEMENTS, PROMPT_FIELDS, Prompt, is_object, read_prompt

T = TypeVar("T")

Fields = dict[str, Raw]
TRANSFER_PARAMS = "kv_transfer_params"
# Of a body whose elements are looked at. Those in its text count too, as in code or a table.
MAX_BRACKETS, MAX_COMMAS = 100_000, 500_000
MAX_COPIED_BYTES = 32 * 1024
# Decoding takes time and memory for each element, and nobody else is served meanwhile.
MAX_FIELDS = 1000
MAX_OPTION_BYTES = 1024**2

_decode_few_fields = msgspec.json.Decoder(Fields).decode
_encode = msgspec.json.Encoder().encode
_UNSET = (b"null", b"false")
_MAX_SPELLING_BYTES = 16
# What engines take for false, since pydantic does.
_NO = frozenset(("false", "f", "no", "n", "off", "0", "0.0"))
# vLLM also takes transfer parameters from these.
_EXTRA_ARGUMENTS = ("vllm_xargs", "sampling_params", "extra_args")
# Under another value of one of these, an engine finds nothing in its cache.
_SALTS = ("model", "lora_path", "cache_salt", "extra_key", "chat_template", "chat_template_kwargs")
_NOTHING = (b"null", b'""', b"[]", b"{}")
_encode_sorted = msgspec.json.Encoder(order="deterministic").encode


@functools.cache
def _lenient_decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape, strict=False)


def decode_or(default: T, raw: Raw | bytes | None, shape: Any) -> T:
    """Reads a value as leniently as an engine does. Rejecting it is left to the engine."""
    try:
        return default if raw is None else _lenient_decoder(shape).decode(raw)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return default


class _Name(str):
    """A type that the decoder does not know, so that it calls us for each field."""


def _decode_fields(text: Raw | bytes | bytearray | memoryview) -> Fields:
    if len(text) <= MAX_FIELDS * len(b'"":0,'):
        return _decode_few_fields(text)
    names = itertools.count(1)

    def count(_: type, name: str) -> _Name:
        if next(names) > MAX_FIELDS:
            raise Failure(Fault.REJECTED, 400, f"the request has over {MAX_FIELDS} fields")
        return _Name(name)

    fields = msgspec.json.decode(text, type=dict[_Name, Raw], dec_hook=count)
    return {str(name): raw for name, raw in fields.items()}


class Body:
    __slots__ = ("__weakref__", "_prefix_hashes", "_prompt", "fields", "is_crowded")

    def __init__(self, fields: Fields, is_crowded: bool = False) -> None:
        self.fields = fields
        # It may have so many elements that looking at each would stall other requests.
        self.is_crowded = is_crowded
        self._prompt: Prompt | None = None
        self._prefix_hashes: list[str] | None = None

    @classmethod
    def parse(cls, data: bytes | bytearray) -> "Body":
        is_crowded = len(data) > MAX_BRACKETS and _is_crowded(data)
        text = memoryview(data)[3:] if data.startswith(codecs.BOM_UTF8) else data
        try:
            return cls(_without_transfer_params(_decode_fields(text)), is_crowded)
        except RecursionError:
            problem = "is nested too deeply"
        except msgspec.ValidationError:
            problem = "must be a JSON object"
        except msgspec.DecodeError as error:
            is_empty = data.isspace() or not data
            problem = "is empty" if is_empty else f"is not valid JSON: {error}"
        raise Failure(Fault.REJECTED, 400, f"the request body {problem}")

    @property
    def content_type(self) -> bytes:
        return b"application/json"

    @property
    def is_streamed(self) -> bool:
        return self.is_on("stream")

    @property
    def streams_usage(self) -> bool:
        return Body(self.get("stream_options", {}, Fields)).is_on("include_usage")

    @property
    def hides_reasoning(self) -> bool:
        return not self.is_on("include_reasoning", default=True)

    @property
    def prompt(self) -> Prompt:
        if self._prompt is None:
            self._prompt = read_prompt(self.fields, self.is_crowded)
        return self._prompt

    @property
    def prefix_hashes(self) -> list[str]:
        if self._prefix_hashes is None:
            self._prefix_hashes = self.prompt.prefixes.salted(self.salt)
        return self._prefix_hashes

    @property
    def salt(self) -> bytes:
        """All besides the prompt that decides which cached prefixes a request can use."""
        return b"\n".join([self.setting(name) if name in self.fields else b"" for name in _SALTS])

    def setting(self, name: str) -> bytes:
        """An option in one spelling, which is empty if it says nothing."""
        if len(raw := self.fields.get(name, b"")) > MAX_OPTION_BYTES:
            return bytes(raw)  # the log reads it too, when it is too late to refuse the request
        spelling = _encode_sorted(self.get(name, None, Any))
        return b"" if spelling in _NOTHING else spelling

    def get(self, name: str, default: T, shape: Any) -> T:
        """An option's value. A prompt may be far larger, and is read from `fields`."""
        if (raw := self.fields.get(name)) is None:
            return default
        if len(raw) > MAX_OPTION_BYTES:
            raise _too_large(name)
        return decode_or(default, raw, shape)

    def check_sizes(self, names: frozenset[str]) -> None:
        """Refuses now what `get` would refuse later."""
        for name in names.intersection(self.fields):
            if len(self.fields[name]) > MAX_OPTION_BYTES:
                raise _too_large(name)

    def inner(self, name: str) -> "Body":
        """The object in a field, or an empty one."""
        try:
            return Body(_decode_fields(self.fields[name]) if name in self.fields else {})
        except (ValueError, msgspec.DecodeError, RecursionError):
            return Body({})

    def is_set(self, name: str, besides: bytes = b"null") -> bool:
        raw = self.fields.get(name)
        if raw is None or memoryview(raw) in (*_UNSET, besides):
            return False
        if besides == b"null" or len(raw) > _MAX_SPELLING_BYTES:
            return True
        usual = msgspec.json.decode(besides)  # to an engine, 1.0 and "1" are 1 too
        return bool(decode_or(None, raw, type(usual)) != usual)

    def is_on(self, name: str, default: bool = False) -> bool:
        """Of a switch. What is neither yes nor no counts as on, and is left to the engine."""
        if (raw := self.fields.get(name)) is None:
            return default
        value = len(raw) > _MAX_SPELLING_BYTES or decode_or(True, raw, Any)
        return default if value is None else str(value).lower() not in _NO

    def changed(self, *, without: tuple[str, ...] = (), **changes: Any) -> "Body":
        body = self._copy()
        if PROMPT_FIELDS.isdisjoint((*changes, *without)):
            body._prompt = self._prompt
        for name, new in changes.items():
            body.fields[name] = Raw(_encode(new))
        for name in without:
            body.fields.pop(name, None)
        return body

    def count_bytes(self) -> int:
        return sum(map(len, self.fields.values()))

    def encode(self) -> bytes:
        return _encode(self.fields)

    def pieces(self) -> list[bytes | memoryview]:
        """The same as `encode`, in another order, and without a copy of any large value."""
        if max(map(len, self.fields.values()), default=0) <= MAX_COPIED_BYTES:
            return [self.encode()]
        large = {name: raw for name, raw in self.fields.items() if len(raw) > MAX_COPIED_BYTES}
        small = self.changed(without=tuple(large))
        pieces: list[bytes | memoryview] = [small.encode()[:-1]]
        for name, raw in large.items():
            comma = b"," if small.fields or len(pieces) > 1 else b""
            pieces += [b"%s%s:" % (comma, _encode(name)), memoryview(raw)]
        return [*pieces, b"}"]

    def prompts(self, name: str = "prompt") -> list[Raw]:
        """Each prompt in a field that may hold several: a JSON string, or a list of token ids."""
        prompt = self.fields.get(name)
        if prompt is None:
            return []
        start = memoryview(prompt)[:64].tobytes()
        if not start.startswith(b"[") or start[1:].lstrip()[:1].isdigit():
            return [prompt]
        if self.is_crowded and _has_countless_items(bytes(prompt)):
            return [prompt, Raw(b'""')]  # several, whose text is all counted with the first
        items: list[Raw] = decode_or([], prompt, list[Raw])
        return items if items and memoryview(items[0])[0] in b'"[' else [prompt]

    def count_prompts(self, name: str) -> int:
        """Of too many to take apart, it counts the brackets or the quotes."""
        if name not in self.fields:
            return 1
        count = len(self.prompts(name))
        if count > 1 and self.is_crowded:
            listed = bytes(self.fields[name])
            if _has_countless_items(listed):
                return max(count, listed.count(b"[") - 1, listed.count(b'"') // 2)
        return count

    def _copy(self) -> "Body":
        return Body(self.fields.copy(), self.is_crowded)


def _too_large(name: str) -> Failure:
    return Failure(Fault.REJECTED, 400, f"`{name}` is over {MAX_OPTION_BYTES} bytes")


def _is_crowded(data: bytes | bytearray) -> bool:
    commas = data.count(b",")
    has_many = commas > MAX_BRACKETS and data.count(b"{") + data.count(b"[") > MAX_BRACKETS
    return has_many or commas > MAX_COMMAS


def _has_countless_items(prompt: bytes) -> bool:
    """The commas of one long text, or of one list of ids, do not part items."""
    is_one = prompt.count(b'"') == 2 or (prompt.count(b"[") == 2 and b'"' not in prompt)
    ends_with_it = prompt[:-1].rstrip()[-1:] in (b'"', b"]")
    return not (is_one and ends_with_it) and prompt.count(b",") > MAX_ELEMENTS


def _without_transfer_params(fields: Fields, depth: int = 2) -> Fields:
    """An engine trusts these blindly, and wrong ones kill it."""
    kept = fields.copy()
    kept.pop(TRANSFER_PARAMS, None)
    for name in _EXTRA_ARGUMENTS if depth else ():
        if name in kept:
            # An object that does not decode fails the request, since an engine might read it.
            inner = _decode_fields(kept[name]) if is_object(kept[name]) else {}
            if (cleaned := _without_transfer_params(inner, depth - 1)) != inner:
                kept[name] = Raw(msgspec.json.encode(cleaned))
    return kept
