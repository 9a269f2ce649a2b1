"""Failures and memory with thousands of streams open on one process."""

import asyncio

from tests.bench import load
from tests.bench.options import add_number, add_rounds, add_subset
from tests.bench.report import KIB, MIB, in_rounds, print_results
from tests.bench.rig import OURS, TARGETS, running

TOKENS_WHILE_HELD = 10
GRACE_SECONDS = 5
EACH = "Memory per open stream, KiB"


def add_options(parser):
    add_subset(parser, "--targets", TARGETS, [OURS])
    add_number(parser, "--streams", 5000, "streams open at once")
    add_number(parser, "--prompt-size", 2 * KIB, "bytes in each prompt")
    add_number(parser, "--seconds", 10, "time for which they all stay open", float)
    add_rounds(parser, 1)


async def run(options):
    async def measure(target):
        return await hold(
            target, options.flags, options.streams, options.seconds, options.prompt_size
        )

    results = await in_rounds(options.rounds, [(each,) for each in options.targets], measure)
    print_results(["Proxy"], results)
    return results


async def hold(target, flags, count, seconds, prompt_size=2 * KIB):
    async with running(target, flags, token_interval=seconds / TOKENS_WHILE_HELD) as rig:
        await load.warm_up(rig.client)
        idle = rig.memory()
        calls = await load.open_streams(rig.client, count, prompt_size)
        await asyncio.sleep(seconds)
        held = rig.memory()
        silent = await load.silent_among(calls, seconds + GRACE_SECONDS)
        problems = [call.problem or (call in silent and "it has stalled") for call in calls]
    failed = load.count_failures(problems)
    return {
        "Streams": count,
        "Failed": failed,
        "Idle, MiB": idle / MIB,
        "With the streams, MiB": held / MIB,
        EACH: (held - idle) / max(1, count - failed) / KIB,
    }
