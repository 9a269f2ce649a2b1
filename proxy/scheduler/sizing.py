"""How many engines of the usual speed a model's present load needs. docs/latency.md has why."""

import math
import statistics
from collections.abc import Sequence

from proxy.core.placement import Targets
from proxy.scheduler.speeds import Learned

MIN_REQUESTS = 20
WAITING_SHARE = 0.05  # of requests that may wait longer than their target allows
AHEAD_SHARE = 0.5  # of the work that goes before a usual request, since short ones go first
BUSY_SHARE = 0.85  # of an engine that can be used without a lasting queue

_DEVIATIONS = statistics.NormalDist().inv_cdf(1 - WAITING_SHARE)


def prefillers_needed(learned: Learned, targets: Targets) -> int | None:
    traffic = learned.traffic
    if traffic.prefills < MIN_REQUESTS or not learned.prefill:
        return None
    mean = traffic.work / traffic.prefills
    busy = traffic.arrived / learned.seconds * mean  # engines, on average
    if not targets.first_token or not busy:
        return max(1, math.ceil(busy / BUSY_SHARE))
    after_prefill = min(learned.prefill.base + learned.handoff, targets.first_token / 2)
    slack = targets.first_token - after_prefill + mean
    remaining = traffic.work_squared / traffic.work / 2  # of the prefill that one finds under way
    engines, blocked = 0, 1.0
    while True:  # Erlang's B formula, one engine at a time, and from it his C
        engines += 1
        blocked = busy * blocked / (engines + busy * blocked)
        if engines > busy:
            waits = blocked / (1 - busy / engines * (1 - blocked))
            if (
                waits * math.exp(-(engines - AHEAD_SHARE * busy) * slack / remaining)
                <= WAITING_SHARE
            ):
                return engines


def decoders_needed(learned: Learned, targets: Targets, kv_limits: Sequence[int]) -> int | None:
    traffic, curve = learned.traffic, learned.decode
    if traffic.answers < MIN_REQUESTS or not (curve and kv_limits):
        return None
    limit = statistics.median(kv_limits)
    if targets.token and curve.per_load:
        limit = max(limit / 3, min(limit, (targets.token - curve.step) / curve.per_load))
    # Little's law: the load that is there is what arrives, times how long it stays.
    staying = traffic.reserved + traffic.decode_work * curve.pace(limit * BUSY_SHARE)
    load = traffic.arrived / learned.seconds * staying / traffic.answers
    # It is a sum of random arrivals, so it swings the more, the fewer and larger they are.
    variance = load * traffic.decode_squared / (traffic.decode_work or 1)
    peak = load + _DEVIATIONS * math.sqrt(variance)
    return max(1, math.ceil(peak / (limit * BUSY_SHARE)))
