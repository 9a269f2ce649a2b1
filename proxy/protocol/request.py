from typing import Any

import msgspec

from proxy.core.aliases import Headers
from proxy.core.placement import Leg, Targets
from proxy.protocol.body import Body
from proxy.protocol.routes.base import Route

_SHARED = ("model", "cache_salt")


class Hints(msgspec.Struct):
    """Where its client wants a request to go, and how soon. The scheduler has the same fields."""

    pinned: dict[Leg, str] = {}
    wanted: dict[Leg, str] = {}
    wanted_ranks: dict[Leg, int] = {}
    rank: int | None = None
    session: str | None = None
    follows: str | None = None
    reply: str | None = None
    priority: int = 0
    has_own_targets: bool = False  # from its headers
    targets: Targets = Targets()
    tenant: str | None = None
    asked_model: str = ""  # as its client named it, on a route that stores answers
    model: str | None = None  # of the stored response that it follows, whatever an alias says
    unfit: frozenset[str] = frozenset()  # backends that must not get it
    is_later_choice: bool = False  # see relay/choices.py
    repeats_prompt: bool = False  # of an earlier choice, which has paid for it


class Request(msgspec.Struct, frozen=True):
    """What is asked of the engines. A continuation is a new one."""

    route: Route
    query: bytes
    headers: Headers
    body: Body
    # The whole context of a continuation, which the engines must use as it is: a list in JSON.
    prompt_ids: bytes | None = None
    hints: Hints = msgspec.field(default_factory=Hints)

    @property
    def target(self) -> bytes:
        path = self.route.path.encode()
        return b"%s?%s" % (path, self.query) if self.query else path

    def with_body(self, body: Body) -> "Request":
        return msgspec.structs.replace(self, body=body)

    def aside(self, route: Route, **fields: Any) -> "Request":
        """Another request to the same model, with the same key, and in the same cache."""
        shared = {name: raw for name, raw in self.body.fields.items() if name in _SHARED}
        return Request(route, b"", self.headers, Body(shared).changed(**fields))
