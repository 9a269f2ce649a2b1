"""What the `latency` policy has learned and advises, for /status and /metrics."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from proxy.core import tuning
from proxy.core.aliases import Json
from proxy.core.backend import ROLES, Role
from proxy.fleet.membership import BackendLoad, Snapshot
from proxy.scheduler.scheduler import Scheduler
from proxy.scheduler.sizing import Pool, engines_needed
from proxy.scheduler.traffic import CacheUse, Traffic, longest_tenth
from proxy.telemetry.families import BACKEND_LABELS, Labels

USUAL_PROMPT_TOKENS = 2000

_ENGINES = {"prefill": "prefillers", "decode": "decoders", "mixed": "mixed engines"}
_RATIOS = {
    "in_time": ("in_time_ratio", "Share of requests that met their targets lately."),
    "in_time_longest": (
        "in_time_longest_ratio",
        "The same for the tenth with the longest prompts.",
    ),
    "whole": ("whole_ratio", "Share of requests that ran whole on a decoder or a prefiller."),
    "cache_hit_rate": ("cache_hit_ratio", "Share of prompts' tokens that were cached."),
    "prediction_error": ("prediction_error_ratio", "Mean error of predicted prefill times."),
}


def describe_models(scheduler: Scheduler, fleet: Snapshot) -> list[Json]:
    config, models = scheduler.view.config, []
    queued = fleet.queued if fleet.sleep == "awake" else 0
    by_model = _by_model(scheduler, fleet)
    for model, its_own in by_model.items():
        learned = scheduler.speeds.of(model)
        pools = {
            role: _pool_of(members)
            for role in ROLES
            if (members := [each for each in its_own if each.backend.role == role])
        }
        traffic = learned.traffic
        # The queue is the whole fleet's, and says nothing of an idle model among several.
        may_wait = learned.demand.arrived or sum(map(bool, by_model.values())) == 1
        needed = engines_needed(learned, config, pools, queued if may_wait else 0) if pools else {}
        models.append(
            {
                "model": model,
                "requests_per_second": round(traffic.arrived / learned.seconds, 2),
                "in_time": _share(traffic.in_time, traffic.judged),
                "in_time_longest": _share(*longest_tenth(learned.lengths)),
                **_describe_routes(traffic),
                "prediction_error": _share(traffic.error, traffic.prefills),
                "serving": {role: pools[role].serving if role in pools else 0 for role in ROLES},
                "needed": needed,
            }
        )
    return models


def shortages(models: Sequence[Json]) -> dict[str, str]:
    """By model, in words."""
    found = {}
    for each in models:
        serving = each["serving"]
        lacks = [
            f"{_ENGINES[role]} ({serving[role]} serving, {count} needed)"
            for role, count in each["needed"].items()
            if count > serving[role]
        ]
        found[each["model"]] = f"it is short of {' and '.join(lacks)}" if lacks else ""
    return found


def slow_engines(fleet: Snapshot) -> dict[str, float]:
    """By address, how many times slower than its peers each is at its own role's work."""
    peers = defaultdict[tuple[str, Role, str], dict[str, float]](dict)
    for backend, speed in ((each.backend, each.speed) for each in fleet.backends):
        phases = {"prefill": speed.slowness, "decode": speed.decode_slowness}
        for phase, slowness in phases.items() if backend.state == "serving" else ():
            if backend.role in (phase, "mixed"):
                peers[backend.base_model, backend.role, phase][backend.address] = slowness
    slow: dict[str, float] = {}
    for group in peers.values():
        usual = statistics.median_low(group.values())
        for address, slowness in group.items():
            # From this factor on it is avoided, so its figure may rise no further.
            factor = round(slowness / usual, 1)
            if factor >= max(tuning.SPEED_NOISE, slow.get(address, 0)):
                slow[address] = factor
    return slow


def _by_model(scheduler: Scheduler, fleet: Snapshot) -> dict[str, list[BackendLoad]]:
    models: dict[str, list[BackendLoad]] = {model: [] for model in scheduler.speeds.learned}
    for each in fleet.backends:
        if each.backend.base_model or each.backend.state == "serving":
            models.setdefault(each.backend.base_model, []).append(each)
    return dict(sorted(models.items()))


def _pool_of(members: Sequence[BackendLoad]) -> Pool:
    serving = [each for each in members if each.backend.state == "serving"]
    limits = [each.speed.kv_limit / _ranks_of(each) for each in serving if each.speed.kv_limit]
    load = sum(each.load for each in serving)
    return Pool(len(serving), max(map(_ranks_of, members)), statistics.median(limits or [0]), load)


def _describe_routes(traffic: Traffic) -> Json:
    placed, uses = (
        traffic.placed,
        {name: getattr(traffic, name) for name in CacheUse.__struct_fields__},
    )
    tokens, cached = sum(uses.values()), uses.pop("cached")
    return {
        "whole": _share(traffic.on_decoder + traffic.on_prefiller, placed),
        "whole_on": _shares(
            {"decode": traffic.on_decoder, "prefill": traffic.on_prefiller}, placed
        ),
        "whole_for": _shares(traffic.reasons, placed),
        "cache_hit_rate": _share(cached, tokens),
        "cache_misses": _shares(uses, tokens),
    }


def describe_speed(scheduler: Scheduler, entry: BackendLoad) -> Json:
    """Tokens a second, for a usual prompt and for one answer at the present load."""
    learned, role = scheduler.speeds.of(entry.backend.base_model), entry.backend.role
    speed: Json = {}
    load = entry.load / _ranks_of(entry)
    if learned.prefill and (role != "decode" or entry.speed.slowness != 1):
        seconds = learned.prefill.base + learned.prefill.work(USUAL_PROMPT_TOKENS)
        speed["prefill"] = round(USUAL_PROMPT_TOKENS / (seconds * entry.speed.slowness))
        speed |= {"cache_hit_rate": entry.speed.hit_rate, "cache_retention": entry.speed.retention}
    is_answering = role != "prefill" or entry.speed.decode_slowness != 1
    if learned.decode and is_answering and (pace := learned.decode.pace(load)):
        speed["decode"] = round(1 / (pace * entry.speed.decode_slowness), 1)
    return speed


def latency_families(scheduler: Scheduler, fleet: Snapshot, labels: Labels) -> Iterator[Metric]:
    def gauge(name: str, text: str, *label_names: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pd_fleet_{name}", text, labels=label_names)

    ratios = {field: gauge(name, text, "model") for field, (name, text) in _RATIOS.items()}
    needed = gauge("backends_needed", "Engines that the present load needs.", "model", "role")
    for each in describe_models(scheduler, fleet):
        for name, family in ratios.items():
            if each[name] is not None:
                family.add_metric([each["model"]], each[name])
        for role, count in each["needed"].items():
            needed.add_metric([each["model"], role], count)
    speeds = gauge("backend_tokens_per_second", "Its learned speed.", *BACKEND_LABELS, "phase")
    for entry in fleet.backends:
        speed = describe_speed(scheduler, entry)
        for phase in sorted(speed.keys() & {"prefill", "decode"}):
            speeds.add_metric([*labels[entry.backend.address], phase], speed[phase])
    yield from (*ratios.values(), needed, speeds)


def _ranks_of(entry: BackendLoad) -> int:
    return len(entry.ranks) or 1


def _share(part: float, whole: float) -> float | None:
    return round(part / whole, 3) if whole >= 1 else None


def _shares(parts: Mapping[str, float], whole: float) -> Json:
    """Without those that are next to nothing."""
    return {name: share for name, part in parts.items() if (share := _share(part, whole))}
