"""A client for RL rollouts; see docs/rollouts.md. `proxy.rollout.manager` runs engines on Ray."""

from proxy.rollout.extras import needing_extra

with needing_extra("rollout"):
    from proxy.rollout.blocking import RolloutClient
    from proxy.rollout.client import AsyncRolloutClient
    from proxy.rollout.errors import RolloutError
    from proxy.rollout.results import Rollout, Turn

__all__ = ["AsyncRolloutClient", "Rollout", "RolloutClient", "RolloutError", "Turn"]
