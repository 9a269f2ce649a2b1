"""The proxy's own error replies."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.config.flags import switch
from proxy.protocol.errors import Failure, Reply, error_reply
from proxy.store.endpoint import RedisUnavailable


class AdminError(Exception):
    """Answered as {"error": "text"}, which is what callers of vllm-ascend's proxy expect."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


# Any other is a crash, which Starlette raises again after its reply, so that it is logged.
EXPECTED = (RedisUnavailable, AdminError, Failure, HTTPException)


async def on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RedisUnavailable):
        error = AdminError(503, "this is kept in Redis, which is unavailable")
    if isinstance(error, AdminError):
        headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
        return JSONResponse({"error": str(error)}, error.status, headers.get(error.status))
    if isinstance(error, Failure):
        return _response_of(error.reply)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return _response_of(error_reply(error.status_code, message), error.headers)
    return _response_of(error_reply(500, "the proxy failed; its log has the cause"))


def _response_of(reply: Reply, headers: Mapping[str, str] | None = None) -> Response:
    response = Response(reply.body, reply.status, headers)
    response.raw_headers += reply.headers
    return response


def is_on(request: Request, name: str, default: bool = False) -> bool:
    """Reads a parameter such as ?engines=false. Its name alone turns it on."""
    given = request.query_params.get(name)
    try:
        return default if given is None else switch(given or "true")
    except ValueError as problem:
        raise AdminError(400, f"{name}: {problem}") from None
