"""Why an attempt ended without an answer."""

import enum

import httpx

from proxy.relay.reply import Reply, error_reply


class Fault(enum.Enum):
    REJECTED = "the request is at fault, and would fail anywhere"
    NO_BACKEND = "nothing can serve the request"
    SHUTDOWN = "the replica is stopping"
    OVERLOADED = "the engine is well, but has no room"
    ERROR = "the engine answered with an error"
    DISCONNECTED = "the connection did not open, or broke"
    STALLED = "the engine went silent"


_FINAL = (Fault.REJECTED, Fault.NO_BACKEND, Fault.SHUTDOWN)


class Failure(Exception):
    def __init__(self, fault: Fault, cause: str, reply: Reply) -> None:
        self.fault = fault
        self.cause = cause  # for the log, so never an engine's text, which may quote the prompt
        self.reply = reply  # for the client, if this attempt was the last

    @property
    def can_retry(self) -> bool:
        return self.fault not in _FINAL

    @classmethod
    def own(cls, fault: Fault, status: int, cause: str) -> "Failure":
        return cls(fault, cause, error_reply(status, cause))

    @classmethod
    def of_engine(cls, reply: Reply, cause: str | None = None) -> "Failure":
        cause = cause or f"status {reply.status}"
        if reply.status in (429, 503):
            return cls(Fault.OVERLOADED, cause, reply)
        if 400 <= reply.status < 500:
            return cls(Fault.REJECTED, cause, reply)
        if reply.status >= 500:
            return cls(Fault.ERROR, cause, reply)
        return cls.own(Fault.ERROR, 502, f"the engine answered with {cause}")

    @classmethod
    def of_transport(cls, error: httpx.TransportError) -> "Failure":
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            reply = error_reply(503, "no engine could be reached")
            return cls(Fault.DISCONNECTED, f"cannot connect: {error}", reply)
        reply = error_reply(502, "the connection to the engine broke")
        return cls(Fault.DISCONNECTED, f"connection broke: {error}", reply)
