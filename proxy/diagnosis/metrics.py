"""The page of metrics: this replica's own figures, the fleet's, and every engine's."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from proxy.core.backend import Backend, State
from proxy.diagnosis.verdict import Code, Verdict, degraded
from proxy.fleet.membership import Snapshot
from proxy.store.endpoint import RedisUnavailable
from proxy.store.usage import COUNTERS, UsageBook
from proxy.telemetry.families import BACKEND_LABELS, Labels

_STATES = [state for state in get_args(State) if state != "removed"]
# The others are one replica's, and have metrics of their own.
_PROBLEMS = [code for code in get_args(Code) if code not in ("no-redis", "discovery-fails")]


def labels_of(backends: Sequence[Backend]) -> Labels:
    """A pod that came back under its name may meet its old self, and series must stay apart."""
    names = [each.pod or each.address for each in backends]
    uses = Counter(names)
    return {
        each.address: (name if uses[name] == 1 else each.address, each.group, each.role)
        for each, name in zip(backends, names, strict=True)
    }


def _fleet_families(
    fleet: Snapshot, verdict: Verdict, labels: Labels, queue_size: int
) -> Iterator[Metric]:
    def gauge(name: str, text: str, *label_names: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pd_fleet_{name}", text, labels=label_names)

    def single(name: str, text: str, value: float) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pd_fleet_{name}", text, value)

    states = gauge("backend_state", "1 for the state that it is in.", *BACKEND_LABELS, "state")
    load = gauge("backend_load", "Estimated ms of prefill, or tokens of decode.", *BACKEND_LABELS)
    requests = gauge("backend_requests", "Requests in flight.", *BACKEND_LABELS)
    ejected = gauge("backend_ejected", "1 while a replica has ejected it.", *BACKEND_LABELS)
    for entry in fleet.backends:
        values = labels[entry.backend.address]
        for state in _STATES:
            states.add_metric([*values, state], state == entry.backend.state)
        load.add_metric(values, entry.load)
        requests.add_metric(values, entry.inflight)
        ejected.add_metric(values, bool(entry.backend.ejected))
    problems = gauge("problem", "1 while the status reports it.", "problem")
    for code in _PROBLEMS:
        problems.add_metric([code], any(each.code == code for each in verdict.problems))

    yield from (states, ejected, problems)
    is_degraded = "no-prefiller" in degraded(fleet)
    yield single("without_prefiller", "1 while decoders serve and no prefiller does.", is_degraded)
    yield single("asleep", "1 while it is asleep or falling asleep.", fleet.sleep != "awake")
    yield single("queue_size", "Requests that may wait.", queue_size)
    # Without Redis they would be one replica's share, passed off as the whole.
    if fleet.is_shared:
        yield from (load, requests)
        yield single("queue_waiting", "Requests that wait for a backend.", fleet.queued)
        alive = sum(each.description is not None for each in fleet.replicas)
        yield single("replicas", "Replicas with a heartbeat. Each worker is one.", alive)


async def usage_families(book: UsageBook) -> Iterable[Metric]:
    families = {
        counter: CounterMetricFamily(f"pd_fleet_tenant_{counter}", text, labels=("tenant", "model"))
        for counter, text in COUNTERS.items()
    }
    with contextlib.suppress(RedisUnavailable):
        for name, tenant in (await book.read())[1].items():
            for model, counts in tenant.models.items():
                for counter, family in families.items():
                    family.add_metric([name, model], counts[counter])
    return families.values()
