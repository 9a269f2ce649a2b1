"""Lets the web pages of --allowed-origins call some routes."""

from collections.abc import Awaitable, Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.protocol import headers


class Cors:
    def __init__(self, app: ASGIApp, origins: Collection[str], paths: Collection[str]) -> None:
        self._app = app
        self._paths = paths
        self._for_pages = CORSMiddleware(
            app, origins, allow_methods=("GET", "POST"), allow_headers=("*",), expose_headers=("*",)
        )

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("path") in self._paths and headers.find(scope["headers"], b"origin"):
            # Without the shortcut, which would write past the middleware.
            return self._for_pages({**scope, "extensions": {}}, receive, send)
        return self._app(scope, receive, send)
