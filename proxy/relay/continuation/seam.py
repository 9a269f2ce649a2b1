"""Joins a continuation's events to the answer so far."""

import dataclasses
from typing import NamedTuple

from proxy.relay.continuation.chunk import Chunk
from proxy.relay.routes.base import Json


class Stop(NamedTuple):
    stop: str
    text_before: str  # that the client has yet to be told


@dataclasses.dataclass
class Seam:
    prompt_tokens: int  # of the client's own request
    generated: int  # tokens before the seam
    reasoning_tokens: int
    text_offset: int
    # The end of the text before the seam: what the client has, and what the engine held back.
    told: str
    untold: str
    stops: list[str]
    includes_stop: bool

    @property
    def reach(self) -> int:
        """How much new text may still complete a stop string that began before the seam."""
        return max(map(len, self.stops), default=1) - 1

    def find_stop(self, new_text: str) -> Stop | None:
        """A stop string across the seam, which neither engine can see."""
        text, seam = self.told + self.untold + new_text, len(self.told + self.untold)
        matches = [
            (start + len(stop), start, stop)
            for stop in self.stops
            if (start := text.find(stop, max(0, seam - len(stop) + 1), seam + len(stop) - 1)) >= 0
        ]
        if not matches:
            return None
        end, start, stop = min(matches)
        return Stop(stop, text[len(self.told) : end if self.includes_stop else start])

    def adjust(self, chunk: Chunk, head: Json) -> None:
        """Makes an event read as if the first engine had sent it."""
        chunk.fields |= head
        chunk.said.pop("role", None)
        chunk.hide("prompt_token_ids")
        logprobs = chunk.choice.get("logprobs") or {}
        if offsets := logprobs.get("text_offset"):
            logprobs["text_offset"] = [self.text_offset + offset for offset in offsets]
        if usage := chunk.fields.get("usage"):
            usage |= self.usage(usage.get("completion_tokens") or 0)
            prompt = usage.get("prompt_tokens_details") or {}
            for name in ("cached_tokens", "created_cache_tokens"):
                if prompt.get(name):
                    prompt[name] = min(prompt[name], self.prompt_tokens)
            if details := usage.get("completion_tokens_details"):
                counted = details.get("reasoning_tokens") or 0
                details["reasoning_tokens"] = self.reasoning_tokens + counted

    def usage(self, new_tokens: int) -> Json:
        generated = self.generated + new_tokens
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + generated,
            "completion_tokens": generated,
        }
