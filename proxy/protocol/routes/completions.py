"""The routes whose answers have `choices`, and whose streams end with [DONE]."""

from typing import Any

import msgspec

from proxy.core.aliases import Json
from proxy.protocol.body import Body, decode_or
from proxy.protocol.routes.base import Kind, Route, error_event_failure, interruption

_UNUSUAL = frozenset(("prompt_logprobs", "echo", "n", "best_of", "use_beam_search"))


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

    def count_choices(self, body: Body) -> int:
        return self.sampling(body).get("n", 1, int)

    def one_choice(self, body: Body, index: int) -> Body:
        """With the seed that vLLM would give it. To vLLM, -1 is none."""
        seed: int = body.get("seed", -1, int)
        return body.changed(without=("n",), **({} if seed == -1 else {"seed": seed + index}))

    def with_usage(self, body: Body) -> Body:
        options: Json = body.get("stream_options", {}, Json)
        if not body.get("stream", False, bool) or options.get("include_usage"):
            return body
        return body.changed(stream_options={"include_usage": True})

    def can_split(self, body: Body, *, batches: bool = False) -> bool:
        options = self.sampling(body)
        if _UNUSUAL.isdisjoint(options.fields) and "prompt_embeds" not in body.fields:
            return batches or len(body.prompts()) <= 1
        wants_prompt_logprobs = options.is_set("prompt_logprobs") or (
            options.is_set("echo") and options.is_set("logprobs")
        )
        has_several_choices = (
            options.is_set("n", besides=b"1")
            or options.is_set("best_of", besides=b"1")
            or options.is_set("use_beam_search")
        )
        if wants_prompt_logprobs or has_several_choices or body.is_set("prompt_embeds"):
            return False
        return batches or len(body.prompts()) <= 1

    def one_token(self, body: Body) -> Json:
        limits = {"max_tokens": 1, "min_tokens": 1}
        if "max_completion_tokens" in body.fields:
            limits["max_completion_tokens"] = 1
        return limits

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


class Generate(_WithChoices):
    """vLLM's token route, which keeps its options in `sampling_params`."""

    def sampling(self, body: Body) -> Body:
        return body.inner("sampling_params")

    def one_choice(self, body: Body, index: int) -> Body:
        options = super().one_choice(self.sampling(body), index)
        return body.changed(
            without=("request_id",) if index else (), sampling_params=options.fields
        )

    def one_token(self, body: Body) -> Json:
        return {"sampling_params": self.sampling(body).changed(max_tokens=1, min_tokens=1).fields}


class Audio(_WithChoices):
    """Transcriptions and translations, which one engine does whole."""

    generates = obeys_rank = False
    takes_form = True

    def can_split(self, body: Body, *, batches: bool = False) -> bool:
        return False

    def with_usage(self, body: Body) -> Body:
        return body


def _is_only_a_role(choice: _Choice) -> bool:
    said = [name for name, value in (choice.delta or {}).items() if value]
    return said == ["role"] and not choice.finish_reason
