"""A whole HTTP answer, and the proxy's own errors in OpenAI's shape."""

from typing import NamedTuple

import msgspec

from proxy.core.aliases import Headers

JSON_TYPE = (b"content-type", b"application/json")
RETRY_AFTER_SECONDS = 1


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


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
