from proxy.relay.dialects.base import Dialect, Legs
from proxy.relay.request import Request
from proxy.scheduler.placement import Charge


class Nixl(Dialect):
    """The prefiller answers with parameters, by which the decoder then pulls the KV.

    With a shared store, the answer has none.
    """

    async def handshake(self, legs: Legs, request: Request, prefiller: Charge) -> None:
        params = await legs.prefill(self._one_token_body(request), request.headers)
        await legs.decode(params)
