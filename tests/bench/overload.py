"""Answers in each minute at twice the capacity, with a cap and clients that give up."""

import asyncio
import time
from collections import Counter

from tests.bench import load
from tests.bench.goodput import Workload, add_fleet_options
from tests.bench.options import add_number, add_subset
from tests.bench.report import in_rounds, print_results
from tests.bench.rig import OURS, running

CLIENT_TIMEOUT, QUEUE_TIMEOUT = 30, 60  # in the model's time
VARIANTS = {
    "latency": lambda workload: [],
    "latency-with-targets": lambda workload: workload.target_flags,
    "shed": lambda workload: [*workload.target_flags, "--shed"],
    "cache-aware": lambda workload: ["--policy", "cache-aware"],
}


def add_options(parser):
    add_fleet_options(parser, 2000)
    add_subset(parser, "--variants", VARIANTS)
    add_number(parser, "--minutes", 5, "of the model's time")


async def run(options):
    workload = Workload(options)
    minute = 60 / workload.speed

    async def measure(variant):
        flags = ["--max-prefill-inflight=4", f"--queue-timeout={QUEUE_TIMEOUT / workload.speed}"]
        flags += [*VARIANTS[variant](workload), *options.flags]
        async with running(OURS, flags, **workload.fleet) as rig:
            rig.redis.end_recovery()
            began = time.monotonic()
            answered = await _flood(rig, workload, options.minutes * minute)
        work = Counter()
        for arrival, call in answered:
            work[int((call.first_token_at - began) / minute)] += workload.own_prefill(arrival)
        figures = {
            f"Minute {number + 1}, %": 100 * work[number] / minute / options.prefillers
            for number in range(options.minutes)
        }
        in_time = sum(workload.is_in_time(*each) for each in answered)
        return figures | {"Answers": len(answered), "In time, %": 100 * in_time / len(answered)}

    results = await in_rounds(1, [(each,) for each in options.variants], measure)
    print_results(["Variant"], results)
    return results


async def _flood(rig, workload, seconds):
    """The requests that got their whole answer. Each prompt is new, so no cache adds capacity."""
    answered = []

    async def send(index, _):
        arrival = workload.arrivals[index % len(workload.arrivals)]
        client = rig.clients[index % len(rig.clients)]
        call = await client.send(workload.request(arrival, b"%d" % index))
        try:
            await asyncio.wait_for(call.ended.wait(), CLIENT_TIMEOUT / workload.speed)
        except TimeoutError:
            call.hang_up()
        answered.extend([] if call.problem else [(arrival, call)])

    await load.open_loop(workload.times(2, round(2 * workload.capacity * seconds)), send)
    return answered
