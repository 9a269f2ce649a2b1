"""Whether memory, sockets and Redis stay flat under a long, light load with disconnects."""

import asyncio
import collections
import random
import statistics
from typing import NamedTuple

from tests.bench import load, prompts
from tests.bench.options import add_number
from tests.bench.report import KIB, MIB, BenchError, cell, print_table, progress
from tests.bench.rig import OURS, running
from tests.support.basics import until

SAMPLES = 30
# Few enough that the index and the sessions, which may grow to a bound, stop early in a run.
CONVERSATIONS = 200
SIZES = (200, 2 * KIB, 2 * KIB, 16 * KIB, 128 * KIB)
# Each figure may grow by 5%, or by this much, from the middle third of a run to the last.
TOLERANCE = 0.05
SLACK = {"Proxy's memory, MiB": 2, "Sockets and files": 8, "Redis keys": 4, "Redis, MiB": 0.25}


class Result(NamedTuple):
    samples: list[list[float]]
    requests: int
    hang_ups: int
    failed: int
    has_settled: bool


def add_options(parser):
    add_number(parser, "--minutes", 30, "length of the run", float)
    add_number(parser, "--rate", 30, "requests a second", float)


async def run(options):
    result = await measure(options.flags, options.minutes * 60, options.rate)
    print_table(["Minute", *SLACK], result.samples)
    _, *series = zip(*result.samples, strict=True)
    rows = [[name, *judge(each, SLACK[name])] for name, each in zip(SLACK, series, strict=True)]
    print_table(["", "Middle third", "Last third", "Verdict"], rows)
    print(f"{result.requests:,} requests: {result.hang_ups:,} hung up, {result.failed:,} failed.")
    faults = [f"{name} grows" for name, *_, verdict in rows if verdict != "flat"]
    if result.failed:
        faults.append("requests failed")
    if not result.has_settled:
        faults.append("load stayed in Redis or on an engine")
    if faults:
        raise BenchError("; ".join(faults))
    print("All is flat, and no load stayed in Redis or on an engine.")


async def measure(flags, seconds, rate):
    count, samples = max(1, round(seconds * rate)), []
    times = [seconds * (step + 1) / SAMPLES for step in range(SAMPLES)]
    async with running(OURS, flags, prefill_token_seconds=2e-6) as rig:
        traffic = Traffic(rig.client)

        async def sample(index, _):
            redis = rig.redis.client.dbsize(), rig.redis_memory() / MIB
            samples.append([times[index] / 60, rig.memory() / MIB, rig.open_files(), *redis])
            progress(" ".join(map(cell, samples[-1])))

        await asyncio.gather(
            load.open_loop((index / rate for index in range(count)), traffic.send),
            load.open_loop(times, sample),
        )
        failed = load.count_failures(traffic.problems.elements())
        return Result(samples, count, traffic.hang_ups, failed, await _settles(rig))


def judge(values, slack):
    """The first third is for warming up."""
    third = len(values) // 3
    middle, last = statistics.median(values[third:-third]), statistics.median(values[-third:])
    return middle, last, "flat" if last - middle <= max(slack, TOLERANCE * middle) else "grows"


async def _settles(rig):
    async def is_idle():
        return rig.redis.is_idle() and not await rig.engine_total("num_requests_running")

    try:
        return await until(is_idle)
    except AssertionError:
        return False


class Traffic:
    def __init__(self, client):
        self._client = client
        self._random = random.Random(1)
        self.hang_ups, self.problems = 0, collections.Counter()

    async def send(self, *_):
        request, fate = self._request(), self._random.random()
        if fate < 0.7:
            self.problems[(await self._client.ask(request)).problem] += 1
            return
        if fate < 0.75:  # during the upload
            call = await self._client.send(request, only_bytes=len(request.body) // 2)
            await asyncio.sleep(0.05)
        elif fate < 0.85:  # around the prefill
            call = await self._client.send(request)
            await asyncio.sleep(self._random.uniform(0, 0.005))
        else:  # in the middle of the answer
            call = await self._client.open(request)
            await asyncio.sleep(self._random.uniform(0, 0.2))
        self.problems[call.problem] += 1
        self.hang_ups += not call.ended.is_set()
        call.hang_up()

    def _request(self):
        number = self._random.randrange(CONVERSATIONS)
        size, name = SIZES[number % len(SIZES)], f"conversation {number}"
        answer = {"tokens": self._random.randint(1, 50), "stream": self._random.random() < 0.75}
        if number % 3:
            request = prompts.chat(size, name=name, **answer)
        else:
            request = prompts.completion(b'"%b"' % prompts.text(size, name), **answer)
        return request._replace(session=f"session-{number}" if number % 2 else None)
