"""The requests that the simulated engine reads, and its answers, in vLLM's shapes."""

import dataclasses
import time
from typing import Any

import msgspec

from proxy.sim import model
from proxy.sim.cache import BLOCK_TOKENS

Json = dict[str, Any]

FINGERPRINT = "pd-proxy-sim"


class EngineError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        kinds = {404: "NotFoundError", 429: "RateLimitError", 503: "ServiceUnavailableError"}
        kind = kinds.get(status, "BadRequestError" if status < 500 else "InternalServerError")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class Ask(msgspec.Struct):
    model: str | None = None
    prompt: str | list[Any] | None = None
    messages: list[Json] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    n: int | None = 1
    ignore_eos: bool = False
    stream: bool | None = False
    stream_options: Json | None = None
    return_token_ids: bool | None = False
    cache_salt: str | None = None
    kv_transfer_params: Json | None = None

    @property
    def limit(self) -> int | None:
        given = (self.max_completion_tokens, self.max_tokens, None if self.messages else 16)
        return next((limit for limit in given if limit is not None), None)

    def prompts(self) -> list[list[int]]:
        if self.messages is not None:
            return [model.tokenize(model.render_chat(self.messages))]
        is_batch = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_batch else [self.prompt]
        return [
            model.tokenize(each) if isinstance(each, str) else msgspec.convert(each, list[int])
            for each in prompts
        ]


def read_ask(data: bytes, is_chat: bool) -> tuple[Ask, list[list[int]]]:
    """What vLLM checks before its handler runs."""
    needed = "messages" if is_chat else "prompt"
    try:
        ask = msgspec.json.decode(data, type=Ask, strict=False)
        ask.messages = ask.messages if is_chat else None
        if not getattr(ask, needed):
            raise EngineError(400, f"{needed} is required", f"body.{needed}")
        prompts = ask.prompts()
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as problem:
        raise EngineError(400, f"invalid request: {problem}") from None
    if ask.stream_options and not ask.stream:
        raise EngineError(400, "stream_options needs stream=true", "stream_options")
    return ask, prompts


@dataclasses.dataclass
class Choice:
    index: int
    prompt: list[int]
    pieces: list[str] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | None = None


class Answer:
    """Writes one request's choices as a reply, or as the events of a stream."""

    def __init__(self, ask: Ask, request_id: str, model_name: str) -> None:
        self.id = ("chatcmpl-" if ask.messages else "cmpl-") + request_id
        self.choices: list[Choice] = []
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.transfer_params: Json | None = None
        self._ask = ask
        self._is_chat = ask.messages is not None
        self._head = {"id": self.id, "object": "", "created": int(time.time()), "model": model_name}

    def whole(self) -> Json:
        reply = self._envelope("chat.completion", [self._whole(each) for each in self.choices])
        reply |= {"service_tier": None, "system_fingerprint": FINGERPRINT, "usage": self._usage()}
        reply["usage"]["prompt_tokens_details"]["multimodal_tokens"] = None
        reply["usage"]["completion_tokens_details"] = None
        if self._is_chat:
            reply |= {"prompt_logprobs": None, **self._chat_prompt(self.choices[0])}
        return reply | {
            "kv_transfer_params": self.transfer_params,
            "ec_transfer_params": None,
            "metrics": None,
        }

    def role_events(self) -> list[Json]:
        delta = {"delta": {"role": "assistant", "content": ""}}
        return [
            self._chunk([{"index": each.index, **delta, "logprobs": None, "finish_reason": None}])
            | self._chat_prompt(each)
            for each in (self.choices if self._is_chat else ())
        ]

    def token_event(self, choice: Choice, piece: str) -> Json:
        ending: Json = {"logprobs": None, "finish_reason": choice.finish_reason}
        if choice.finish_reason or not self._is_chat:
            ending["stop_reason"] = choice.stop_reason
        if self._is_chat:
            entry = {"index": choice.index, "delta": {"content": piece} if piece else {}, **ending}
        else:
            prompt = self._ids(choice.prompt) if len(choice.pieces) <= 1 else None
            entry = {"index": choice.index, "text": piece, **ending, "prompt_token_ids": prompt}
        event = self._chunk([entry | {"token_ids": self._ids(model.tokenize(piece))}])
        if choice.finish_reason and not self._wants_usage():
            event["system_fingerprint"] = FINGERPRINT
        return event

    def usage_events(self) -> list[Json]:
        event = self._chunk([]) | {"usage": self._usage(), "system_fingerprint": FINGERPRINT}
        return [event] if self._wants_usage() else []

    def _whole(self, choice: Choice) -> Json:
        text = "".join(choice.pieces)
        ids = [each for piece in choice.pieces for each in model.tokenize(piece)]
        common = {
            "index": choice.index,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "token_ids": self._ids(ids),
            "routed_experts": None,
        }
        if not self._is_chat:
            prompt = {"prompt_logprobs": None, "prompt_token_ids": self._ids(choice.prompt)}
            return {"text": text, **common, **prompt}
        unused = dict.fromkeys(("refusal", "annotations", "audio", "function_call", "reasoning"))
        return {"message": {"role": "assistant", "content": text, **unused}, **common}

    def _usage(self) -> Json:
        generated = sum(len(choice.pieces) for choice in self.choices)
        created = max(0, self.prompt_tokens // BLOCK_TOKENS * BLOCK_TOKENS - self.cached_tokens)
        details = {"cached_tokens": self.cached_tokens, "created_cache_tokens": created}
        if self._ask.stream and not self._is_chat:
            del details["created_cache_tokens"]
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + generated,
            "completion_tokens": generated,
            "prompt_tokens_details": details,
        }

    def _chunk(self, choices: list[Json]) -> Json:
        return self._envelope("chat.completion.chunk", choices)

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        kind = chat_kind if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _chat_prompt(self, choice: Choice) -> Json:
        return {"prompt_token_ids": self._ids(choice.prompt), "prompt_text": None}

    def _ids(self, ids: list[int]) -> list[int] | None:
        return ids if self._ask.return_token_ids else None

    def _wants_usage(self) -> bool:
        return bool((self._ask.stream_options or {}).get("include_usage"))
