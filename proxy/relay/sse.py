"""Server-sent events: cutting a byte stream at their ends, and telling their kinds apart."""

import enum
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from proxy.relay.body import decode_or
from proxy.relay.failure import Failure, Fault

MAX_EVENT_BYTES = 64 * 1024**2
DONE_EVENT = b"data: [DONE]\n\n"

_EVENT_END = re.compile(rb"\n\r?\n")


class Framer:
    """Holds back the event that is still arriving."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Returns the events that `data` completes."""
        if not self._partial and data.endswith(b"\n\n"):
            return data
        search_from = max(0, len(self._partial) - 2)
        self._partial += data
        end = max(
            (found.end() for found in _EVENT_END.finditer(self._partial, search_from)), default=0
        )
        events = bytes(self._partial[:end])
        del self._partial[:end]
        if len(self._partial) > MAX_EVENT_BYTES:
            raise Failure.own(Fault.ERROR, 502, "the engine sent an event that is too large")
        return events


def split_events(events: bytes) -> Iterator[bytes]:
    start = 0
    for found in _EVENT_END.finditer(events):
        yield events[start : found.end()]
        start = found.end()


def data_of(event: bytes) -> bytes:
    lines = event.splitlines()
    return b"\n".join(line[5:].strip() for line in lines if line.startswith(b"data:"))


def event_of(data: bytes) -> bytes:
    return b"data: %s\n\n" % b" ".join(data.splitlines())


class Kind(enum.Enum):
    PREAMBLE = "a comment or a role, which an engine sends before it knows that it can answer"
    OUTPUT = "part of the answer"
    ERROR = "the engine gave up"
    EVICTED = "a finish that looks normal, although the engine only ran out of room"
    DONE = "the end of the answer"


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None
    stop_reason: Any = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    error: Any = None


def may_be_special(events: bytes) -> bool:
    """False for nearly all events, which then need no parsing."""
    return b"[DONE]" in events or b'"error"' in events or b'"recomputed"' in events


def is_eviction(answer: bytes) -> bool:
    return b'"recomputed"' in answer and kind_of(answer) is Kind.EVICTED


def kind_of(data: bytes) -> Kind:
    if not data:
        return Kind.PREAMBLE
    if data == b"[DONE]":
        return Kind.DONE
    chunk = decode_or(_Chunk(), data, _Chunk)
    if chunk.error:
        return Kind.ERROR
    if any(choice.stop_reason == "recomputed" for choice in chunk.choices):
        return Kind.EVICTED
    if chunk.choices and all(map(_is_only_a_role, chunk.choices)):
        return Kind.PREAMBLE
    return Kind.OUTPUT


def _is_only_a_role(choice: _Choice) -> bool:
    said = [name for name, value in (choice.delta or {}).items() if value]
    return said == ["role"] and not choice.finish_reason
