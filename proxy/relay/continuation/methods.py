"""The ways to ask an engine for the rest of a completion. Each gives None where it would err.

Nothing in a stream shows that ids are missing: an engine may skip the event of a token whose text
a parser holds back, and send that text with a later token's id. So ids count only once an engine
has turned them back into all of the text that the client was told.
"""

import copy
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from proxy.core.aliases import Json
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.protocol.routes import COMPLETIONS
from proxy.relay.answer import Ask
from proxy.relay.continuation.chunk import REASONING_FIELDS, Chunk
from proxy.relay.continuation.options import Options
from proxy.relay.continuation.parts import Part, calls_of, text_of
from proxy.relay.continuation.resuming import (
    CONFUSES_PARSER,
    context_for,
    count_prompt,
    detokenize,
    extended,
    has_penalties,
    is_greedy,
    is_repeatable,
    takes_ids,
    with_penalties,
)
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


class ResumePoint:
    """Joins a continuation's events to the answer so far."""

    def __init__(
        self,
        request: Request | None,  # for the rest; None if the limit is spent
        options: Options,
        transcript: Transcript,
        prompt_tokens: int,  # of the client's own request
        generated: int,
        untold: str,  # the end of the text, which the engine held back
    ) -> None:
        self.request, self.untold = request, untold
        # The parts in its prompt, if the engine may have others to repeat.
        self.given: Sequence[Part] | None = None
        self.cached_tokens: int | None = None  # as the first prefiller counted them
        self.prompt_tokens, self.generated = prompt_tokens, generated
        is_reasoning = transcript.field in REASONING_FIELDS
        self.reasoning_tokens = generated if is_reasoning else transcript.reasoning_tokens
        self.text_offset = transcript.text_offset
        self.told = transcript.text[-options.longest_stop :]
        self.min_tokens = max(0, options.min_tokens - generated)  # before a stop string counts
        self.stops = options.stops if self.min_tokens < options.longest_stop else []
        self.includes_stop = options.includes_stop
        # How much new text may still complete a stop string that began before the resume point.
        self.reach = options.longest_stop - 1 if self.stops else 0

    @property
    def repeats_all(self) -> bool:
        return self.given is not None and not self.given

    def find_stop(self, new_text: str) -> tuple[str, str] | None:
        """A stop string that neither engine sees whole: the untold text up to it, and itself."""
        text, seam = self.told + self.untold + new_text, len(self.told + self.untold)
        starts = {s: text.find(s, max(0, seam - len(s) + 1), seam + len(s) - 1) for s in self.stops}
        matches = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if not matches:
            return None
        if self.min_tokens:  # with its text lagging, nothing says which token completed the match
            raise Failure(Fault.REJECTED, 502, "the answer broke off inside a stop string")
        end, start, stop = min(matches)
        return text[len(self.told) : end if self.includes_stop else start], stop

    def adjust(self, chunk: Chunk, head: Json) -> None:
        """Makes an event read as if the first engine had sent it."""
        chunk.fields |= head
        chunk.said.pop("role", None)
        chunk.hide("prompt_token_ids")
        logprobs = chunk.choice.get("logprobs") or {}
        if self.repeats_all:
            return
        if offsets := logprobs.get("text_offset"):
            logprobs["text_offset"] = [self.text_offset + offset for offset in offsets]
        if usage := chunk.fields.get("usage"):
            # What this engine found in its cache was mostly left there by the request itself.
            counted_by_it = usage.pop("prompt_tokens_details", None)
            usage |= {"prompt_tokens_details": {"cached_tokens": 0}} if counted_by_it else {}
            usage |= self.usage(usage.get("completion_tokens") or 0)
            if details := usage.get("completion_tokens_details"):
                counted = details.get("reasoning_tokens") or 0
                details["reasoning_tokens"] = self.reasoning_tokens + counted

    def usage(self, new_tokens: int) -> Json:
        generated = self.generated + new_tokens
        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + generated,
            "completion_tokens": generated,
        }
        if self.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        return usage


class Methods:
    def __init__(self, first: Request, options: Options, transcript: Transcript) -> None:
        self._first = first
        self._options = options
        self._transcript = transcript
        self._prompt_tokens: int | None = None
        self._are_ids_ahead = False  # of the text
        self._generated = 0
        self._left: list[_Method] | None = None

    async def resume(self, ask: Ask) -> ResumePoint | None:
        left = self._methods_left()
        while left and self._transcript.is_known:
            if point := await left[0](self, ask):
                return point
            self.give_up_current()
        return None

    async def rehearse(self, ask: Ask) -> bool:
        twin = copy.copy(self)
        twin._transcript, twin._left = copy.deepcopy(self._transcript), self._methods_left().copy()
        point = await twin.resume(ask)
        return bool(point and (not point.request or await takes_ids(point.request, ask)))

    def _methods_left(self) -> "list[_Method]":
        """The exact ones come first. After any other, an answer's ids no longer fit."""
        if self._left is None:
            body, exact = self._first.body, [Methods._from_ids, Methods._by_repeating]
            # A new engine starts a seed's random numbers, and the counts for penalties, anew.
            would_ids_differ = not is_greedy(body) or has_penalties(body)
            if not is_repeatable(self._first):
                exact.pop()
            elif would_ids_differ:
                exact.reverse()
            self._left = [*exact, Methods._from_text, Methods._by_template]
        return self._left

    def give_up_current(self) -> None:
        del self._methods_left()[0]

    def are_sure_to_work(self) -> bool:
        """Whether a stream can be ended on purpose. Its ids may be incomplete, or be ignored."""
        is_level = self._has_ids() and not self._may_hold_text_back()
        can_use_text = self._is_text_enough() and (is_level or not self._options.sees_tokens)
        can_repeat = self._transcript.is_known and Methods._by_repeating in self._methods_left()
        return can_use_text or can_repeat

    def _may_hold_text_back(self) -> bool:
        """For a stop string, in a parser, or inside a character."""
        transcript, options = self._transcript, self._options
        has_parser = options.may_call_tools or transcript.has_reasoning
        return bool(options.lag) or has_parser or not transcript.ends_cleanly

    def _has_ids(self) -> bool:
        transcript = self._transcript
        has_all = bool(transcript.prompt_ids.count) and transcript.has_all_ids
        return has_all and not self._options.echoes

    def _is_text_enough(self) -> bool:
        options, first = self._options, self._first.body
        return not (
            not self._transcript.is_just_text
            or options.has_grammar
            # The text lacks the markers around reasoning.
            or self._transcript.has_reasoning
            or options.hides_reasoning
            # Tokens whose text was held back would be told twice.
            or (options.sees_tokens and (options.lag or self._are_ids_ahead))
            or first.is_set("truncate_prompt_tokens")
            or not (options.is_chat or _text_prompt(first) is not None)
        )

    async def _from_ids(self, ask: Ask) -> ResumePoint | None:
        transcript, options = self._transcript, self._options
        if transcript.calls or self._is_grammar_under_way(transcript.parts):
            return None
        if not (self._has_ids() and await self._restore_prompt_ids(ask)):
            self._are_ids_ahead = self._has_ids() and self._may_hold_text_back()
            return None
        spelling = await spell(self._first, transcript, options.lag, ask)
        self._are_ids_ahead = any(spelling) if spelling else self._may_hold_text_back()
        if not spelling or (spelling.partial_ids and options.sees_tokens):
            return None
        transcript.drop_ids(spelling.partial_ids)
        context, prompt = transcript.context, transcript.prompt_ids.count
        body = self._first.body.changed(without=("truncate_prompt_tokens",))
        body = with_penalties(body, transcript.ids)
        body = body if options.is_chat else body.changed(prompt=Raw(context))
        return self._resume_point(body, context, prompt, transcript.count_ids(), spelling.untold)

    async def _by_repeating(self, ask: Ask) -> ResumePoint | None:
        point = ResumePoint(self._first, self._options, self._transcript, 0, 0, "")
        point.given, point.stops, point.reach = [], [], 0
        return point

    async def _by_template(self, ask: Ask) -> ResumePoint | None:
        first, options, told = self._first, self._options, self._transcript.parts
        is_unusual = options.echoes or options.extends_final_message or options.hides_reasoning
        is_unusual |= self._transcript.has_text_after_calls  # a template would move it before them
        if is_unusual or options.sees_tokens or not (options.is_chat and told):
            return None
        context = await context_for(first, told, _with_turn, ask)
        if not (context and context.ids):
            return context and await self._by_repeating(ask)
        if self._is_grammar_under_way(context.given):
            return None
        body, generated = with_penalties(first.body, context.answer_ids), len(context.answer_ids)
        point = self._resume_point(body, context.ids, context.prompt_tokens, generated, "")
        point.given, point.stops, point.reach = context.given, [], 0
        return point if point.request or not told[-1].is_half_a_call else None

    def _is_grammar_under_way(self, given: Sequence[Part]) -> bool:
        """It would start again. An engine applies it only after the reasoning."""
        return self._options.has_grammar and any(each.kind != "reasoning" for each in given)

    async def _from_text(self, ask: Ask) -> ResumePoint | None:
        transcript, options, first = self._transcript, self._options, self._first.body
        extend = _extend_chat if options.is_chat else _extend_prompt
        body = extend(first, transcript.text, options) if self._is_text_enough() else None
        if body is None:
            return None
        known = transcript.prompt_ids.count or self._prompt_tokens
        prompt = self._prompt_tokens = known or await self._count(first, ask)
        context = prompt and await self._count(body, ask)
        # Tokens without text are lost to this method, so it could go round for ever on them.
        if not (prompt and context) or context - prompt <= self._generated:
            return None
        self._generated = context - prompt
        return self._resume_point(body, None, prompt, self._generated, "")

    async def _count(self, body: Body, ask: Ask) -> int | None:
        """An event may hold any number of tokens, so only an engine can count them."""
        return await count_prompt(self._first.with_body(body), ask)

    async def _restore_prompt_ids(self, ask: Ask) -> bool:
        """The prefill that this takes is not lost, since the continuation finds it cached."""
        prompt_ids = self._transcript.prompt_ids
        if not prompt_ids.kept:
            reply = await self._one_token(self._first.body, ask)
            ids = reply.get("prompt_token_ids") or Chunk(reply).choice.get("prompt_token_ids")
            prompt_ids.restore(msgspec.json.encode(ids))
        return bool(prompt_ids.kept)

    async def _one_token(self, body: Body, ask: Ask) -> Json:
        body = self._first.route.one_token(body)
        body = body.changed(without=("stream_options", "echo"), stream=False)
        return await ask(self._first.with_body(body)) or {}

    def _resume_point(
        self, body: Body, ids: bytes | None, prompt: int, generated: int, untold: str
    ) -> ResumePoint:
        request = None
        if (limits := self._options.limits_after(generated)) is not None:
            body = body.changed(without=("echo", "return_prompt_text"), **limits)
            request = replace(self._first, body=body, prompt_ids=ids)
        return ResumePoint(request, self._options, self._transcript, prompt, generated, untold)


_Method = Callable[[Methods, Ask], Awaitable[ResumePoint | None]]


def _with_turn(body: Body, parts: Sequence[Part]) -> Body:
    turn: Json = {"role": "assistant", "content": text_of(parts, "text")}
    if reasoning := text_of(parts, "reasoning"):
        turn["reasoning"] = reasoning
    if calls := calls_of(parts):
        turn["tool_calls"] = [
            each.opening
            | {"type": "function", "function": {"name": each.name, "arguments": each.text}}
            for each in calls
        ]
    return extended(body, "messages", [turn])


def _text_prompt(body: Body) -> str | None:
    """None if it is token ids, which text cannot follow."""
    return decode_or(None, next(iter(body.prompts()), None), str)


def _extend_prompt(body: Body, text: str, options: Options) -> Body | None:
    prompt = _text_prompt(body) or ""
    return body.changed(prompt=prompt + (text.removeprefix(prompt) if options.echoes else text))


def _extend_chat(body: Body, text: str, options: Options) -> Body | None:
    messages: list[Any] = decode_or([], body.fields.get("messages"), list[Raw])
    last: Fields = decode_or({}, messages[-1], Fields)
    is_assistants = decode_or("", last.get("role"), str) == "assistant"
    content: str | list[Json] = decode_or([], last.get("content"), str | list[Json])
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if options.echoes and is_assistants:
        text = text.removeprefix("\n".join(part.get("text", "") for part in parts))
    if not options.extends_final_message:
        messages.append({"role": "assistant", "content": text})
    elif is_assistants and parts and "text" in parts[-1]:
        parts[-1]["text"] += text
        messages[-1] = {**last, "content": parts[0]["text"] if isinstance(content, str) else parts}
    else:
        return None  # a user's message is never edited
    return body.changed(messages=messages, continue_final_message=True, add_generation_prompt=False)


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
        if text is None or not text.startswith(lead) or CONFUSES_PARSER.search(text):
            return None
        if not text.endswith("\ufffd") or transcript.text.endswith("\ufffd"):
            untold = _text_after(transcript, text, len(lead))
            if untold is None or len(untold) > lag + MAX_HELD_CHARACTERS or _MARKUP.search(untold):
                return None
            return Spelling(untold, partial)
    return None


async def _tokenize(like: Request, text: str, ask: Ask) -> object:
    """For an engine without /detokenize. One that gives an answer's ids gives a prompt's too."""
    fields = {"max_tokens": 1, "add_special_tokens": False, "return_token_ids": True}
    reply = await ask(like.aside(COMPLETIONS, prompt=text, **fields))
    return reply and Chunk(reply).choice.get("prompt_token_ids")


def _text_after(transcript: Transcript, text: str, at: int) -> str | None:
    """What follows in `text` on all that the client was told, if that is there from `at` on."""
    for number, told in enumerate(each.text for each in transcript.parts):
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
