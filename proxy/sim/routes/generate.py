"""/inference/v1/generate: token ids in, token ids out."""

import msgspec

from proxy.core.aliases import Json
from proxy.sim.ask import Ask, TokenIds
from proxy.sim.choice import Choice, Delta
from proxy.sim.routes.answer import Answer, counts, shared_fields

_SAMPLING_FIELDS = {"max_tokens", "min_tokens", "n", "ignore_eos", "stop"}
_NO_DETAILS = {"prompt_tokens_details": None, "completion_tokens_details": None}


class GenerateAnswer(Answer):
    id_prefix = "generate-tokens-"

    def read(self, body: Json) -> Ask:
        sampling = body["sampling_params"]
        fields = shared_fields(body, "stream_options", "return_token_ids")
        fields |= {name: sampling[name] for name in sampling.keys() & _SAMPLING_FIELDS}
        fields["prompt"] = msgspec.convert(body["token_ids"], TokenIds)
        ask = msgspec.convert(fields, UnlimitedAsk, strict=False)
        ask.check("prompt")
        return ask

    def whole(self) -> Json:
        return {
            "request_id": self.id,
            "model": self.model,
            "created": self.created,
            "usage": self.usage() | {"completion_tokens_details": None},
            **dict.fromkeys(("prompt_logprobs", "prompt_token_id_logprobs")),
            "prompt_token_ids": self.prompts[0] if self.gives_ids else None,
            **dict.fromkeys(("mm_placeholders", "metrics")),
            "kv_transfer_params": self.transfer_params,
            "ec_transfer_params": None,
            "output_mode": "tokens",
            "choices": [_entry(choice, choice.take()) for choice in self.choices],
        }

    def delta_events(self, choice: Choice, delta: Delta) -> list[Json]:
        event: Json = {"request_id": self.id, "usage": None}
        if self.ask.streams("continuous_usage_stats"):
            event["usage"] = counts(self.prompt_tokens, choice.generated) | _NO_DETAILS
        if self.gives_ids and delta.is_first:
            event["prompt_token_ids"] = choice.prompt
        return [event | {"output_mode": "tokens", "choices": [_entry(choice, delta)]}]

    def closing_events(self) -> list[Json]:
        event = {
            "request_id": self.id,
            "usage": self.usage(),
            "output_mode": "tokens",
            "choices": [],
        }
        return [event] if self.ask.streams("include_usage") else []


class UnlimitedAsk(Ask):
    """Unlike a completion, this route has no default of 16 tokens."""

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


def _entry(choice: Choice, delta: Delta) -> Json:
    return {
        "index": choice.index,
        "finish_reason": choice.finish_reason,
        "stop_reason": choice.stop_reason,
        "token_ids": delta.ids,
        **dict.fromkeys(("routed_experts", "sampling_mask", "weight_versions", "logprobs")),
    }
