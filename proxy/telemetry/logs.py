"""Log lines, as text or JSON. Field values are always JSON, so nothing in them can end a line."""

import logging
import re
import time
from typing import Any

import msgspec

# JSON leaves these alone, but terminals and some log readers do not.
_CONTROL = re.compile("[\x7f-\x9f\u2028\u2029]")


def _json(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _timestamp(record: logging.LogRecord) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + (
        f".{int(record.msecs):03d}Z"
    )


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={_json(value)}" for name, value in getattr(record, "fields", {}).items())
        return " ".join((_timestamp(record), record.levelname, super().format(record), *fields))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _timestamp(record), "level": record.levelname}
        return _json(line | {"message": super().format(record)} | getattr(record, "fields", {}))


def configure_logging(level: str, log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # The level is for our own lines: httpx would otherwise log every probe.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("proxy").setLevel(level)
