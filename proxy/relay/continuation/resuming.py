"""The ways to go on that work on every route: repeat the request, or extend its prompt."""

import dataclasses
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw

from proxy.core.aliases import Json
from proxy.protocol.body import Body, decode_or
from proxy.protocol.request import Request
from proxy.protocol.routes import DETOKENIZE, RENDERERS, TOKENIZE
from proxy.protocol.routes.messages import Messages
from proxy.relay.answer import Ask
from proxy.relay.continuation.parts import Part, calls_of

# vLLM's parsers cannot start inside a message of gpt-oss, or inside Mistral's reasoning.
CONFUSES_PARSER = re.compile(r"<\|channel\|>|\[THINK\](?!.*\[/THINK\])", re.DOTALL)
MAX_BIASED_TOKENS = 1024  # that vLLM takes
MAX_BIAS = 100
MAX_TOKEN_CHARACTERS = 64

# Adds the parts to a request's conversation, as a turn of the model's.
WithTurn = Callable[[Body, Sequence[Part]], Body]


def is_greedy(body: Body) -> bool:
    return body.get("temperature", None, float) == 0 or body.get("top_k", 0, int) == 1


def is_repeatable(request: Request) -> bool:
    has_seed = request.body.get("seed", -1, int) != -1  # to vLLM, -1 is none
    return is_greedy(request.body) or (has_seed and not isinstance(request.route, Messages))


def has_penalties(body: Body) -> bool:
    return any(body.get(f"{kind}_penalty", 0, float) for kind in ("presence", "frequency"))


def with_penalties(body: Body, ids: Sequence[int]) -> Body:
    """An engine counts only its own output for them, so the answer so far becomes a bias."""
    if not has_penalties(body):
        return body
    presence, frequency = (body.get(f"{k}_penalty", 0.0, float) for k in ("presence", "frequency"))
    bias: dict[str, float] = body.get("logit_bias", {}, dict[str, float])
    for token, count in Counter(ids).most_common():
        if str(token) in bias or len(bias) < MAX_BIASED_TOKENS:
            wanted = bias.get(str(token), 0) - presence - frequency * count
            bias[str(token)] = min(max(wanted, -MAX_BIAS), MAX_BIAS)
    return body.changed(logit_bias=bias)


def extended(body: Body, field: str, more: Sequence[Json]) -> Body:
    """With more messages after those in a field. A text is short for one of the user's."""
    raw = body.fields[field]
    earlier: list[object] = decode_or([{"role": "user", "content": raw}], raw, list[Raw])
    return body.changed(without=(), **{field: [*earlier, *more]})


class Context(NamedTuple):
    given: Sequence[Part]  # the first parts of the answer, which it holds
    prompt_tokens: int = 0
    answer_ids: Sequence[int] = ()
    ids: bytes | None = None  # of both, as a list in JSON; None for the request as it was


async def context_for(
    first: Request, told: Sequence[Part], with_turn: WithTurn, ask: Ask
) -> Context | None:
    """Has the chat template spell the answer so far, since a client's text lacks the markers.

    A template closes its turns. So two turns are rendered that differ only in what comes next,
    and all that they share is the context. Half a call is left out, to be generated again.
    """
    given = list(told[:-1] if told[-1].is_half_a_call else told)
    while calls_of(given) and given[-1].kind != "call":
        if given.pop().text.strip():  # a template would move it before the calls
            return None
    if not given:
        return Context([])
    if first.body.prompt.has_media or not (prompt := await _render(first, first.body, ask)):
        return None
    *earlier, last = given
    if last.kind == "call":
        turns = [given, [*given, last]]
    else:
        turns = [[*earlier, dataclasses.replace(last, text=last.text + end)] for end in "01"]
    one, other = [await _render(first, with_turn(first.body, turn), ask) for turn in turns]
    if not (one and other) or one == other:
        return None
    ids = one[: _count_shared(one, other)]
    said = await detokenize(first, ids[max(0, _count_shared(prompt, ids) - 1) :], ask)
    texts = (each.text.strip() for each in earlier if each.kind != "call")
    if said is None or CONFUSES_PARSER.search(said) or not all(each in said for each in texts):
        return None
    rest = [] if last.kind == "call" else await _ids_of_the_rest(first, last.text, said, ask)
    if rest is None:
        return None
    ids += rest
    return Context(given, len(prompt), ids[len(prompt) :], msgspec.json.encode(ids))


async def takes_ids(request: Request, ask: Ask) -> bool:
    """Whether engines use them. A stream may show only at its end that they were ignored."""
    return not request.prompt_ids or await count_prompt(request, ask) == count_ids(request)


def count_ids(request: Request) -> int:
    return request.prompt_ids.count(b",") + 1 if request.prompt_ids else 0


async def count_prompt(request: Request, ask: Ask) -> int:
    """0 if no engine says. Its prefill is not lost, since a continuation finds it cached."""
    # A tool parser would refuse the one token.
    unwanted = ("stream_options", "echo", "return_token_ids", "thinking", "request_id")
    body = request.route.one_token(request.body).changed(without=unwanted, stream=False)
    body = body.changed(without=("tool_choice",)) if request.prompt_ids else body
    usage = (await ask(request.with_body(body)) or {}).get("usage")
    return request.route.prompt_tokens(usage) if isinstance(usage, dict) else 0


async def tokenize(like: Request, text: str, ask: Ask) -> list[int] | None:
    request = like.aside(TOKENIZE, prompt=text, add_special_tokens=False)
    return _ids_in(await ask(request), "tokens") if text else []


async def detokenize(like: Request, ids: list[int], ask: Ask) -> str | None:
    reply = await ask(like.aside(DETOKENIZE, tokens=ids)) or {}
    text = reply.get("prompt", reply.get("text"))  # vLLM's name, and SGLang's
    return text if isinstance(text, str) else None


async def _render(like: Request, body: Body, ask: Ask) -> list[int] | None:
    body = body.changed(without=("stream", "stream_options"))
    reply = await ask(Request(RENDERERS[like.route.path], b"", like.headers, body))
    return _ids_in(reply, "token_ids")


async def _ids_of_the_rest(like: Request, text: str, said: str, ask: Ask) -> list[int] | None:
    """Of the end of `text`, which may have made one token with what came next."""
    text = text.lstrip() or text  # a template may trim it
    for kept in range(len(text), max(-1, len(text) - MAX_TOKEN_CHARACTERS), -1):
        if said.endswith(text[:kept]):
            return await tokenize(like, text[kept:], ask)
    return None


def _ids_in(reply: Json | None, field: str) -> list[int] | None:
    ids = (reply or {}).get(field)
    return ids if isinstance(ids, list) else None


def _count_shared(one: list[int], other: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
