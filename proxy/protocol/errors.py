"""Why an attempt ended without an answer, and the reply that says so in OpenAI's shape."""

import enum

import httpx
import msgspec

from proxy.core.aliases import Headers
from proxy.core.placement import Leg

JSON_TYPE = (b"content-type", b"application/json")
RETRY_AFTER_SECONDS = 1


class Reply(msgspec.Struct, frozen=True):
    status: int
    headers: Headers
    body: bytes

    def with_body(self, body: bytes) -> "Reply":
        return Reply(self.status, self.headers, body)


def error_reply(status: int, message: str) -> Reply:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    error = {"message": message, "type": kind, "param": None, "code": status}
    headers = [JSON_TYPE]
    if status in (429, 503):
        headers.append((b"retry-after", b"%d" % RETRY_AFTER_SECONDS))
    if status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return Reply(status, headers, msgspec.json.encode({"error": error}))


class Fault(enum.Enum):
    REJECTED = "the request is at fault, and would fail anywhere"
    REFUSED = "the engine does not know the key, the model or the route; another might"
    NO_BACKEND = "nothing can serve the request"
    NO_ROOM = "the queue is full, or the wait in it was too long"
    PARKED = "the fleet is going to sleep, and the request waits for it to wake"
    SHUTDOWN = "the replica is stopping"
    OVERLOADED = "the engine is well, but has no room"
    EVICTED = "the decoder ran out of room, and ended the answer as if it were whole"
    ABORTED = "somebody told the engine to drop its requests"
    MOVED = "the backend's drain has passed its timeout"
    UNREACHABLE = "the connection did not open"
    ERROR = "the engine answered with an error"
    DISCONNECTED = "the connection broke"
    STALLED = "the engine went silent"


_FINAL = (Fault.REJECTED, Fault.NO_BACKEND, Fault.NO_ROOM, Fault.SHUTDOWN)
_BY_STATUS = dict.fromkeys((401, 403, 404), Fault.REFUSED) | dict.fromkeys(
    (429, 503), Fault.OVERLOADED
)


class Failure(Exception):
    def __init__(self, fault: Fault, status: int, message: str, cause: str | None = None) -> None:
        self.fault = fault
        self.status = status
        self.message = message  # for the client
        # For the log, so never an engine's text, which may quote the prompt.
        self.cause = cause or message
        self.engines_reply: Reply | None = None
        self.headers: Headers = []  # of its reply, in place of the usual Retry-After
        self.is_prefillers = False
        self.is_fleets_fault = fault not in (Fault.REJECTED, Fault.REFUSED)

    @property
    def can_retry(self) -> bool:
        return self.fault not in _FINAL

    @property
    def leg(self) -> Leg:
        return "prefill" if self.is_prefillers else "decode"

    @property
    def reply(self) -> Reply:
        reply = self.engines_reply or error_reply(self.status, self.message)
        return (
            Reply(reply.status, [JSON_TYPE, *self.headers], reply.body) if self.headers else reply
        )

    def of_prefiller(self) -> "Failure":
        self.is_prefillers = True
        return self

    @classmethod
    def of_engine(cls, reply: Reply, cause: str | None = None) -> "Failure":
        cause = cause or f"status {reply.status}"
        if reply.status < 400:
            return cls(Fault.ERROR, 502, f"the engine answered with {cause}")
        fault = Fault.REJECTED if reply.status < 500 else Fault.ERROR
        failure = cls(_BY_STATUS.get(reply.status, fault), reply.status, cause)
        failure.engines_reply = reply
        return failure

    @classmethod
    def of_transport(cls, error: httpx.TransportError) -> "Failure":
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            cause = f"cannot connect: {error}"
            return cls(Fault.UNREACHABLE, 503, "no engine could be reached", cause)
        cause = f"connection broke: {error}"
        return cls(Fault.DISCONNECTED, 502, "the connection to the engine broke", cause)
