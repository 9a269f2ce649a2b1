import secrets

from proxy.connectors.base import Connector, Legs, Params
from proxy.core.placement import Charge
from proxy.protocol.body import Body
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Obstacle

MAX_LOGPROBS = 128  # more do not fit a transfer's buffer, and raise in the prefiller's scheduler
_OF_THE_PROMPT = ("return_hidden_states", "return_routed_experts")  # which stay on the prefiller


class Sglang(Connector):
    """Both engines get the same body at once, and meet in a room of the bootstrap server."""

    engine_connectors = ("SGLang",)
    bootstrap_path = "/route"
    decoders_can_prefill = can_change_roles = False
    streams_chat_ids = False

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
        theirs = ("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank")
        return request.body.changed(without=theirs).changed(**params)

    def release_body(self, params: Params) -> None:
        """A prefiller answers only once the decoder has its KV, so it never holds any after."""

    def _obstacles(self, request: Request) -> list[Obstacle | None]:
        route, body = request.route, request.body
        found = [route.obstacle(body, batches=True)]
        if route.path == "/v1/messages":  # older releases drop the bootstrap fields there
            found.append(Obstacle("/v1/messages on SGLang"))
        found += [Obstacle(f"`{name}`") for name in _OF_THE_PROMPT if body.is_on(name)]
        if max(body.get(name, 0, int) for name in ("logprobs", "top_logprobs")) > MAX_LOGPROBS:
            found.append(Obstacle(f"over {MAX_LOGPROBS} logprobs of a token"))
        return found


def _room_on(prefiller: Charge) -> int:
    """A decoder looks for the rank that is the room modulo their number, and fails on another."""
    room = secrets.randbits(62)
    return room if prefiller.rank is None else room - room % prefiller.ranks + prefiller.rank
