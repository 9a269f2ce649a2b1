"""Server-sent events: cutting a byte stream at their ends, and reading and writing one."""

from collections.abc import Iterator

from proxy.protocol.errors import Failure, Fault

MAX_EVENT_BYTES = 64 * 1024**2
DONE_EVENT = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"

_CR = ord("\r")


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
        end = max(_ends_in(self._partial, search_from), default=0)
        events = bytes(self._partial[:end])
        del self._partial[:end]
        if len(self._partial) > MAX_EVENT_BYTES:
            raise Failure(Fault.ERROR, 502, "the engine sent an event that is too large")
        return events


def split_events(events: bytes) -> Iterator[bytes]:
    start = 0
    for end in _ends_in(events, 0):
        yield events[start:end]
        start = end


def has_comments(events: bytes) -> bool:
    # Looking for the two bytes at once takes fifty times as long in a prompt's ids.
    start = 0
    while not events.startswith(b":", start):
        if not (start := events.find(b"\n", start) + 1):
            return False
    return True


def split_off_comments(events: bytes) -> tuple[bytes, bytes]:
    """The other events, and those that hold nothing but comments."""
    parts: tuple[list[bytes], list[bytes]] = ([], [])
    for event in split_events(events):
        parts[all(line.startswith(b":") for line in event.splitlines() if line)].append(event)
    return b"".join(parts[False]), b"".join(parts[True])


def _ends_in(data: bytes | bytearray, start: int) -> Iterator[int]:
    while (start := data.find(b"\n", start) + 1) > 0:
        if data.startswith((b"\n", b"\r\n"), start):
            start = data.index(b"\n", start) + 1
            yield start


def data_of(event: bytes) -> bytes:
    if event.startswith(b"data:") and event.find(b"\n") == len(event) - 2 and _CR not in event:
        return event[5:].strip()
    lines = event.splitlines()
    return b"\n".join(line[5:].strip() for line in lines if line.startswith(b"data:"))


def event_of(data: bytes, name: bytes = b"") -> bytes:
    head = b"event: %s\n" % name if name else b""
    return b"%sdata: %s\n\n" % (head, b" ".join(data.splitlines()))


def with_data(event: bytes, data: bytes) -> bytes:
    others = (line for line in event.splitlines() if line and not line.startswith(b"data:"))
    return b"".join(line + b"\n" for line in others) + event_of(data)
