"""A request to generate. Every route's body is turned into this one form."""

import random
from typing import Annotated, Any, TypedDict

import msgspec

from proxy.core.aliases import Json
from proxy.sim.errors import EngineError
from proxy.sim.model import Sampling, ToolUse
from proxy.sim.settings import SimSettings
from proxy.sim.template import has_media, render_chat
from proxy.sim.tokens import tokenize

TokenIds = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]
MAX_LOGPROBS = 20


class StreamOptions(TypedDict, total=False):
    include_usage: bool | None
    continuous_usage_stats: bool | None


class Ask(msgspec.Struct):
    model: str | None = None
    prompt: str | list[Any] | None = None
    messages: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    n: int | None = 1
    ignore_eos: bool = False
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    truncate_prompt_tokens: int | None = None
    include_stop_str_in_output: bool = False
    temperature: float | None = None
    seed: int | None = None
    presence_penalty: float | None = 0
    frequency_penalty: float | None = 0
    logit_bias: dict[str, float] | None = None
    response_format: Json | None = None
    parallel_tool_calls: bool | None = True
    echo: bool | None = False
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = False
    cache_salt: str | None = None
    kv_transfer_params: Json | None = None
    bootstrap_host: str | list[str] | None = None
    bootstrap_port: int | list[int] | None = None
    bootstrap_room: int | list[int] | None = None

    @property
    def limit(self) -> int | None:
        given = (self.max_completion_tokens, self.max_tokens, None if self.messages else 16)
        return next((limit for limit in given if limit is not None), None)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def params(self) -> Json:
        return self.kv_transfer_params or {}

    def streams(self, option: str) -> bool:
        """Continuous usage counts only together with include_usage, as on vLLM."""
        options = self.stream_options or {}
        return bool(options.get("include_usage") and options.get(option))

    @property
    def sampling(self) -> Sampling:
        """It is greedy unless it is given a temperature."""
        seed = random.getrandbits(32) if self.seed in (None, -1) else self.seed
        penalties = self.presence_penalty or 0, self.frequency_penalty or 0
        return Sampling(seed if self.temperature else None, *penalties, self.logit_bias or {})

    def tool_use(self, settings: SimSettings) -> ToolUse:
        if (self.response_format or {}).get("type", "text") != "text":
            return "json"
        if not (self.messages and self.tools) or self.tool_choice == "none":
            return "none"
        if self.tool_choice not in (None, "auto"):
            return "forced"
        return "chosen" if settings.calls_tools else "none"

    def tool_name(self) -> str:
        tool = self.tool_choice if isinstance(self.tool_choice, dict) else (self.tools or [{}])[0]
        return str(tool.get("function", {}).get("name", "tool"))

    def prompts(self, settings: SimSettings) -> list[list[int]]:
        """As on vLLM up to 0.31, -1 keeps what leaves room for the answer."""
        kept = self.truncate_prompt_tokens or 0
        kept = settings.max_model_len - (self.limit or 0) if kept < 0 else kept
        return [each[-kept:] for each in self._whole_prompts(settings)]

    def _whole_prompts(self, settings: SimSettings) -> list[list[int]]:
        if self.messages is not None:
            return [self._chat_prompt(self.messages, settings)]
        is_batch = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_batch else [self.prompt]
        return [
            tokenize(each) if isinstance(each, str) else msgspec.convert(each, TokenIds)
            for each in prompts
        ]

    def check(self, needed: str) -> None:
        """What vLLM checks before its handler runs."""
        if not getattr(self, needed):
            raise EngineError(400, f"{needed} is required", f"body.{needed}")
        if self.stream_options and not self.stream:
            raise EngineError(400, "stream_options needs stream=true", "stream_options")
        if "" in self.stops:
            raise EngineError(400, "a stop string is empty", "stop")
        if max(self.logprobs or 0, self.top_logprobs or 0) > MAX_LOGPROBS:
            raise EngineError(400, f"at most {MAX_LOGPROBS} logprobs are given", "logprobs")

    def _chat_prompt(self, messages: list[Json], settings: SimSettings) -> list[int]:
        ids = self.params.get("prompt_token_ids")
        is_ignored = settings.ignore_prompt_ids or settings.is_sglang
        if ids is not None and not (is_ignored or self.echo or has_media(messages)):
            return list(msgspec.convert(ids, TokenIds))
        text = render_chat(
            messages,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            thinks=settings.reasoning,
        )
        return tokenize(text)
