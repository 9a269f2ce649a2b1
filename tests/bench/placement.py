"""Cache reuse and time to first token, on a trace or with one shared system prompt."""

import asyncio
import math
import statistics
from pathlib import Path

from tests.bench import chart, load, prompts, traces
from tests.bench.cache import BLOCK_TOKENS, PrefixCache
from tests.bench.engine import OVERHEAD_TOKENS, USUAL_CACHE_BLOCKS
from tests.bench.options import add_number, add_rounds, add_subset
from tests.bench.peers import ROUTERS
from tests.bench.report import BenchError, in_rounds, percentile, print_results
from tests.bench.rig import OURS, running

POLICIES = ("latency", "cache-aware", "least-load", "least-requests", "round-robin")
PREFILLERS, DECODERS = 8, 4
REUSE, MEAN = "Share of possible reuse, %", "Mean time to first token, ms"


def add_options(parser):
    parser.add_argument(
        "--trace", type=Path, help="Mooncake or Azure, plain or .xz (default: a system prompt)"
    )
    parser.add_argument("--skip", type=int, default=0, help="requests to leave out at its start")
    parser.add_argument("--chart", type=Path, help="SVG file to write")
    add_subset(parser, "--targets", (OURS, *ROUTERS))
    add_subset(parser, "--policy", POLICIES)
    add_number(parser, "--replicas", [1, 4], "replicas of the proxy")
    add_number(parser, "--requests", 2000, "requests in a run")
    add_number(parser, "--rate", 65, "requests a second, after compression", float)
    busy = "prefillers' load if nothing were cached (default: 0.9, or 3.5 without a trace)"
    add_number(parser, "--busy", None, busy, float)
    add_number(parser, "--cache-tokens", USUAL_CACHE_BLOCKS * BLOCK_TOKENS, "cache of a prefiller")
    add_number(parser, "--ranks", 1, "data-parallel ranks behind each port: 1, 2 or 4")
    add_rounds(parser, 1)


async def run(options):
    if options.chart and not options.chart.parent.is_dir():
        raise BenchError(f"there is no folder {options.chart.parent} for the chart")
    if options.trace:
        arrivals = traces.read(options.trace, max(0, options.skip), options.requests)
    else:
        arrivals = traces.shared_system_prompt(options.requests)
    seconds = len(arrivals) / options.rate
    arrivals = traces.compress(arrivals, seconds)
    tokens = sum(arrival.tokens for arrival in arrivals)
    endless_cache = PrefixCache(math.inf)
    possible = sum(endless_cache.admit(arrival.prompt()) for arrival in arrivals)
    busy = options.busy or (0.9 if options.trace else 3.5)
    work = tokens + OVERHEAD_TOKENS * len(arrivals)
    fleet = {
        "prefillers": PREFILLERS // options.ranks,
        "decoders": DECODERS // options.ranks,
        "ranks": options.ranks,
        "prefill_token_seconds": busy * PREFILLERS * seconds / work,
        "cache_blocks": options.cache_tokens // BLOCK_TOKENS,
    }

    async def measure(name, replicas):
        target, _, policy = name.partition(" ")
        flags = ["--policy", policy, *options.flags]
        async with running(target, flags, replicas=replicas, **fleet) as rig:
            await asyncio.sleep(1)  # for the first reading of the engines' metrics
            figures = await _replay(rig.clients, arrivals)
            hits = await rig.engine_total("prefix_cache_hits_total")
        return ({REUSE: 100 * hits / possible} if possible else {}) | figures

    names = [f"{OURS} {policy}" for policy in options.policy if OURS in options.targets]
    names += [target for target in options.targets if target != OURS]
    cases = [(name, replicas) for name in names for replicas in options.replicas]
    results = await in_rounds(options.rounds, cases, measure)
    print(
        f"{len(arrivals):,} requests in {seconds:.0f} s, of {tokens // len(arrivals):,} tokens on "
        f"average. One endless cache would reuse {possible / tokens:.1%} of them.\n"
    )
    print_results(["Proxy", "Replicas"], results)
    if options.chart:
        options.chart.write_text(chart.draw(results, [REUSE, MEAN] if possible else [MEAN]))
    return results


async def _replay(clients, arrivals):
    lags, waits, problems = [], [], []

    async def send(index, due):
        request = prompts.completion(b'"%b"' % arrivals[index].prompt())
        call = await clients[index % len(clients)].ask(request)
        lags.append(call.sent_at - due)
        problems.append(call.problem)
        if not call.problem:
            waits.append(call.first_token_at - call.sent_at)

    await load.open_loop([arrival.time for arrival in arrivals], send)
    if not waits:
        raise BenchError(f"every request failed: {problems[0]}")
    return {
        MEAN: statistics.mean(waits) * 1e3,
        "p99, ms": percentile(waits, 99) * 1e3,
        "Failed": load.count_failures(problems),
        "Sender's lag p99, ms": percentile(lags, 99) * 1e3,
    }
