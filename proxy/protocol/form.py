"""A multipart body, as the audio routes take. Its text fields read like those of a JSON body."""

import io
import math
import secrets
import threading
from collections import defaultdict
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from proxy.protocol.body import MAX_FIELDS, MAX_OPTION_BYTES, TRANSFER_PARAMS, Body, Fields
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.prompt import MEDIA_TOKENS, Prompt

_KIND = "multipart/form-data"
_LIMITS = {
    "MAX_FIELDS": MAX_FIELDS,
    "MAX_FIELD_SIZE": MAX_OPTION_BYTES,
    "MAX_MEMORY_FILE_SIZE": math.inf,
}
_BOUNDARY_BYTES = 24


class Upload(NamedTuple):
    head: bytes
    content: bytes


class Form(Body):
    __slots__ = ("_boundary", "_uploads")

    def __init__(self, fields: Fields, uploads: list[Upload], boundary: bytes) -> None:
        super().__init__(fields)
        self._uploads = uploads
        self._boundary = boundary

    @classmethod
    def read(cls, data: bytes | bytearray, content_type: bytes) -> "Form":
        texts: defaultdict[str, list[str]] = defaultdict(list)
        uploads: list[Upload] = []

        def on_field(field: Field) -> None:
            texts[(field.field_name or b"").decode()].append((field.value or b"").decode())

        def on_file(file: File) -> None:
            assert isinstance(file.file_object, io.BytesIO)
            head = b'%s; filename="%s"\r\ncontent-type: %s' % (
                _disposition(file.field_name or b""),
                _quoted(file.file_name or b""),
                (file.content_type or "application/octet-stream").encode("latin-1"),
            )
            uploads.append(Upload(head, file.file_object.getvalue()))

        kind, options = parse_options_header(content_type)
        has_ended = threading.Event()
        try:
            if kind.lower() != _KIND.encode():
                raise ValueError("its Content-Type is another")
            boundary = options.get(b"boundary")
            parser = FormParser(_KIND, on_field, on_file, has_ended.set, boundary, config=_LIMITS)
            parser.write(bytes(data))
            if not has_ended.is_set():
                raise ValueError("it ends early")
        except ValueError as problem:
            message = f"the request body is not a multipart form: {str(problem)[:200]}"
            raise Failure(Fault.REJECTED, 400, message, "a malformed form") from None
        texts.pop(TRANSFER_PARAMS, None)
        if "vllm_xargs" in texts:  # JSON as text, which could hold transfer parameters
            cleaned = (Body.parse(each.encode()).encode() for each in texts["vllm_xargs"])
            texts["vllm_xargs"] = [each.decode() for each in cleaned]
        if len(texts.get("model", ())) > 1:  # the engine might go by another than we do
            raise Failure(Fault.REJECTED, 400, "the form names several models")
        fields = {
            name: msgspec.Raw(msgspec.json.encode(each if len(each) > 1 else each[0]))
            for name, each in texts.items()
        }
        return cls(fields, uploads, secrets.token_hex(_BOUNDARY_BYTES).encode())

    @property
    def content_type(self) -> bytes:
        return b"multipart/form-data; boundary=%s" % self._boundary

    @property
    def prompt(self) -> Prompt:
        text = super().prompt
        return replace(text, tokens=text.tokens + MEDIA_TOKENS * len(self._uploads))

    def pieces(self) -> list[bytes | memoryview]:
        parts = [
            Upload(_disposition(name.encode()), str(text).encode())
            for name, value in msgspec.json.decode(self.encode()).items()
            for text in (value if isinstance(value, list) else [value])
        ]
        pieces: list[bytes | memoryview] = []
        for head, content in parts + self._uploads:
            pieces += [b"--%s\r\n%s\r\n\r\n" % (self._boundary, head), content, b"\r\n"]
        return [*pieces, b"--%s--\r\n" % self._boundary]

    def _copy(self) -> "Form":
        return Form(self.fields.copy(), self._uploads, self._boundary)


def _disposition(name: bytes) -> bytes:
    return b'content-disposition: form-data; name="%s"' % _quoted(name)


def _quoted(name: bytes) -> bytes:
    for character in b'"\\\r\n':
        name = name.replace(bytes([character]), b"%%%02X" % character)
    return name
