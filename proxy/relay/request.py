from typing import NamedTuple

from proxy.aliases import Headers
from proxy.relay.body import Body
from proxy.relay.hints import Hints
from proxy.relay.routes.base import Route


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
