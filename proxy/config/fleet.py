"""The settings that can change while a fleet runs.

Code reads them from one copy, `View.config`, each time that it needs one. A replica's flags are
only where that copy starts: those in _STORED are kept in Redis, and each heartbeat brings back
the ones in force.
"""

import dataclasses
import functools

import msgspec

from proxy.config.flags import flag, number, one_of, seconds, whole_number
from proxy.core.aliases import Json

POLICIES = ("latency", "cache-aware", "least-load", "least-requests", "round-robin")

# What decides where a request goes, under the names that replicas of every release share.
_STORED = {
    "policy": "policy",
    "prefill_base_cost": "base_cost",
    "prefill_token_cost": "token_cost",
    "queue_size": "queue_size",
    "prefix_index_size": "prefix_index_size",
    "max_sessions": "max_sessions",
    "session_ttl": "session_ttl",  # in milliseconds
    "pair_by_group": "pair_by_group",
    "max_inflight": "max_inflight",
    "max_prefill_inflight": "max_prefill_inflight",
    "local_prefill_tokens": "local_prefill_tokens",
    "require_prefiller": "require_prefiller",
    "first_token_target": "first_token_target",
    "token_target": "token_target",
    "shed": "shed",
}
_CAPS = ("max_inflight", "max_prefill_inflight")


@dataclasses.dataclass(frozen=True)
class FleetConfig:
    policy: str = flag("latency", ", ".join(POLICIES), one_of(*POLICIES))
    first_token_target: float | None = flag(
        None, "seconds to a first token, besides twice the prompt's own prefill", seconds()
    )
    token_target: float | None = flag(None, "seconds for each later token", seconds(0.0001))
    shed: bool = flag(False, "answer 429 to a request that would miss its first-token target")
    pair_by_group: bool = flag(False, "take a prefiller and its decoder from one group")
    local_prefill_tokens: int = flag(
        0, "prompts with fewer tokens go straight to a decoder", whole_number(0)
    )
    max_inflight: int | None = flag(None, "requests per decode or mixed backend", whole_number(1))
    max_prefill_inflight: int | None = flag(None, "prefills per prefiller", whole_number(1))
    queue_size: int = flag(10_000, "requests that may wait for a slot", whole_number(0, 10**6))
    queue_timeout: float = flag(60, "seconds that each may wait", seconds())
    prefix_index_size: int = flag(500_000, "entries in the prefix index", whole_number(100))
    session_ttl: float = flag(3600, "seconds that an unused session is kept", seconds())
    max_sessions: int = flag(500_000, "sessions that are kept", whole_number(2))
    prefill_base_cost: float = flag(120, "load of a prefill, before its tokens", number)
    prefill_token_cost: float = flag(0.0345, "load of each token in a prefill", number)
    require_prefiller: bool = flag(False, "answer 503 rather than let a decoder prefill")

    max_retries: int = flag(3, "attempts per request that give no tokens", whole_number(1, 100))
    max_engine_failures: int = flag(
        3, "engines that may fail under one request before it is given up", whole_number(1, 100)
    )
    continuation: str = flag(
        "always",
        "when to continue an interrupted answer: always, planned or never",
        one_of("always", "planned", "never"),
    )
    retry_delay: float = flag(0.001, "seconds before a retry, doubled each time", seconds(0))
    retry_interval: float | None = flag(None, "fixed seconds before a retry instead", seconds(0))
    prefill_timeout: float = flag(600, "seconds for a prefill", seconds())
    first_token_timeout: float = flag(120, "seconds for a decoder's first token", seconds())
    stall_timeout: float = flag(60, "seconds between two events of a stream", seconds())
    keep_alive: float | None = flag(
        None, "seconds of silence after which a stream gets an SSE comment", seconds(0.1)
    )

    @functools.cached_property
    def stored(self) -> Json:
        """As Redis keeps it. A setting that is not set is left out, since Lua has no null."""
        values = {stored: getattr(self, name) for name, stored in _STORED.items()}
        values["session_ttl"] = round(self.session_ttl * 1000)
        if self.policy == "latency":  # the first release knows no such policy
            values |= {"policy": "cache-aware", "latency": True}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def uses_prefixes(self) -> bool:
        return bool(self.stored["policy"] == "cache-aware")

    def with_stored(self, text: str) -> "FleetConfig":
        """A setting that an older release does not store stays as it is here."""
        optional = (each.name for each in dataclasses.fields(self) if each.default is None)
        stored = dict.fromkeys(optional) | msgspec.json.decode(text)
        values = {name: stored[key] for name, key in _STORED.items() if key in stored}
        values["session_ttl"] /= 1000
        values["policy"] = "latency" if stored.get("latency") else values["policy"]
        return dataclasses.replace(self, **values)

    def share_of(self, replicas: int) -> "FleetConfig":
        """What one replica keeps to while it cannot see the others' requests."""
        caps = {name: cap for name in _CAPS if (cap := getattr(self, name))}
        shares: Json = {name: max(1, cap // max(1, replicas)) for name, cap in caps.items()}
        return dataclasses.replace(self, **shares) if shares else self
