"""Checks that an answer's ids spell its text.

Nothing in a stream shows that ids are missing: an engine may skip the event of a token whose text
a parser holds back, and send that text with a later token's id. So ids count only once an engine
has turned them back into all of the text that the client was told.
"""

import re
from typing import NamedTuple

from proxy.protocol.request import Request
from proxy.protocol.routes import COMPLETIONS, DETOKENIZE
from proxy.relay.answer import Ask
from proxy.relay.continuation.chunk import Chunk
from proxy.relay.continuation.transcript import Transcript

MAX_TOKENS_IN_A_CHARACTER = 4
MAX_HELD_CHARACTERS = 64  # by a parser
LEAD_TOKENS = 4  # of the prompt, since the text of a token can depend on what it follows

# A special token or a parser's marker, which the ids have and the client's text may lack.
_MARKER = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]|◁[^◁▷]{1,64}▷"
_BY_MARKERS = re.compile(f"({_MARKER})")
_MARKERS = re.compile(rf"(?:\s*(?:{_MARKER}))+")
_LAST_MARKER = re.compile(rf"(?:{_MARKER})\s*\Z")
# Held-back text with one of these may begin a marker that the engine's parser would have taken.
_MARKUP = re.compile(r"[<>\[\]{◁]")
# vLLM's parser for gpt-oss cannot start in the middle of a message.
_HARMONY = "<|channel|>"


class Spelling(NamedTuple):
    untold: str  # text that the ids hold and the client lacks
    partial_ids: int  # at the end, inside a character: vLLM would repeat the prompt after them


async def spell(like: Request, transcript: Transcript, lag: int, ask: Ask) -> Spelling | None:
    """None unless the ids are known to be complete."""
    ids, lead_ids = transcript.ids, transcript.end_of_prompt(LEAD_TOKENS)
    lead = await detokenize(like, lead_ids, ask)
    if lead is None:
        is_same = (
            not transcript.has_reasoning and await _tokenize(like, transcript.text, ask) == ids
        )
        return Spelling("", 0) if is_same else None
    for partial in range(min(MAX_TOKENS_IN_A_CHARACTER, len(ids))):
        text = await detokenize(like, lead_ids + ids[: len(ids) - partial], ask)
        if text is None or not text.startswith(lead) or _HARMONY in text:
            return None
        if not text.endswith("\ufffd") or transcript.text.endswith("\ufffd"):
            untold = _text_after(transcript, text, len(lead))
            if untold is None or len(untold) > lag + MAX_HELD_CHARACTERS or _MARKUP.search(untold):
                return None
            return Spelling(untold, partial)
    return None


async def detokenize(like: Request, ids: list[int], ask: Ask) -> str | None:
    reply = await ask(like.aside(DETOKENIZE, tokens=ids)) or {}
    text = reply.get("prompt", reply.get("text"))  # vLLM's name, and SGLang's
    return text if isinstance(text, str) else None


async def _tokenize(like: Request, text: str, ask: Ask) -> object:
    """For an engine without /detokenize. One that gives an answer's ids gives a prompt's too."""
    fields = {"max_tokens": 1, "add_special_tokens": False, "return_token_ids": True}
    reply = await ask(like.aside(COMPLETIONS, prompt=text, **fields))
    return reply and Chunk(reply).choice.get("prompt_token_ids")


def _text_after(transcript: Transcript, text: str, at: int) -> str | None:
    """What follows in `text` on all that the client was told, if that is there from `at` on."""
    for number, told in enumerate(transcript.parts):
        markers = None if _MARKERS.match(told) else _MARKERS.match(text, at)
        start = markers.end() if markers else at
        # Without the markers around its reasoning, the model would not know where it is.
        if transcript.has_reasoning and not _LAST_MARKER.search(text, at if number else 0, start):
            return None
        if told.strip():  # a parser may trim the start of a part
            start += max(0, _indent(text[start:]) - _indent(told))
        end = _end_of(told, text, start)
        if end is None and not transcript.has_reasoning:
            end = _end_of(told, text, at)  # without a parser, blanks among the markers are told
        if end is None:
            return None
        at = end
    return text[at:]


def _end_of(told: str, text: str, at: int) -> int | None:
    matched = 0
    for number, piece in enumerate(_BY_MARKERS.split(text[at:])):
        wanted = told[matched : matched + len(piece)]
        if piece.startswith(wanted):
            matched += len(wanted)
            if matched == len(told):
                return at + len(wanted)
        elif number % 2 == 0:  # no marker
            return None
        at += len(piece)
    return None


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
