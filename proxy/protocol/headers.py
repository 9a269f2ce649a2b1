"""Which headers cross the proxy."""

from proxy.core.aliases import Headers

RANK = b"x-data-parallel-rank"

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length x-request-id".split()
)
# The relay scans the answer's bytes, so it must not be compressed.
_NOT_TO_ENGINES = _HOP_BY_HOP | {b"host", b"expect", b"content-type", b"accept-encoding"}
# SGLang can be set to take these over the fields that pair the legs and keep tenants apart.
_NOT_TO_ENGINES |= {
    b"x-override-" + name
    for name in b"rid priority bootstrap-host bootstrap-port bootstrap-room conversation-id "
    b"disagg-prefill-dp-rank".split()
}
_NOT_TO_CLIENTS = _HOP_BY_HOP | frozenset(
    b"date server cache-control x-accel-buffering x-prefill-backend x-decode-backend "
    # It is for --allowed-origins to say which pages may read an answer. vLLM lets all.
    b"access-control-allow-origin access-control-allow-credentials "
    b"access-control-expose-headers".split()
)


def for_engine(from_client: Headers) -> Headers:
    return _without(from_client, _NOT_TO_ENGINES)


def for_client(from_engine: Headers) -> Headers:
    return _without(from_engine, _NOT_TO_CLIENTS)


def find(headers: Headers, name: bytes) -> bytes:
    for key, value in headers:
        if key == name:
            return value
    return b""


def _without(headers: Headers, names: frozenset[bytes]) -> Headers:
    if named := find(headers, b"connection"):
        names = names.union(name.strip() for name in named.lower().split(b","))
    return [header for header in headers if header[0] not in names]
