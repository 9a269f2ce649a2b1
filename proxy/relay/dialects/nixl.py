from proxy.relay.dialects.base import Dialect, Prefill
from proxy.relay.request import Request
from proxy.scheduler.placement import Charge


class Nixl(Dialect):
    """The prefiller answers with parameters, by which the decoder then pulls the KV.

    With a shared store, the answer has none.
    """

    async def prefill(self, request: Request, prefiller: Charge) -> Prefill:
        return Prefill(self._one_token_body(request), request.headers)
