"""What a replay needs to know of a request, for its log line. It has no text of the prompt."""

import bisect

import msgspec

from proxy.config.tenants import Tenant
from proxy.core.placement import Targets
from proxy.protocol.request import Request

MIN_PREFIX_BYTES = 512  # a shorter text could be guessed from its hash


class Terms(msgspec.Struct, omit_defaults=True, rename="kebab"):
    """Those of a tenant's settings that bear on its wait, under their names in the config."""

    priority: int = 0
    share: float = 1
    max_inflight: int | None = None
    queue_timeout: float | None = None

    @classmethod
    def of(cls, tenant: Tenant) -> "Terms":
        return cls(tenant.priority, tenant.share, tenant.max_inflight, tenant.queue_timeout)


class Shape(msgspec.Struct, omit_defaults=True):
    model: str  # the base model
    tokens: int
    bytes: int
    cached: int = 0
    hashes: list[str] = []  # of prefixes
    lengths: list[int] = []  # of those, in bytes
    last_turn: int = 0  # the length of the one that was the turn before
    answered: int = 0  # that with its answer
    sequences: int = 1
    priority: int = 0
    targets: Targets | None = None  # unless they are the fleet's
    terms: Terms | None = None
    is_judged: bool = True  # as in its Trace
    ranks: tuple[int | None, int | None] | None = None  # of its prefiller and its decoder

    @classmethod
    def of(cls, request: Request, model: str, tokens: int, cached: int) -> "Shape":
        body, prefixes = request.body, request.body.prompt.prefixes
        first = bisect.bisect_left(prefixes.lengths, MIN_PREFIX_BYTES)
        return cls(
            model,
            tokens or body.prompt.tokens,
            prefixes.length,
            cached,
            body.prefix_hashes[first:],
            prefixes.lengths[first:],
            prefixes.lengths[prefixes.last_turn - 1] if prefixes.last_turn else 0,
            prefixes.answered,
            request.route.count_sequences(body),
            request.hints.priority,
        )
