"""The settings that hold for the whole fleet.

A replica's flags only propose them. Redis keeps the ones in force, each heartbeat brings them
back, and code reads that one copy, `View.config`, each time that it needs one.
"""

import msgspec

from proxy.aliases import Json
from proxy.settings import Settings


class FleetConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """Lua reads these names too."""

    policy: str
    base_cost: float
    token_cost: float
    queue_size: int
    prefix_index_size: int
    max_sessions: int
    session_ttl: int  # milliseconds
    pair_by_group: bool
    max_inflight: int | None = None
    max_prefill_inflight: int | None = None

    @classmethod
    def of(cls, settings: Settings) -> "FleetConfig":
        return cls(
            settings.policy,
            settings.prefill_base_cost,
            settings.prefill_token_cost,
            settings.queue_size,
            settings.prefix_index_size,
            settings.max_sessions,
            round(settings.session_ttl * 1000),
            settings.pair_by_group,
            settings.max_inflight,
            settings.max_prefill_inflight,
        )

    def replaced_by(self, stored: str) -> "FleetConfig":
        """A setting that an older release does not store stays as it is here."""
        uncapped = msgspec.structs.replace(self, max_inflight=None, max_prefill_inflight=None)
        fields: Json = msgspec.to_builtins(uncapped) | msgspec.json.decode(stored)
        return msgspec.convert(fields, FleetConfig)

    def share_of(self, replicas: int) -> "FleetConfig":
        """What one replica keeps to while it cannot see the others' requests."""
        caps = {name: getattr(self, name) for name in ("max_inflight", "max_prefill_inflight")}
        shares = {name: max(1, cap // max(1, replicas)) for name, cap in caps.items() if cap}
        return msgspec.structs.replace(self, **shares)
