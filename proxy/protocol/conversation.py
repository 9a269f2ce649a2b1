"""The messages of a body, and the images and sounds among them. Each is looked for only once."""

import msgspec
from msgspec import Raw

_MEDIA = ("image", "audio", "video", "file", "document")


class _Message(msgspec.Struct):
    content: Raw = Raw(b"null")


class _Part(msgspec.Struct):
    type: str = "text"


_decode_list = msgspec.json.Decoder(list[Raw]).decode
_decode_message = msgspec.json.Decoder(_Message).decode
_decode_part = msgspec.json.Decoder(_Part).decode
_NOT_AS_EXPECTED = (ValueError, msgspec.DecodeError, RecursionError)


class Conversation:
    """What is malformed counts as plain text. Rejecting it is left to the engine."""

    __slots__ = ("_media", "messages", "raw")

    def __init__(self, raw: Raw | None, is_crowded: bool) -> None:
        self.raw = raw
        self._media: list[Raw] | None = None
        try:
            self.messages = _decode_list(raw) if raw and not is_crowded else []
        except _NOT_AS_EXPECTED:
            self.messages = []

    def media(self) -> list[Raw]:
        if self._media is None:
            try:
                contents = [_decode_message(message).content for message in self.messages]
                parts = [part for each in contents if is_list(each) for part in _decode_list(each)]
                self._media = [part for part in parts if _is_media(_decode_part(part).type)]
            except _NOT_AS_EXPECTED:
                self._media = []
        return self._media


def is_list(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("[")


def _is_media(kind: str) -> bool:
    return any(medium in kind for medium in _MEDIA)
