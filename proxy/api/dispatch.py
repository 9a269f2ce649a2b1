"""Takes the requests for engines past Starlette's router and its wrappers, to save their CPU."""

from collections.abc import Awaitable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send


class Dispatch:
    """The router has these routes too, and so answers other methods and spellings.

    Of the app's exception handlers, only the one for crashes applies to these endpoints.
    """

    def __init__(self, app: ASGIApp, endpoints: Mapping[str, ASGIApp]) -> None:
        self._app = app
        self._endpoints = endpoints

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        endpoint = self._endpoints.get(scope["path"]) if scope.get("method") == "POST" else None
        return (endpoint or self._app)(scope, receive, send)
