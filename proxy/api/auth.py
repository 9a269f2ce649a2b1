"""Who may call what, and which key goes on to the engines."""

import hashlib
import hmac
import ipaddress
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.api.errors import AdminError
from proxy.config.settings import Settings
from proxy.config.tenants import DEFAULT_TENANT, Tenant, hash_of
from proxy.core.aliases import Headers
from proxy.protocol import headers
from proxy.protocol.errors import Failure, Fault
from proxy.store.view import View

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
        digest = hashlib.sha256(_key_in(header, value)).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        return any(matches)


class Auth:
    def __init__(self, settings: Settings, view: View) -> None:
        self._settings = settings
        self._view = view
        self._tenant_header = (settings.tenant_header or "").encode()
        self._api_keys = Keys(settings.api_key)
        self._admin_key = Keys([settings.admin_key])
        self._status_key = Keys([settings.status_key])
        self._own_keys = Keys([*settings.api_key, settings.admin_key, settings.status_key])

    def check_inference(self, from_client: Headers) -> Tenant | None:
        """Returns the caller's tenant, if the fleet has tenants."""
        config = self._view.config
        for name, value in from_client if config.tenants else ():
            if name in _KEY_HEADERS and (tenant := self._owner_of(name, value)):
                if tenant.name != DEFAULT_TENANT:
                    return tenant
                break
        else:
            if self._view.requires_key and not self._api_keys.accept(from_client):
                raise self._refusal(from_client)
        named = self._tenant_header and headers.find(from_client, self._tenant_header)
        return config.tenant_named(named.decode(errors="replace"))

    def _refusal(self, from_client: Headers) -> Failure:
        """No client retries a 401, so a key is called wrong only once the right ones are known."""
        knows_keys = self._view.has_joined and (self._api_keys or self._view.applied.version)
        if not knows_keys and any(name in _KEY_HEADERS for name, _ in from_client):
            return Failure(Fault.NO_BACKEND, 503, "this replica has not learned the keys yet")
        return Failure(Fault.REJECTED, 401, "send Authorization: Bearer with an API key")

    def _owner_of(self, header: bytes, value: bytes) -> Tenant | None:
        owners = self._view.config.tenants_by_key
        return owners.get(hash_of(_key_in(header, value))) if owners else None

    def _is_ours(self, header: bytes, value: bytes) -> bool:
        is_flags = self._own_keys and self._own_keys.holds(header, value)
        return bool(is_flags or self._owner_of(header, value))

    def for_engine(self, from_client: Headers) -> Headers:
        """The client's headers, with the key that an engine should see."""
        backend_key = self._settings.backend_api_key
        passed_on = [
            (name, value)
            for name, value in headers.for_engine(from_client)
            if name not in _KEY_HEADERS or not (backend_key or self._is_ours(name, value))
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
        if self._settings.status_open or self._status_key.accept(request.headers.raw):
            return
        if self._status_key and not passes(self.check_admin, request):
            raise AdminError(401, "send Authorization: Bearer with the --status-key")
        self.check_admin(request)

    def check_names(self, request: Request) -> None:
        """For the routes that name models and backends, which are open only on an open fleet."""
        view = self._view
        is_client = not view.requires_key or (
            not view.config.tenants and self._api_keys.accept(request.headers.raw)
        )
        if not is_client or self._settings.untrusted_clients:
            self.check_status(request)


def guarded(check: Callable[[Request], None], *routes: Route) -> list[Route]:
    async def checked(route: Route, request: Request) -> object:
        check(request)
        return await route.endpoint(request)

    return [Route(each.path, partial(checked, each), methods=each.methods) for each in routes]


def passes(check: Callable[[Request], None], request: Request) -> bool:
    try:
        check(request)
    except AdminError:
        return False
    return True


def _key_in(header: bytes, value: bytes) -> bytes:
    if header != b"authorization":
        return value
    scheme, _, token = value.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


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


class Cors:
    """Lets the web pages of --allowed-origins call some routes."""

    def __init__(self, app: ASGIApp, origins: Collection[str], routes: Collection[Route]) -> None:
        self._app = app
        self._routes = routes
        self._for_pages = CORSMiddleware(
            app, origins, allow_methods=("GET", "POST"), allow_headers=("*",), expose_headers=("*",)
        )

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        is_from_page = scope["type"] == "http" and headers.find(scope["headers"], b"origin")
        if is_from_page and any(each.path_regex.match(scope["path"]) for each in self._routes):
            # Without the shortcut, which would write past the middleware.
            return self._for_pages({**scope, "extensions": {}}, receive, send)
        return self._app(scope, receive, send)
