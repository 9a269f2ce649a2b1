"""The two ways to ask an engine for the rest of an answer. Each gives None where it would err."""

import re
from typing import Any, NamedTuple

from msgspec import Raw

from proxy.aliases import Json
from proxy.relay.answer import Ask
from proxy.relay.body import Body, Fields, decode_or
from proxy.relay.continuation.chunk import REASONING_FIELDS
from proxy.relay.continuation.options import Options
from proxy.relay.continuation.seam import Seam
from proxy.relay.continuation.transcript import Transcript
from proxy.relay.request import Request
from proxy.relay.routes import DETOKENIZE

MAX_TOKENS_IN_A_CHARACTER = 4
COMPARED_CHARACTERS = 16
MAX_HELD_CHARACTERS = 64  # by a parser

# Held-back text with one of these may begin a marker that the engine's parser would have taken.
_MARKUP = re.compile(r"[<>\[\]{◁]")
# vLLM's parser for gpt-oss cannot start in the middle of a message.
_HARMONY = "<|channel|>"


class Resumption(NamedTuple):
    request: Request | None  # None if the limit is spent
    seam: Seam


class Methods:
    def __init__(self, first: Request, options: Options, transcript: Transcript) -> None:
        self._first = first
        self._options = options
        self._transcript = transcript
        self._prompt_tokens: int | None = None
        self._are_ids_ahead = False  # of the text
        self._are_ids_unchecked = False
        self._generated = 0
        # The first one that works. Once an answer has gone on by text, its ids no longer fit.
        self._left = [Methods._from_ids, Methods._from_text]

    async def resume(self, ask: Ask) -> Resumption | None:
        while self._left and self._transcript.is_just_text:
            if resumption := await self._left[0](self, ask):
                return resumption
            self.give_up_current()
        return None

    def give_up_current(self) -> None:
        self._are_ids_ahead |= self._are_ids_unchecked
        self._are_ids_unchecked = False
        del self._left[0]

    def are_sure_to_work(self) -> bool:
        """Whether a stream can be ended on purpose. An engine may ignore a chat's ids."""
        transcript, options = self._transcript, self._options
        are_ids_exact = self._has_ids() and not self._may_hold_text_back()
        has_fallback = self._is_text_enough() and (are_ids_exact or not options.sees_tokens)
        return transcript.is_just_text and (has_fallback or (are_ids_exact and not options.is_chat))

    def _may_hold_text_back(self) -> bool:
        """For a stop string, in a parser, or inside a character."""
        transcript, options = self._transcript, self._options
        has_parser = options.may_call_tools or transcript.has_reasoning
        return bool(options.lag) or has_parser or not transcript.ends_cleanly

    def _has_ids(self) -> bool:
        transcript = self._transcript
        return bool(transcript.prompt_ids) and transcript.has_all_ids and not self._options.echoes

    def _is_text_enough(self) -> bool:
        options, first = self._options, self._first.body
        return not (
            # The text lacks the markers around reasoning.
            self._transcript.has_reasoning
            or options.hides_reasoning
            # Tokens whose text was held back would be told twice.
            or (options.sees_tokens and (options.lag or self._are_ids_ahead))
            or first.is_set("truncate_prompt_tokens")
            or not (options.is_chat or _text_prompt(first) is not None)
        )

    async def _from_ids(self, ask: Ask) -> Resumption | None:
        transcript = self._transcript
        if not self._has_ids():
            return None
        untold = await self._align_ids_with_text(ask)
        if untold is None:
            self._are_ids_ahead = True
            return None
        prompt, generated = transcript.prompt, transcript.ids
        context = prompt + generated
        body = self._first.body.changed(without=("truncate_prompt_tokens",))
        body = body if self._options.is_chat else body.changed(prompt=context)
        return self._resumption(body, context, len(prompt), len(generated), untold)

    async def _align_ids_with_text(self, ask: Ask) -> str | None:
        """Returns the text that the ids hold and the client lacks, or None if that is unclear.

        Ids that end inside a character are cut back: vLLM would repeat the whole prompt.
        """
        transcript, options = self._transcript, self._options
        self._are_ids_unchecked = False
        if not self._may_hold_text_back():
            return ""
        ids, told = transcript.ids, transcript.text
        for extra in range(min(MAX_TOKENS_IN_A_CHARACTER, len(ids))):
            text = await detokenize(self._first, ids[: len(ids) - extra], ask)
            if text is None:
                self._are_ids_unchecked = not (options.lag or options.may_call_tools)
                return "" if self._are_ids_unchecked else None
            if not text.endswith("\ufffd") or told.endswith("\ufffd"):
                break
        else:
            return None
        untold = _text_after(told, text, options.lag)
        if untold is None or _HARMONY in text or (extra and options.sees_tokens):
            return None
        transcript.drop_ids(extra)
        return untold

    async def _from_text(self, ask: Ask) -> Resumption | None:
        transcript, options, first = self._transcript, self._options, self._first.body
        extend = _extend_chat if options.is_chat else _extend_prompt
        body = extend(first, transcript.text, options.echoes) if self._is_text_enough() else None
        if body is None:
            return None
        if transcript.prompt_ids:
            self._prompt_tokens = transcript.prompt_ids.count(b",") + 1
        prompt = self._prompt_tokens = self._prompt_tokens or await self._count(first, ask)
        context = prompt and await self._count(body, ask)
        # Tokens without text are lost to this method, so it could go round for ever on them.
        if not (prompt and context) or context - prompt <= self._generated:
            return None
        self._generated = context - prompt
        return self._resumption(body, None, prompt, self._generated, "")

    async def _count(self, body: Body, ask: Ask) -> int | None:
        """An event may hold any number of tokens, so only an engine can count them."""
        unwanted = ("stream_options", "echo", "return_token_ids")
        body = body.changed(without=unwanted, stream=False, **self._first.route.one_token(body))
        usage = (await ask(self._first._replace(body=body)) or {}).get("usage") or {}
        count = usage.get("prompt_tokens")
        return count if isinstance(count, int) else None

    def _resumption(
        self, body: Body, ids: list[int] | None, prompt: int, generated: int, untold: str
    ) -> Resumption:
        options, transcript = self._options, self._transcript
        longest_stop = max(map(len, options.stops), default=1)
        min_tokens = max(0, options.min_tokens - generated)
        limits: Json = {}
        if options.limit is not None:
            limits["max_tokens"] = options.limit - generated
            if "max_completion_tokens" in body.fields:
                limits["max_completion_tokens"] = limits["max_tokens"]
        if options.min_tokens:
            limits["min_tokens"] = min_tokens
        is_reasoning = transcript.field in REASONING_FIELDS
        seam = Seam(
            prompt_tokens=prompt,
            generated=generated,
            reasoning_tokens=generated if is_reasoning else transcript.reasoning_tokens,
            text_offset=transcript.text_offset,
            told=transcript.text[-longest_stop:],
            untold=untold,
            stops=options.stops if min_tokens < longest_stop else [],
            min_tokens=min_tokens,
            unchecked_text=transcript.text if self._are_ids_unchecked else "",
            includes_stop=options.includes_stop,
        )
        if limits.get("max_tokens", 1) < 1:
            return Resumption(None, seam)
        body = body.changed(without=("echo", "return_prompt_text"), **limits)
        return Resumption(self._first._replace(body=body, prompt_ids=ids), seam)


async def detokenize(like: Request, ids: list[int], ask: Ask) -> str | None:
    model = {name: raw for name, raw in like.body.fields.items() if name == "model"}
    request = Request(DETOKENIZE, b"", like.headers, Body(model).changed(tokens=ids))
    text = (await ask(request) or {}).get("prompt")
    return text if isinstance(text, str) else None


def _text_after(told: str, text: str, lag: int) -> str | None:
    """What follows, in the text of the ids, on the text that the client was told."""
    tail = told[-COMPARED_CHARACTERS:].lstrip()
    start = text.rfind(tail, 0, len(text) - lag)
    untold = text[start + len(tail) :]
    is_plain = start >= 0 and len(untold) <= lag + MAX_HELD_CHARACTERS
    return untold if is_plain and not _MARKUP.search(untold) else None


def _text_prompt(body: Body) -> str | None:
    """None if it is token ids, which text cannot follow."""
    return decode_or(None, next(iter(body.prompts()), None), str)


def _extend_prompt(body: Body, text: str, is_echoed: bool) -> Body | None:
    prompt = _text_prompt(body) or ""
    return body.changed(prompt=prompt + (text.removeprefix(prompt) if is_echoed else text))


def _extend_chat(body: Body, text: str, is_echoed: bool) -> Body | None:
    messages: list[Any] = body.get("messages", [], list[Raw])
    last: Fields = decode_or({}, messages[-1], Fields)
    is_assistants = decode_or("", last.get("role"), str) == "assistant"
    content: str | list[Json] = decode_or([], last.get("content"), str | list[Json])
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if is_echoed and is_assistants:
        text = text.removeprefix("\n".join(part.get("text", "") for part in parts))
    if not body.get("continue_final_message", False, bool):
        messages.append({"role": "assistant", "content": text})
    elif is_assistants and parts and "text" in parts[-1]:
        parts[-1]["text"] += text
        messages[-1] = {**last, "content": parts[0]["text"] if isinstance(content, str) else parts}
    else:
        return None  # a user's message is never edited
    return body.changed(messages=messages, continue_final_message=True, add_generation_prompt=False)
