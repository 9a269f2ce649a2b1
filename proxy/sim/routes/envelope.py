"""What chat and completions share: everything around their choices."""

from proxy.core.aliases import Json
from proxy.sim.choice import Choice
from proxy.sim.routes.answer import FINGERPRINT, Answer, counts


class EnvelopedAnswer(Answer):
    chunk_kind: str

    def reply(self, kind: str, choices: list[Json], **extras: object) -> Json:
        usage = self.usage(created_cache_tokens=self.created_cache_tokens, multimodal_tokens=None)
        return self._envelope(kind, choices) | {
            "service_tier": None,
            "system_fingerprint": FINGERPRINT,
            "usage": usage | {"completion_tokens_details": None},
            **extras,
            "kv_transfer_params": self.transfer_params,
            "ec_transfer_params": None,
            "metrics": None,
        }

    def chunk(self, choice: Choice, entry: Json, **usage_extras: None) -> Json:
        event = self._envelope(self.chunk_kind, [{"index": choice.index, **entry}])
        if self.ask.streams("continuous_usage_stats"):
            event["usage"] = counts(len(choice.prompt), choice.generated) | usage_extras
        if choice.finish_reason and not self.ask.streams("include_usage"):
            event["system_fingerprint"] = FINGERPRINT
        return event

    def usage_events(self, **details: int) -> list[Json]:
        ending = {"usage": self.usage(**details), "system_fingerprint": FINGERPRINT}
        event = self._envelope(self.chunk_kind, []) | ending
        return [event] if self.ask.streams("include_usage") else []

    def if_asked(self, ids: list[int]) -> list[int] | None:
        return ids if self.gives_ids else None

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}
