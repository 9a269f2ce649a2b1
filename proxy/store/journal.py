"""The fleet's last minutes in Redis: its traffic, its events and its notable requests."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from proxy.core.aliases import Json
from proxy.store.endpoint import RedisUnavailable
from proxy.store.link import Link

MAX_REQUESTS = 1000
STEP_SECONDS = 5
STEPS = 120
OUTCOME_SECONDS = 30
LOST_REPLICA_SECONDS = 300
OUTCOMES_TTL_MS = 3000  # they are reported every second


class Outcomes(msgspec.Struct, omit_defaults=True):
    """How one replica's requests have gone in the last OUTCOME_SECONDS."""

    answered: int = 0
    failed: int = 0
    refused: int = 0  # by engines, with 401, 403 or 404
    abandoned: int = 0  # by their clients, before any token
    cause: str = ""  # of the latest failure
    # By backend, the requests that are waiting long while it sends nothing.
    silent: dict[str, int] = {}
    unstreamed: dict[str, int] = {}  # the same, of those that expect nothing before their end
    config_problem: str = ""  # why its --config file is not in force
    unsalted: list[str] = []  # routes on which it served tenants without keeping caches apart
    crashed: list[str] = []  # its background loops that had to be started again
    lost_replicas: int = 0  # whose load this one returned in the last LOST_REPLICA_SECONDS


class Interval(NamedTuple):
    time: int  # of its end, by Redis's clock
    requests: int
    failures: int
    first_token: list[int]  # a histogram's counts


class Journal:
    """Requests and events come newest first. Reading them raises RedisUnavailable."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._own_outcomes = Outcomes()

    def report_outcomes(self, outcomes: Outcomes) -> None:
        if outcomes != Outcomes() or outcomes != self._own_outcomes:
            text = msgspec.json.encode(outcomes).decode()
            self._link.send("report_outcomes", outcomes=text, ttl=OUTCOMES_TTL_MS)
        self._own_outcomes = outcomes

    async def outcomes(self) -> list[Outcomes]:
        """Of all replicas, or without Redis of this one."""
        try:
            stored = await self._link.call("read_outcomes")
        except RedisUnavailable:
            return [self._own_outcomes]
        return [msgspec.json.decode(each, type=Outcomes) for each in stored]

    def report(
        self, requests: int, failures: int, first_token: Sequence[int], notable: Iterable[Json]
    ) -> None:
        signed = (each | {"replica": self._link.replica} for each in notable)
        self._link.send(
            "report_traffic",
            counts=[requests, failures, *first_token],
            step=STEP_SECONDS,
            steps=STEPS,
            requests=[msgspec.json.encode(each).decode() for each in signed],
            max_requests=MAX_REQUESTS,
        )

    async def requests(self) -> list[Json]:
        *_, requests = await self._link.call("read_journal", requests=MAX_REQUESTS)
        return _newest_first(requests)

    async def latest(self, rows: int) -> tuple[list[Interval], list[Json], list[Json]]:
        """The traffic of each whole step, oldest first, and as many events and requests."""
        now, ring, events, requests = await self._link.call(
            "read_journal", events=rows, requests=rows
        )
        stored = {number: counts for number, *counts in map(msgspec.json.decode, ring)}
        current, traffic = now // 1000 // STEP_SECONDS, []
        for number in range(current - STEPS + 1, current):
            ended, failed, *first_token = stored.get(number, (0, 0))
            traffic.append(Interval((number + 1) * STEP_SECONDS, ended, failed, first_token))
        return traffic, list(map(msgspec.json.decode, events)), _newest_first(requests)


def _newest_first(stored: Iterable[str]) -> list[Json]:
    """Replicas report in batches, so the list is only roughly in order."""
    return sorted(map(msgspec.json.decode, stored), key=lambda each: -each["time"])
