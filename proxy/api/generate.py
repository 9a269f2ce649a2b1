"""POST /generate, which the engines see as a completion."""

import asyncio
import operator
import time

import httpx

from proxy.api.inference import AnswerFor, Inference, Parts
from proxy.api.models import reply_of
from proxy.core.aliases import Headers
from proxy.core.backend import Backend
from proxy.fleet.cards import Card, read_cards
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.order import Order
from proxy.protocol.request import Request
from proxy.protocol.routes import COMPLETIONS
from proxy.relay.continuation.generate import TokenAnswer
from proxy.store.view import View

# An engine can come back with another length at the same address.
FRESH_SECONDS = 30
# After an engine's silence. The requests that queued up meanwhile do not each wait for it again.
RETRY_SECONDS = 1

# What a record says of its engine's cards. Its other fields change without them.
_listing_of = operator.attrgetter("address", "incarnation", "models", "context")


class ContextLengths:
    """How many tokens the fleet's models take, by the engines' own model cards."""

    def __init__(self, view: View, client: httpx.AsyncClient) -> None:
        self._view = view
        self._client = client
        self._asking = asyncio.Lock()
        self._asked: list[Backend] = []
        self._cards: dict[str, list[Card]] = {}  # by address
        self._expires = 0.0

    async def of(self, model: str | None, headers: Headers) -> int:
        """The shortest among its engines, since any of them may get the request."""
        async with self._asking:
            await self._refresh(headers)
        its_own = [each for each in self._asked if self._serves(each, model)] or self._asked
        listings = [self._cards[each.address] for each in its_own if each.address in self._cards]
        if not listings:
            raise Failure(Fault.NO_BACKEND, 503, "no decode backend is available")
        lengths = [card.max_model_len for cards in listings for card in cards if card.max_model_len]
        if not lengths:
            message = "set stop_conditions.max_tokens: the engines do not list a max_model_len"
            raise Failure(Fault.REJECTED, 400, message)
        return min(lengths)

    def _serves(self, engine: Backend, model: str | None) -> bool:
        """Probes know no models of an engine that wants the client's key."""
        cards = self._cards.get(engine.address, ())
        return model in engine.models or any(card.id == model for card in cards)

    async def _refresh(self, headers: Headers) -> None:
        # Sleeping engines list their models too, and the request is to wait for them.
        engines = [
            each
            for each in self._view.backends.values()
            if each.role != "prefill" and each.health == "up"
        ]
        is_same = list(map(_listing_of, engines)) == list(map(_listing_of, self._asked))
        if not engines or (is_same and time.monotonic() < self._expires):
            return
        answers = await asyncio.gather(
            *(
                read_cards(self._client, each, self._view.config.probe_timeout, headers)
                for each in engines
            )
        )
        refusals = [answer.refusal for answer in answers if answer.refusal]
        if refusals and not any(answer.cards for answer in answers):
            raise Failure.of_engine(reply_of(refusals[0]))  # of this client, so it is not kept
        before, self._asked, self._cards = self._cards, engines, {}
        for engine, (cards, _) in zip(engines, answers, strict=True):
            if (latest := before.get(engine.address) if cards is None else cards) is not None:
                self._cards[engine.address] = latest
        known = {card.id for cards in self._cards.values() for card in cards}
        is_whole = known and all(known.issuperset(each.models) for each in engines)
        self._expires = time.monotonic() + (FRESH_SECONDS if is_whole else RETRY_SECONDS)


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
        completion = request._replace(body=order.completion(request.body, limit))
        # Not the order itself, whose ids take much memory.
        hidden_ids, continuation = order.hidden_ids, self._relay.config.continuation
        return completion, lambda each: TokenAnswer(each, hidden_ids, continuation)
