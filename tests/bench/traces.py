"""The traffic that `placement` replays. A prompt is built from named pieces, when it is due."""

import csv
import datetime
import hashlib
import itertools
import json
import lzma
import random
from typing import NamedTuple

from tests.bench import prompts
from tests.bench.cache import BYTES_PER_TOKEN
from tests.bench.report import BenchError

MOONCAKE_BLOCK_TOKENS = 512
MOONCAKE_TICK_SECONDS = 3
SYSTEM_TOKENS, OWN_TOKENS = 8000, 2000


class Arrival(NamedTuple):
    time: float
    pieces: list[tuple[object, int]]  # names and tokens; the same name gives the same text
    output: int = 1

    @property
    def tokens(self):
        return sum(tokens for _, tokens in self.pieces)

    def prompt(self):
        return b"".join(
            prompts.text(tokens * BYTES_PER_TOKEN, hashlib.sha1(b"%r" % name).hexdigest())
            for name, tokens in self.pieces
        )


def read(path, skip, count):
    try:
        with (lzma.open if path.suffix == ".xz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            lines = [line for line in itertools.islice(file, skip + count + 1) if line.strip()]
        parse = _mooncake if lines and lines[0].startswith("{") else _azure
        arrivals = sorted(list(parse(lines))[skip : skip + count])
    except OSError as problem:
        raise BenchError(f"cannot read {path}: {problem.strerror}") from None
    except (lzma.LZMAError, EOFError, KeyError, TypeError, ValueError) as problem:
        raise BenchError(f"{path} is not a Mooncake or Azure trace: {problem!r}") from None
    if not arrivals:
        raise BenchError(f"{path} has no requests after the first {skip}")
    return arrivals


def _mooncake(lines):
    # Arrivals are recorded in ticks, and whole batches would flatter a shared scheduler.
    jitter = random.Random(1)
    for row in map(json.loads, lines):
        starts = range(0, row["input_length"], MOONCAKE_BLOCK_TOKENS)
        sizes = (min(MOONCAKE_BLOCK_TOKENS, row["input_length"] - start) for start in starts)
        time = row["timestamp"] / 1000 + jitter.uniform(0, MOONCAKE_TICK_SECONDS)
        yield Arrival(
            time,
            list(zip(row["hash_ids"], sizes, strict=False)),
            max(1, row.get("output_length", 1)),
        )


def _azure(lines):
    for number, row in enumerate(csv.DictReader(lines)):
        time = datetime.datetime.fromisoformat(row["TIMESTAMP"]).timestamp()
        yield Arrival(
            time,
            [(number, max(1, int(row["ContextTokens"])))],
            max(1, int(row.get("GeneratedTokens", 1))),
        )


def shared_system_prompt(count):
    gaps = random.Random(1)
    times = itertools.accumulate(gaps.expovariate(1) for _ in range(count))
    return [
        Arrival(time, [("system", SYSTEM_TOKENS), (number, OWN_TOKENS)])
        for number, time in enumerate(times)
    ]


def random_lengths(count):
    """Prompts of a median 3,000 tokens and answers of 200, both with long tails."""
    draw = random.Random(1).lognormvariate
    sizes = (
        (min(3000 * draw(0, 1.1), 100_000), min(200 * draw(0, 0.8), 2000)) for _ in range(count)
    )
    return [
        Arrival(at, [(at, 1 + int(size))], 1 + int(output))
        for at, (size, output) in enumerate(sizes)
    ]


def compress(arrivals, seconds):
    first, span = arrivals[0].time, arrivals[-1].time - arrivals[0].time
    return [each._replace(time=(each.time - first) * seconds / (span or 1)) for each in arrivals]
