"""The ways in which a simulated request ends badly."""

import contextlib
from collections.abc import Iterator

import msgspec


class EngineError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        kinds = {404: "NotFoundError", 429: "RateLimitError", 503: "ServiceUnavailableError"}
        self.kind = kinds.get(status, "BadRequestError" if status < 500 else "InternalServerError")
        self.status, self.message, self.param = status, message, param
        self.body = {
            "error": {"message": message, "type": self.kind, "param": param, "code": status}
        }


class Crash(Exception):
    """The engine is to die here."""


class Cut(Exception):
    """The connection is to break here."""


class EndedEarly(Exception):
    """The HTTP answer is to end here, as if it were whole."""


@contextlib.contextmanager
def rejecting_bad_input() -> Iterator[None]:
    try:
        yield
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError, AttributeError) as problem:
        raise EngineError(400, f"invalid request: {problem}") from None
