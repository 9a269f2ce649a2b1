"""A request's JSON body. Only its top level is parsed, so each value travels byte for byte."""

import codecs
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from proxy.relay.failure import Failure, Fault

T = TypeVar("T")

Fields = dict[str, Raw]
TRANSFER_PARAMS = "kv_transfer_params"
MAX_INSPECTED_ELEMENTS = 50_000

_decode_fields = msgspec.json.Decoder(Fields).decode
_UNSET = (b"null", b"false")
# vLLM also takes transfer parameters from these.
_EXTRA_ARGUMENTS = ("vllm_xargs", "sampling_params", "extra_args")


def decode_or(default: T, raw: Raw | bytes | None, shape: Any) -> T:
    """Reads a value as leniently as an engine does. Rejecting it is left to the engine."""
    try:
        return default if raw is None else msgspec.json.decode(raw, type=shape, strict=False)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return default


def is_crowded(raw: Raw) -> bool:
    """Whether it may have so many elements that looking at each would stall other requests."""
    if len(raw) < MAX_INSPECTED_ELEMENTS:
        return False
    data = bytes(raw)
    return sum(map(data.count, (b'",', b"},", b"],"))) > MAX_INSPECTED_ELEMENTS


class Body:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields

    @classmethod
    def parse(cls, data: bytes) -> "Body":
        try:
            return cls(_without_transfer_params(_decode_fields(data.removeprefix(codecs.BOM_UTF8))))
        except RecursionError:
            problem = "is nested too deeply"
        except msgspec.ValidationError:
            problem = "must be a JSON object"
        except msgspec.DecodeError as error:
            problem = f"is not valid JSON: {error}" if data.strip() else "is empty"
        raise Failure(Fault.REJECTED, 400, f"the request body {problem}")

    def get(self, name: str, default: T, shape: Any) -> T:
        return decode_or(default, self.fields.get(name), shape)

    def is_set(self, name: str, besides: bytes = b"null") -> bool:
        raw = self.fields.get(name)
        return raw is not None and memoryview(raw) not in (*_UNSET, besides)

    def changed(self, *, without: tuple[str, ...] = (), **changes: Any) -> "Body":
        fields = self.fields | {
            name: Raw(msgspec.json.encode(new)) for name, new in changes.items()
        }
        for name in without:
            fields.pop(name, None)
        return Body(fields)

    def encode(self) -> bytes:
        return msgspec.json.encode(self.fields)

    def prompts(self, name: str = "prompt") -> list[Raw]:
        """Each prompt in a field that may hold several: a JSON string, or a list of token ids."""
        prompt = self.fields.get(name)
        if prompt is None:
            return []
        start = memoryview(prompt)[:64].tobytes()
        if not start.startswith(b"[") or start[1:].lstrip()[:1].isdigit():
            return [prompt]
        if is_crowded(prompt):
            return [prompt, Raw(b'""')]  # several, whose text is all counted with the first
        items: list[Raw] = decode_or([], prompt, list[Raw])
        return items if items and memoryview(items[0])[0] in b'"[' else [prompt]


def _without_transfer_params(fields: Fields, depth: int = 2) -> Fields:
    """An engine trusts these blindly, and wrong ones kill it."""
    kept = {name: value for name, value in fields.items() if name != TRANSFER_PARAMS}
    for name in _EXTRA_ARGUMENTS if depth else ():
        if name in kept:
            # An object that does not decode fails the request, since an engine might read it.
            inner = _decode_fields(kept[name]) if memoryview(kept[name])[0] == ord("{") else {}
            if (cleaned := _without_transfer_params(inner, depth - 1)) != inner:
                kept[name] = Raw(msgspec.json.encode(cleaned))
    return kept
