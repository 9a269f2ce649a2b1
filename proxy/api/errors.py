"""The proxy's own error replies."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from proxy.config.flags import switch
from proxy.protocol.errors import Failure, Reply, error_reply


class AdminError(Exception):
    """Answered as {"error": "text"}, which is what callers of vllm-ascend's proxy expect."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def response_of(reply: Reply) -> Response:
    response = Response(reply.body, reply.status)
    response.raw_headers += reply.headers
    return response


async def on_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    response = response_of(error_reply(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


async def on_admin_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, AdminError)
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
    return JSONResponse({"error": str(error)}, error.status, headers.get(error.status))


async def on_failure(request: Request, error: Exception) -> Response:
    assert isinstance(error, Failure)
    return response_of(error.reply)


async def on_no_redis(request: Request, error: Exception) -> Response:
    refusal = AdminError(503, "this is kept in Redis, which is unavailable")
    return await on_admin_error(request, refusal)


async def on_crash(request: Request, error: Exception) -> Response:
    return response_of(error_reply(500, "the proxy failed; its log has the cause"))


def is_on(request: Request, name: str, default: bool = False) -> bool:
    """Reads a parameter such as ?engines=false. Its name alone turns it on."""
    given = request.query_params.get(name)
    try:
        return default if given is None else switch(given or "true")
    except ValueError as problem:
        raise AdminError(400, f"{name}: {problem}") from None
