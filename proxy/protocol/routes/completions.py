"""The routes whose answers have `choices`, and whose streams end with [DONE]."""

from typing import Any

import msgspec

from proxy.core.aliases import Json
from proxy.protocol.body import Body, decode_or
from proxy.protocol.routes.base import (
    Kind,
    Obstacle,
    Route,
    error_event_failure,
    interruption,
    without_early_end,
)

# Options that need more of a prefill than its KV, or use that twice, with their usual values.
_UNTRANSFERABLE = {
    "n": b"1",
    "best_of": b"1",
    "use_beam_search": b"false",
    "prompt_embeds": b"null",
    "prompt_logprobs": b"null",
    "prompt_logprob_token_ids": b"null",
    "skip_reading_prefix_cache": b"false",
    "trace_decode_token_ids": b"null",
}
_FOR_EACH_PROMPT = ("lora_path", "rid", "cache_salt", "extra_key")  # SGLang takes lists of these


class _Choice(msgspec.Struct):
    delta: Json | None = None
    finish_reason: str | None = None
    stop_reason: Any = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    error: Any = None


class _WithChoices(Route):
    signs = (b"[DONE]", b'"error"', b'"recomputed"', b'"abort"', b'"cached_tokens"')
    obeys_rank = True

    def sampling(self, body: Body) -> Body:
        return body

    def count_prompts(self, body: Body) -> int:
        return body.count_prompts("prompt")

    def count_choices(self, body: Body) -> int:
        return max(1, self.sampling(body).get("n", 1, int))

    def count_sequences(self, body: Body) -> int:
        candidates = max(self.count_choices(body), self.sampling(body).get("best_of", 1, int))
        return self.count_prompts(body) * candidates

    def can_take_apart(self, body: Body) -> bool:
        options = self.sampling(body)
        compete = options.is_set("best_of", besides=b"1") or options.is_on("use_beam_search")
        are_listed = self.count_prompts(body) == max(1, len(body.prompts()))
        return self.generates and are_listed and not (compete or body.is_set("prompt_embeds"))

    def one_choice(self, body: Body, index: int) -> Body:
        """With the seed that vLLM would give it. To vLLM, -1 is none."""
        prompt, choice = divmod(index, max(1, body.get("n", 1, int)))
        if len(prompts := body.prompts()) > 1:
            lists: dict[str, list[Any]] = {
                name: body.get(name, [], list[Any]) for name in _FOR_EACH_PROMPT
            }
            own = {name: each[prompt] for name, each in lists.items() if len(each) > prompt}
            body = body.changed(without=(), prompt=prompts[prompt], **own)
        if index and (rid := body.get("rid", "", str)):
            body = body.changed(rid=f"{index}-{rid}")  # SGLang refuses one that is in use
        seed: int = body.get("seed", -1, int)
        return body.changed(without=("n",), **({} if seed == -1 else {"seed": seed + choice}))

    def output_limit(self, body: Body) -> int:
        return super().output_limit(self.sampling(body))

    def with_usage(self, body: Body) -> Body:
        if not body.is_streamed or body.streams_usage:
            return body
        return body.changed(stream_options={"include_usage": True})

    def obstacle(self, body: Body, *, batches: bool = False) -> Obstacle | None:
        options = self.sampling(body)
        for name in filter(_UNTRANSFERABLE.get, options.fields):
            if options.is_set(name, besides=_UNTRANSFERABLE[name]):
                is_listed = name == "n" and self.count_prompts(body) > 1
                return Obstacle("this `n` with several prompts" if is_listed else f"this `{name}`")
        if options.is_on("echo") and options.is_set("logprobs"):
            return Obstacle("the logprobs of a prompt")
        if not batches and self.count_prompts(body) > 1:
            return Obstacle("several prompts")
        return super().obstacle(body)

    def vllm_obstacle(self, body: Body) -> Obstacle | None:
        if self.sampling(body).get("truncate_prompt_tokens", 0, int) < 0:
            return Obstacle("a prompt that is cut to fit the answer; give a number of tokens")
        if body.is_on("echo") and "messages" in body.fields:
            return Obstacle("a chat with `echo`, for which vLLM computes the prompt's logprobs")
        return None

    def one_token(self, body: Body) -> Body:
        limits: Json = {"max_tokens": 1, "min_tokens": 1}
        if "max_completion_tokens" in body.fields:
            limits["max_completion_tokens"] = 1
        return without_early_end(body, **limits)

    def kind_of(self, data: bytes, body: Body) -> Kind:
        if data == b"[DONE]":
            return Kind.DONE
        chunk = decode_or(_Chunk(), data, _Chunk)
        if chunk.error:
            raise error_event_failure(data)
        for choice in chunk.choices:
            if choice.finish_reason:
                stops = self.sampling(body).fields.get("stop")
                if cut := interruption(choice.finish_reason == "abort", choice.stop_reason, stops):
                    raise cut
        is_preamble = chunk.choices and all(map(_is_only_a_role, chunk.choices))
        return Kind.PREAMBLE if is_preamble else Kind.OUTPUT


class Completions(_WithChoices):
    """Chat and text completions: the answers that can be continued."""

    def takes_prompt_ids(self, body: Body) -> bool:
        needs_text = body.prompt.has_media or body.is_on("return_prompt_text")
        return "chat" in self.path and not needs_text


class Generate(_WithChoices):
    """vLLM's token route, which keeps its options in `sampling_params`."""

    def sampling(self, body: Body) -> Body:
        return body.inner("sampling_params")

    def one_choice(self, body: Body, index: int) -> Body:
        options = super().one_choice(self.sampling(body), index)
        return body.changed(
            without=("request_id",) if index else (), sampling_params=options.fields
        )

    def one_token(self, body: Body) -> Body:
        return body.changed(sampling_params=super().one_token(self.sampling(body)).fields)


class Audio(_WithChoices):
    """Transcriptions and translations, which one engine does whole."""

    generates = obeys_rank = False
    takes_form = True

    def with_usage(self, body: Body) -> Body:
        return body


def _is_only_a_role(choice: _Choice) -> bool:
    said = [name for name, value in (choice.delta or {}).items() if value]
    return said == ["role"] and not choice.finish_reason
