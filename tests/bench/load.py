"""Patterns of traffic."""

import asyncio
import collections
import time

from tests.bench import prompts
from tests.bench.report import KIB, BenchError, progress

OPENING_AT_ONCE = 32


async def closed_loop(client, make_request, clients, *, seconds=None, count=None):
    """Each client sends its next request when its last ends. Returns how many were answered."""
    deadline, sent, problems = time.monotonic() + (seconds or 0), 0, []

    async def keep_asking():
        nonlocal sent
        while not problems and (sent < count if count else not sent or time.monotonic() < deadline):
            sent += 1
            if problem := (await client.ask(make_request())).problem:
                problems.append(problem)

    await asyncio.gather(*(keep_asking() for _ in range(clients)))
    if problems:
        raise BenchError(f"a request failed, so its cost would mean nothing: {problems[0]}")
    return sent


async def open_loop(times, act):
    """Starts `act(index, due)` at each of the times, however long the earlier ones take."""
    start = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for index, offset in enumerate(times):
            await asyncio.sleep(max(0, start + offset - time.monotonic()))
            tasks.create_task(act(index, start + offset))


async def warm_up(client):
    await closed_loop(client, lambda: prompts.chat(2 * KIB), 8, count=64)


async def open_streams(client, count, prompt_size=2 * KIB):
    turn = asyncio.Semaphore(OPENING_AT_ONCE)

    async def open_one():
        async with turn:
            return await client.open(prompts.chat(prompt_size, prompts.ENDLESS))

    return await asyncio.gather(*(open_one() for _ in range(count)))


async def silent_among(calls, seconds):
    """Waits for another token on each open stream, and returns those on which none came."""
    waiting, deadline = {call: call.tokens for call in calls}, time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
        waiting = {c: seen for c, seen in waiting.items() if c.tokens == seen and not c.problem}
    return set(waiting)


def count_failures(problems):
    """Also shows the commonest causes."""
    causes = collections.Counter(filter(None, problems))
    for cause, count in causes.most_common(3):
        progress(f"{count} failed: {cause}")
    return causes.total()
