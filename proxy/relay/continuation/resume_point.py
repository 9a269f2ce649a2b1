"""Joins a continuation's events to the answer so far."""

import dataclasses
from typing import NamedTuple

from proxy.core.aliases import Json
from proxy.protocol.errors import Failure, Fault
from proxy.relay.continuation.chunk import Chunk


class Stop(NamedTuple):
    stop: str
    text_before: str  # that the client has yet to be told


@dataclasses.dataclass
class ResumePoint:
    prompt_tokens: int  # of the client's own request
    generated: int  # tokens before the resume point
    reasoning_tokens: int
    text_offset: int
    # The end of the text so far: what the client has, and what the engine held back.
    told: str
    untold: str
    stops: list[str]
    includes_stop: bool
    min_tokens: int  # still to be generated before a stop string counts
    cached_tokens: int | None = None  # as the first prefiller counted them

    @property
    def reach(self) -> int:
        """How much new text may still complete a stop string that began before the resume point."""
        return max(map(len, self.stops), default=1) - 1

    def check(self, new_text: str) -> None:
        """Raises if the first text shows that this way of going on gives a wrong answer."""
        # With its text lagging, nothing says which token completed the match.
        if self.min_tokens and self.find_stop(new_text):
            raise Failure(Fault.REJECTED, 502, "the answer broke off inside a stop string")

    def find_stop(self, new_text: str) -> Stop | None:
        """A stop string across the resume point, which neither engine can see."""
        text, resume_point = self.told + self.untold + new_text, len(self.told + self.untold)
        matches = [
            (start + len(stop), start, stop)
            for stop in self.stops
            if (
                start := text.find(
                    stop, max(0, resume_point - len(stop) + 1), resume_point + len(stop) - 1
                )
            )
            >= 0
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
