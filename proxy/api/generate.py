"""POST /generate, which the engines see as a completion."""

from proxy.api.inference import AnswerFor, Inference, Parts
from proxy.fleet.models import ContextLengths
from proxy.protocol.order import Order
from proxy.protocol.request import Request
from proxy.protocol.routes import COMPLETIONS
from proxy.relay.continuation.generate import TokenAnswer


class TokenInference(Inference):
    def __init__(self, parts: Parts, contexts: ContextLengths) -> None:
        super().__init__(COMPLETIONS, parts)
        self._contexts = contexts

    async def _prepare(self, request: Request) -> tuple[Request, AnswerFor]:
        order = Order.read(request.body)
        limit = order.stop_conditions.max_tokens
        if limit is None:
            # A completion cannot go without a limit: absent or null, it is 16.
            context = await self._contexts.of(order.model, request.headers)
            limit = max(1, context - len(order.token_ids))
        completion = request.with_body(order.completion(request.body, limit))
        # Not the order itself, whose ids take much memory.
        hidden_ids, continuation = order.hidden_ids, self._relay.config.continuation
        return completion, lambda each: TokenAnswer(each, hidden_ids, continuation)
