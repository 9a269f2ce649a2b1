"""POST /generate, which the engines see as a completion."""

from proxy.api.auth import Auth
from proxy.api.context import ContextLengths
from proxy.api.inference import Inference
from proxy.api.intake import Intake
from proxy.protocol.request import Request
from proxy.protocol.routes.completions import Completions
from proxy.relay.answer import Answer
from proxy.relay.legs import Relay
from proxy.relay.tokens.answer import TokenAnswer
from proxy.relay.tokens.order import Order
from proxy.telemetry.recorder import Recorder


class TokenInference(Inference):
    def __init__(
        self, relay: Relay, auth: Auth, intake: Intake, recorder: Recorder, contexts: ContextLengths
    ) -> None:
        super().__init__(Completions("/v1/completions"), relay, auth, intake, recorder)
        self._contexts = contexts

    async def _answer_for(self, request: Request) -> Answer:
        order = Order.read(request.body)
        limit = order.stop_conditions.max_tokens
        if limit is None:
            # A completion cannot go without a limit: absent or null, it is 16.
            context = await self._contexts.of(order.model, request.headers)
            limit = max(1, context - len(order.token_ids))
        completion = request._replace(body=order.completion(request.body, limit))
        return TokenAnswer(completion, order.hidden_ids, self._relay.config.continuation)
