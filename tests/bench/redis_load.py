"""Redis's CPU by fleet and prompt size, and its memory under ever new prompts and sessions."""

import asyncio
import functools
import time
import uuid

from tests.bench import load, prompts
from tests.bench.options import add_number, add_rounds, add_subset
from tests.bench.report import KIB, MIB, in_rounds, print_results, print_table, progress, size_name
from tests.bench.rig import OURS, running

SAMPLES = 20


def add_options(parser):
    add_subset(parser, "--parts", ("cpu", "memory"))
    add_number(parser, "--backends", [10, 1000], "engines, half of them prefillers")
    add_number(parser, "--sizes", [64 * KIB, MIB], "bytes in a prompt, for CPU")
    add_number(parser, "--clients", 64, "requests at once")
    add_number(parser, "--seconds", 6, "length of a CPU measurement", float)
    add_number(parser, "--count", 1_000_000, "prompts and sessions, for memory")
    add_number(parser, "--prompt-size", 8 * KIB, "bytes in each of those")
    add_rounds(parser, 3)


async def run(options):
    results = {}
    if "cpu" in options.parts:
        cases = [(backends,) for backends in options.backends]
        results["cpu"] = await in_rounds(options.rounds, cases, functools.partial(_cpu, options))
        print_results(["Backends"], results["cpu"])
    if "memory" in options.parts:
        results["memory"] = await _memory(options)
        print_table(["Prompts and sessions", "Redis's memory, MiB", "Keys"], results["memory"])
    return results


async def _cpu(options, backends):
    fleet = {"prefillers": backends // 2, "decoders": backends - backends // 2}
    async with running(OURS, options.flags, **fleet) as rig:
        await load.warm_up(rig.client)
        cpu, seconds, _ = await _spent(rig, asyncio.sleep(options.seconds))
        background = cpu / seconds
        figures = {"Background, ms a second": background * 1e3}
        for size in options.sizes:
            request = functools.partial(prompts.chat, size, stream=False)
            drive = functools.partial(load.closed_loop, rig.client, request, options.clients)
            await drive(seconds=options.seconds / 4)
            cpu, seconds, count = await _spent(rig, drive(seconds=options.seconds))
            name = size_name(size)
            figures[f"{name}: µs per request"] = (cpu - background * seconds) / count * 1e6
            figures[f"{name}: with background"] = cpu / count * 1e6
            figures[f"{name}: requests a second"] = round(count / seconds)
    return figures


async def _spent(rig, work):
    cpu, start = rig.redis_cpu_seconds(), time.monotonic()
    result = await work
    return rig.redis_cpu_seconds() - cpu, time.monotonic() - start, result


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
