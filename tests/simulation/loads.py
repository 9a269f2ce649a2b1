"""Kinds of load. Each gives the turns of one client, without end."""

import itertools
import math

from proxy.sim.virtual.requests import Message, Turn

SYSTEM_PROMPT = Message(0, 6000)


def around(rng, median, spread, most):
    return max(1, min(most, round(rng.lognormvariate(math.log(median), spread))))


def text(rng, tokens):
    return Message(rng.randrange(1, 2**32), tokens)


def agents(rng):
    while True:
        messages, known = [SYSTEM_PROMPT, text(rng, around(rng, 8000, 0.7, 25_000))], 6000
        for _ in range(rng.randint(5, 30)):
            output = around(rng, 120, 0.8, 600)
            turn = Turn(messages, output, rng.expovariate(1), is_chat=True, known=known)
            yield turn
            if (known := turn.tokens) > 40_000:
                break
            messages = [*messages, text(rng, output), text(rng, around(rng, 400, 1, 4000))]


def single(prompt, output):
    def turns(rng):
        while True:
            yield Turn([text(rng, around(rng, *prompt))], around(rng, *output))

    return turns


def chats(rng):
    while True:
        messages, known = [Message(1, 300)], 300
        for _ in range(rng.randint(1, 5)):
            messages, output = (
                [*messages, text(rng, around(rng, 600, 1.2, 12_000))],
                around(rng, 150, 0.7, 600),
            )
            turn = Turn(messages, output, rng.expovariate(2), is_chat=True, known=known)
            yield turn
            messages, known = [*messages, text(rng, output)], turn.tokens


def mixture(rng):
    kinds = [KINDS[name](rng) for name in ("documents", "reasoning", "short", "short")]
    while True:
        yield next(rng.choice(kinds))


KINDS = {
    "agents": agents,
    "chats": chats,
    "documents": single((9000, 0.9, 45_000), (60, 0.7, 300)),
    "reasoning": single((1500, 0.6, 8000), (500, 0.5, 1200)),
    "one length": single((8000, 0, 8000), (40, 0, 40)),
    "one token": single((16_000, 0.5, 45_000), (1, 0, 1)),
    "short": single((400, 0.8, 3000), (30, 0.5, 100)),
    "mixture": mixture,
}


def sample(kind, rng):
    return list(itertools.islice(KINDS[kind](rng), 60))
