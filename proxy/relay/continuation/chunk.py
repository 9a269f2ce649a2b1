"""One parsed event of a completion with one choice."""

import msgspec

from proxy.core.aliases import Json
from proxy.protocol.errors import Failure, Fault

REASONING_FIELDS = ("reasoning", "reasoning_content")
TEXT_FIELDS = (*REASONING_FIELDS, "content", "text")

_KNOWN_FIELDS = frozenset(("role", "tool_calls", *TEXT_FIELDS))
_HEAD_FIELDS = ("id", "object", "created", "model")

_decode_object = msgspec.json.Decoder(Json).decode


class Chunk:
    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.choice: Json = (fields.get("choices") or [{}])[0]
        delta = self.choice.get("delta") or {}
        # Where the text is: in a chat's delta, or in the choice itself.
        self.said: Json = delta or self.choice
        self.ids: list[int] | None = self.choice.get("token_ids")
        self.text_fields = list(filter(self.said.get, TEXT_FIELDS))
        self.calls: list[Json] = delta.get("tool_calls") or []
        # Anything else, which a new engine could not pick up halfway.
        others = delta.keys() - _KNOWN_FIELDS
        self.is_unknown = any(map(delta.get, others)) or "choices" not in fields
        self.says_more_than_text = self.is_unknown or bool(self.calls)

    @classmethod
    def parse(cls, data: bytes) -> "Chunk":
        try:
            chunk = cls(_decode_object(data))
            chunk.text.encode()
            for call in chunk.calls:
                "".join(function_of(call))
        except (msgspec.DecodeError, RecursionError, LookupError, TypeError, AttributeError):
            raise Failure(Fault.ERROR, 502, "the engine sent a malformed event") from None
        return chunk

    @property
    def head(self) -> Json:
        return {name: self.fields[name] for name in _HEAD_FIELDS if name in self.fields}

    @property
    def text(self) -> str:
        return "".join(map(self.said.__getitem__, self.text_fields))

    @property
    def is_finish(self) -> bool:
        return bool(self.choice.get("finish_reason"))

    @property
    def is_only_a_role(self) -> bool:
        has_more = self.text_fields or self.says_more_than_text or self.ids or self.is_finish
        return bool(self.said.get("role")) and not has_more

    def unfinish(self, count: int) -> None:
        """Takes away its finish, and the last `count` characters of its text."""
        self.choice |= {"finish_reason": None, "stop_reason": None}
        for field in reversed(self.text_fields):
            text = self.said[field]
            self.said[field], count = text[: max(0, len(text) - count)], max(0, count - len(text))
        self.text_fields = list(filter(self.said.get, TEXT_FIELDS))

    def hide(self, field: str) -> None:
        for part in (self.fields, self.choice):
            if part.get(field) is not None:
                part[field] = None

    def encode(self) -> bytes:
        return msgspec.json.encode(self.fields)


def function_of(call: Json) -> tuple[str, str]:
    """The name and the arguments in a piece of a tool call."""
    function = call.get("function") or {}
    return function.get("name") or "", function.get("arguments") or ""
