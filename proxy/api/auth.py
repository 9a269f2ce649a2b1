"""Who may call what, and which key goes on to the engines."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import Request

from proxy.api.errors import AdminError
from proxy.config.settings import Settings
from proxy.core.aliases import Headers
from proxy.protocol import headers
from proxy.protocol.errors import Failure, Fault

_KEY_HEADERS = (b"authorization", b"x-api-key")  # Anthropic's clients use the second
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")


class Keys:
    def __init__(self, keys: Iterable[str | None]) -> None:
        # Digests have one length, so that a comparison's time does not tell a key's either.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys if key]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def accept(self, from_client: Headers) -> bool:
        return any(self.holds(name, value) for name, value in from_client if name in _KEY_HEADERS)

    def holds(self, header: bytes, value: bytes) -> bool:
        if header == b"authorization":
            scheme, _, token = value.partition(b" ")
            value = token.strip() if scheme.lower() == b"bearer" else b""
        digest = hashlib.sha256(value).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        return any(matches)


class Auth:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._api_keys = Keys(settings.api_key)
        self._admin_key = Keys([settings.admin_key])
        self._own_keys = Keys([*settings.api_key, settings.admin_key])

    def check_inference(self, from_client: Headers) -> None:
        if self._api_keys and not self._api_keys.accept(from_client):
            raise Failure(Fault.REJECTED, 401, "send Authorization: Bearer with an API key")

    def for_engine(self, from_client: Headers) -> Headers:
        """The client's headers, with the key that an engine should see."""
        backend_key = self._settings.backend_api_key
        passed_on = [
            (name, value)
            for name, value in headers.for_engine(from_client)
            if name not in _KEY_HEADERS
            or not (backend_key or (self._own_keys and self._own_keys.holds(name, value)))
        ]
        if backend_key:
            passed_on.append((b"authorization", f"Bearer {backend_key}".encode()))
        return passed_on

    def check_admin(self, request: Request) -> None:
        if self._admin_key:
            if not self._admin_key.accept(request.headers.raw):
                raise AdminError(401, "send Authorization: Bearer with the --admin-key")
        elif not self._settings.admin_open and not is_direct_and_local(request):
            raise AdminError(
                403,
                "this route answers only direct callers on loopback; "
                "start pd-proxy with --admin-key, or with --admin-open on a trusted network",
            )

    def check_status(self, request: Request) -> None:
        if not self._settings.status_open:
            self.check_admin(request)


def is_direct_and_local(request: Request) -> bool:
    """A proxy on this machine connects from loopback too, and so does a web page in a browser."""
    host = request.headers.get("host", "localhost")
    return (
        request.client is not None
        and _is_loopback(request.client.host)
        and not any(name.startswith(_FORWARDING_HEADERS) for name in request.headers)
        and _names_loopback(host)
        and request.headers.get("origin") in (None, f"http://{host}")
    )


def _names_loopback(authority: str) -> bool:
    try:
        host = urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return False
    return host == "localhost" or _is_loopback(host)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
