"""Lets the web pages of --allowed-origins call some routes."""

from collections.abc import Awaitable, Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.protocol import headers


class Cors:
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
