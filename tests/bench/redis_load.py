"""Redis's CPU by fleet and prompt size, and its memory under ever new prompts and sessions."""

import asyncio
import functools
import random
import time
import uuid
from typing import NamedTuple

from tests.bench import load, prompts
from tests.bench.options import add_number, add_rounds, add_subset
from tests.bench.report import KIB, MIB, in_rounds, print_results, print_table, progress
from tests.bench.rig import OURS, running
from tests.bench.wire import MODEL
from tests.support.basics import until

SAMPLES = 20


class Case(NamedTuple):
    backends: int = 10
    adapters: int = 0  # on each backend; every request names one
    tenants: int = 0
    waiting: int = 0  # behind a cap


CASES = {
    "usual": Case(),
    "1000-backends": Case(backends=1000),
    "200-adapters": Case(adapters=200),
    "200-backends-of-200-adapters": Case(backends=200, adapters=200),
    "1-tenant": Case(tenants=1),
    "1000-tenants": Case(tenants=1000),
    "100-waiting": Case(waiting=100),
    "10000-waiting": Case(waiting=10_000),
}


def add_options(parser):
    add_subset(parser, "--parts", ("cpu", "memory"))
    add_subset(parser, "--cases", CASES)
    add_number(parser, "--size", 2 * KIB, "bytes in a prompt, for CPU")
    add_number(parser, "--clients", 64, "requests at once")
    add_number(parser, "--seconds", 4, "length of a CPU measurement", float)
    add_number(parser, "--count", 1_000_000, "prompts and sessions, for memory")
    add_number(parser, "--prompt-size", 8 * KIB, "bytes in each of those")
    add_rounds(parser, 3)


async def run(options):
    results = {}
    if "cpu" in options.parts:
        cases = [(name,) for name in options.cases]
        results["cpu"] = await in_rounds(options.rounds, cases, functools.partial(_cpu, options))
        print_results(["Case"], results["cpu"])
    if "memory" in options.parts:
        results["memory"] = await _memory(options)
        print_table(["Prompts and sessions", "Redis's memory, MiB", "Keys"], results["memory"])
    return results


async def _cpu(options, name):
    case, flags, answered = CASES[name], ["--tenant-header", "x-tenant", *options.flags], 0
    if case.waiting:
        cap = -(-options.clients // (case.backends // 2))
        flags += [f"--max-inflight={cap}", "--queue-size=100000", "--body-memory=2GiB"]

    def request():
        nonlocal answered
        answered += 1  # each client asks again as soon as it is
        made = prompts.chat(options.size)
        if case.adapters:
            adapter = b"lora-%d" % random.randrange(case.adapters)
            made = made._replace(body=made.body.replace(MODEL.encode(), adapter, 1))
        return made._replace(tenant=f"t{random.randrange(case.tenants)}") if case.tenants else made

    async def spent():
        before = rig.redis_cpu_seconds(), rig.cpu_seconds(), time.monotonic(), answered
        await asyncio.sleep(options.seconds)
        after = rig.redis_cpu_seconds(), rig.cpu_seconds(), time.monotonic(), answered
        return [now - then for now, then in zip(after, before, strict=True)]

    sides = {"prefillers": case.backends // 2, "decoders": case.backends // 2}
    async with running(OURS, flags, adapters=case.adapters, **sides) as rig:
        rig.redis.end_recovery()
        limits = {"requests-per-minute": 10**7, "tokens-per-minute": 10**10}
        await rig.apply({"tenants": {f"t{number}": limits for number in range(case.tenants)}})
        await load.warm_up(rig.client)
        idle_redis, idle_replica, idle_seconds, _ = await spent()
        clients = options.clients + case.waiting
        driving = asyncio.create_task(load.closed_loop(rig.client, request, clients, seconds=3600))
        await until(
            lambda: (
                answered > 1.3 * clients and rig.redis.client.zcard("pd:queue") >= case.waiting / 2
            ),
            60,
        )
        await asyncio.sleep(options.seconds / 4)
        cpu, _, seconds, count = await spent()
        driving.cancel()
        await asyncio.gather(driving, return_exceptions=True)
    return {
        "Redis, µs per request": (cpu - idle_redis / idle_seconds * seconds) / count * 1e6,
        "Requests a second": round(count / seconds),
        "Idle Redis, % of a core": 100 * idle_redis / idle_seconds,
        "Idle replica, % of a core": 100 * idle_replica / idle_seconds,
    }


async def _memory(options):
    def request():
        return prompts.chat(options.prompt_size, stream=False)._replace(session=uuid.uuid4().hex)

    samples, sent = [], 0
    # A line for each request would be hundreds of megabytes of log.
    flags = ["--log-level", "WARNING", *options.flags]
    async with running(OURS, flags, prefillers=5, decoders=5) as rig:
        for goal in sorted({options.count * step // SAMPLES for step in range(SAMPLES + 1)}):
            if goal:
                sent += await load.closed_loop(
                    rig.client, request, options.clients, count=goal - sent
                )
            samples.append([sent, rig.redis_memory() / MIB, rig.redis.client.dbsize()])
            progress(f"{sent:,} requests: {samples[-1][1]:.1f} MiB")
    return samples
