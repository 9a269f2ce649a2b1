"""What came of one attempt at a request. Retrying, learning, billing and logging read it."""

import time
from typing import Any

import msgspec

from proxy.core.placement import Charge
from proxy.protocol.errors import Failure
from proxy.protocol.request import Request

_ROUTES = {"decode": "decoder", "prefill": "prefiller", "mixed": "mixed"}


class Handoff(msgspec.Struct, frozen=True):
    """A finished prefill whose parameters no decoder has seen. They work only once."""

    request: Request
    params: dict[str, Any]
    expires: float
    prompt_ids: bytes = b""  # as the prefiller read the prompt: a list in JSON


class Attempt(msgspec.Struct, frozen=True):
    """Its times are those of `time.monotonic`, and 0 for what has not happened."""

    began_at: float
    prefiller: Charge | None = None
    decoder: Charge | None = None  # None if it never left the queue
    route_reason: str = ""
    placed_at: float = 0
    prefilled_at: float = 0
    decoder_awaited_at: float = 0  # from then on, nothing else was missing for the first token
    decode_sent_at: float = 0
    first_token_at: float = 0  # of a stream
    ended_at: float = 0
    prompt_tokens: int = 0  # as its prefiller counted them
    cached_tokens: int | None = None  # likewise
    unseen_seconds: float = 0  # in which a decoder that was left may have generated in silence
    handoff: Handoff | None = None
    failure: Failure | None = None
    may_refuse_ids: bool = False  # the failure may be due to our own `return_token_ids`

    @property
    def route(self) -> str:
        """Where it was placed: on two backends, or on the one of this role."""
        return "split" if self.prefiller or not self.decoder else _ROUTES[self.decoder.role]

    @property
    def is_degraded(self) -> bool:
        return self.route_reason == "no-prefiller"

    @property
    def backends(self) -> tuple[str, str]:
        """The addresses of its prefiller and its decoder, each of which may be empty."""
        prefiller, decoder = self.prefiller, self.decoder
        return prefiller.backend if prefiller else "", decoder.backend if decoder else ""

    @property
    def failed_backend(self) -> str:
        prefiller, decoder = self.backends
        return prefiller if self.failure and self.failure.is_prefillers else decoder

    @property
    def seconds(self) -> tuple[float, float, float]:
        """In the queue, in the prefill, and waiting for the decoder."""
        end = self.first_token_at or self.ended_at or time.monotonic()
        placed, awaited = self.placed_at or end, min(self.decoder_awaited_at or end, end)
        return placed - self.began_at, awaited - placed, end - awaited
