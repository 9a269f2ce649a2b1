import secrets

from proxy.connectors.base import Connector, Legs, Params
from proxy.core.placement import Charge
from proxy.protocol.body import Body
from proxy.protocol.request import Request


class Sglang(Connector):
    """Both engines get the same body at once, and meet in a room of the bootstrap server."""

    engine_connectors = ("SGLang",)
    decoders_can_prefill = False
    streams_chat_ids = False

    def can_split(self, request: Request) -> bool:
        # Its Anthropic route drops the bootstrap fields.
        route = request.route
        return route.path != "/v1/messages" and route.can_split(request.body, batches=True)

    async def handshake(self, legs: Legs, request: Request, prefiller: Charge) -> None:
        host, port = self._settings.bootstrap_of(prefiller.backend)
        count = len(request.body.prompts())
        rooms = [_room_on(prefiller) for _ in range(max(count, 1))]
        params: Params = {
            "bootstrap_host": [host] * count if count > 1 else host,
            "bootstrap_port": [port] * count if count > 1 else port,
            "bootstrap_room": rooms if count > 1 else rooms[0],
        }
        await legs.decode(params, legs.prefill(self.decode_body(request, params), request.headers))

    def decode_body(self, request: Request, params: Params) -> Body:
        # A client's own would send the decoder to any host, or into another request's room.
        theirs = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
        return request.body.changed(without=theirs).changed(**params)

    def release_body(self, params: Params) -> None:
        """A prefiller answers only once the decoder has its KV, so it never holds any after."""


def _room_on(prefiller: Charge) -> int:
    """A decoder looks for the rank that is the room modulo their number, and fails on another."""
    room = secrets.randbits(62)
    return room if prefiller.rank is None else room - room % prefiller.ranks + prefiller.rank
