"""The fleet's last minutes in Redis: its traffic, its events and its notable requests."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from proxy.aliases import Json
from proxy.scheduler.link import Link

MAX_REQUESTS = 1000
STEP_SECONDS = 5
STEPS = 120


class Step(NamedTuple):
    time: int  # of its end, by Redis's clock
    requests: int
    failures: int
    first_token: list[int]  # a histogram's counts


class Journal:
    """The reads raise RedisUnavailable, and give requests and events newest first."""

    def __init__(self, link: Link) -> None:
        self._link = link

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

    async def latest(self, rows: int) -> tuple[list[Step], list[Json], list[Json]]:
        """The traffic of each whole step, oldest first, and as many events and requests."""
        now, ring, events, requests = await self._link.call(
            "read_journal", events=rows, requests=rows
        )
        stored = {number: counts for number, *counts in map(msgspec.json.decode, ring)}
        current, traffic = now // 1000 // STEP_SECONDS, []
        for number in range(current - STEPS + 1, current):
            ended, failed, *first_token = stored.get(number, (0, 0))
            traffic.append(Step((number + 1) * STEP_SECONDS, ended, failed, first_token))
        return traffic, list(map(msgspec.json.decode, events)), _newest_first(requests)


def _newest_first(stored: Iterable[str]) -> list[Json]:
    """Replicas report in batches, so the list is only roughly in order."""
    return sorted(map(msgspec.json.decode, stored), key=lambda each: -each["time"])
