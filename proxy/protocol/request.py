from typing import NamedTuple

import msgspec

from proxy.core.aliases import Headers
from proxy.core.placement import Leg, Targets
from proxy.protocol.body import Body
from proxy.protocol.routes.base import Route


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
    targets: Targets = Targets()
    tenant: str | None = None
    choices: int = 1  # of the request that this is the first of; see relay/choices.py
    is_later_choice: bool = False


class Request(NamedTuple):
    """What is asked of the engines. A continuation is a new one."""

    route: Route
    query: bytes
    headers: Headers
    body: Body
    # The whole context of a continuation, which the engines must use as it is.
    prompt_ids: list[int] | None = None
    hints: Hints = Hints()

    @property
    def target(self) -> bytes:
        path = self.route.path.encode()
        return b"%s?%s" % (path, self.query) if self.query else path
