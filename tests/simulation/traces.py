"""Recorded loads on fleets near their capacity. docs/simulation.md names the files."""

import itertools
import json
import lzma
import random
from typing import NamedTuple

from proxy.sim.batching import HARDWARE
from proxy.sim.virtual.clock import run_virtually
from proxy.sim.virtual.engine import BLOCK_TOKENS, EngineSpec
from proxy.sim.virtual.fleet import Fleet
from proxy.sim.virtual.requests import Client, Message, Turn
from tests.simulation.properties import is_in_time

CONVERSATIONS, SESSIONS = "mooncake_conversation_trace.jsonl.xz", "coding_agent_sessions.jsonl.xz"
SYSTEM_PROMPT = Message(0, 20 * BLOCK_TOKENS)


class Case(NamedTuple):
    prefillers: int
    decoders: int  # which are mixed if there is no prefiller
    rate: float = 0  # of chats; or else
    agents: int = 0
    slowness: float = 1  # of the first engine of each role
    hardware: str = "ideal-8b"
    targets: tuple = (1, 0.04)

    @property
    def flags(self):
        """The chats were measured at four times the speed, with these two at their defaults."""
        flags = "--first-token-target {} --token-target {}".format(*self.targets)
        return (flags + " --queue-timeout 240 --probe-interval 8" * bool(self.rate)).split()


CASES = {
    "prefill-bound": Case(6, 6, 11),
    "decode-bound": Case(8, 3, 11.5),
    "one-slow": Case(6, 6, 9.5, slowness=3),
    "mixed": Case(0, 10, 12),
    "agents": Case(6, 6, agents=90, hardware="8b"),
    "agents-mixed": Case(0, 12, agents=90, hardware="8b"),
}


def rows_of(path):
    with lzma.open(path) as lines:
        return [json.loads(line) for line in lines]


def chats(folder, rate, rng):
    start = 0
    for row in rows_of(folder / CONVERSATIONS)[-2000:]:
        start, size = start + rng.expovariate(rate), row["input_length"]
        ends = zip(row["hash_ids"], range(0, size, BLOCK_TOKENS), strict=False)
        messages = [Message(block, min(BLOCK_TOKENS, size - at)) for block, at in ends]
        yield Client(start, [Turn(messages, max(1, row["output_length"]))])


def agents(folder, count, rng):
    sessions, texts = rows_of(folder / SESSIONS), itertools.count(1)
    for _ in range(count):
        start, own = rng.random() * 60, rng.sample(sessions, 12)
        yield Client(start, (turn for each in own for turn in replay(each, texts)))


def replay(session, texts):
    """Each turn keeps the start of the one before, and adds the last answer and what is new."""
    messages, answered = [SYSTEM_PROMPT], 0
    for pause, size, output, shared in session["turns"]:
        kept, known = [], 0
        for text, tokens in messages:
            if (tokens := min(tokens, max(shared, SYSTEM_PROMPT.tokens) - known)) > 0:
                kept, known = [*kept, Message(text, tokens)], known + tokens
        new = max(2, size - known)
        said = 0 if len(kept) % 2 else min(answered, new - 1)
        messages = kept + [Message(next(texts), each) for each in (said, new - said) if each]
        answered = max(1, min(output, 4000))
        yield Turn(messages, answered, min(pause, 30), is_chat=True, known=known)


def share_in_time(folder, name, seed=1, flags=(), seconds=480):
    case, rng = CASES[name], random.Random(seed)
    hardware = HARDWARE[case.hardware]
    counts = {"prefill": case.prefillers, "decode" if case.prefillers else "mixed": case.decoders}
    engines = [
        EngineSpec(f"{role[0]}{n}:1", role, hardware, slowness=1 if n else case.slowness)
        for role, count in counts.items()
        for n in range(count)
    ]
    clients = agents(folder, case.agents, rng) if case.agents else chats(folder, case.rate, rng)

    async def run():
        fleet = Fleet(engines, [*case.flags, *flags])
        async with fleet.running():
            await fleet.serve(clients, seconds)
        return fleet.outcomes

    outcomes = run_virtually(run())
    return sum(is_in_time(each, hardware, case.targets) for each in outcomes) / len(
        outcomes
    ), outcomes
