"""Log lines, as text or JSON. Field values are always JSON, so nothing in them can end a line."""

import asyncio
import contextlib
import functools
import logging
import re
import select
import time
from typing import TextIO

import msgspec

# JSON leaves these alone, but terminals and some log readers do not.
_CONTROL = re.compile("[\x7f-\x9f\u2028\u2029]")

_encoder = msgspec.json.Encoder()


def _escaped(line: bytes) -> str:
    text = line.decode()
    if text.isascii() and "\x7f" not in text:
        return text
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


@functools.lru_cache(maxsize=1)
def _second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _timestamp(record: logging.LogRecord) -> str:
    return f"{_second(int(record.created))}.{int(record.msecs):03d}Z"


@functools.lru_cache(maxsize=64)
def _template(*names: str) -> bytes:
    return "".join(f" {name}=%s" for name in names).encode()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        values = _template(*fields) % tuple(_encoder.encode_lines(fields.values()).splitlines())
        return f"{_timestamp(record)} {record.levelname} {super().format(record)}{_escaped(values)}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _timestamp(record), "level": record.levelname}
        line |= {"message": super().format(record)} | getattr(record, "fields", {})
        return _escaped(_encoder.encode(line))


class BatchingHandler(logging.StreamHandler[TextIO]):
    """The ordinary lines of one iteration of an event loop share a write."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._size = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"
            size = len(line.encode(errors="replace"))
            # Workers share a pipe, in which a larger write may be torn by another's.
            if self._size + size > select.PIPE_BUF:
                self.flush()
            self._lines.append(line)
            self._size += size
            loop = asyncio._get_running_loop()
            if not loop or record.levelno > logging.INFO:
                self.flush()
            elif len(self._lines) == 1:
                loop.call_soon(self.flush)
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        lines, self._lines, self._size = self._lines, [], 0
        with contextlib.suppress(OSError, ValueError):  # a full disk must not fail requests
            self.stream.write("".join(lines))
            self.stream.flush()


def configure_logging(level: str, log_format: str = "text") -> None:
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = BatchingHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # The level is for our own lines: httpx would otherwise log every probe.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("proxy").setLevel(level)


def hide_cancellations() -> None:
    """uvicorn reports a request that it has cut off at shutdown as a crash."""
    logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
