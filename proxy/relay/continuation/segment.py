"""One attempt's part of an answer.

An event is passed on only once the answer could go on from it. Tokens without text wait for
their text, and the finish waits for the end of the stream. What is still held back when an
engine fails is dropped, and generated again.
"""

from proxy.core.aliases import Json
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.relay.answer import check_held
from proxy.relay.continuation.chunk import REASONING_FIELDS, Chunk
from proxy.relay.continuation.options import Options
from proxy.relay.continuation.transcript import Transcript

# More than any character takes. Some engines and some tokens give no text at all.
MAX_SILENT_EVENTS = 8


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


class Segment:
    def __init__(
        self, options: Options, transcript: Transcript, resume_point: ResumePoint | None
    ) -> None:
        self.has_token = False
        self.is_complete = False
        self.held: list[Chunk] = []
        self.released: list[Chunk] = []  # for the client; whoever takes them clears it
        self.held_bytes = 0
        self._silent_events = 0
        self._is_finishing = False
        self._is_joined = resume_point is None
        self._options = options
        self._transcript = transcript
        self._resume_point = resume_point

    def take(self, chunk: Chunk, size: int) -> None:
        if self._resume_point:
            if chunk.is_only_a_role:
                return
            self._resume_point.adjust(chunk, self._transcript.head)
        self.held.append(chunk)
        self.held_bytes += size
        check_held(self.held_bytes)
        self.has_token = self.has_token or not chunk.is_only_a_role
        self._is_finishing |= chunk.is_finish
        is_silent = not (chunk.text_fields or chunk.says_more_than_text)
        self._silent_events = self._silent_events + 1 if is_silent else 0
        overdue = self._silent_events - MAX_SILENT_EVENTS
        is_waiting = is_silent and (overdue <= 0 or overdue <= self._options.lag)
        if not (self._is_finishing or is_waiting):
            self._release()

    def take_false_finish(self, chunk: Chunk, size: int = 0) -> None:
        """Keeps its tokens, but not the text that the finish flushed out."""
        if not self._options.may_call_tools:  # or that text may be half a tool call
            chunk.unfinish()
            chunk.fields.pop("usage", None)
            chunk.drop_text(self._options.lag)
            self.take(chunk, size)

    def end(self) -> None:
        self.is_complete = True
        self._release()

    def finish_early(self, text: str, reason: str, stop: str | None = None) -> None:
        """Ends the answer at its limit or at a stop string, where no engine knows to."""
        assert self._resume_point
        self.held = [chunk for chunk in self.held if chunk.choice]
        new_tokens = sum(1 if chunk.ids is None else len(chunk.ids) for chunk in self.held)
        for chunk in self.held:
            chunk.unfinish()
            chunk.drop_text(len(chunk.text))
        self.held.append(self._own_chunk(text, finish_reason=reason, stop_reason=stop))
        if self._options.wants_usage:
            usage = self._resume_point.usage(new_tokens)
            self.held.append(Chunk(self._transcript.head | {"choices": [], "usage": usage}))
        self._is_joined = True
        self.end()

    def _release(self) -> None:
        if self._resume_point and not self._is_joined:
            text = "".join(chunk.text for chunk in self.held)
            if found := self._resume_point.find_stop(text):
                self.finish_early(found[0], "stop", stop=found[1])
                return
            if len(text) < self._resume_point.reach and not self.is_complete:
                return
            self._is_joined = True
            if self._resume_point.untold:
                self.held.insert(0, self._own_chunk(self._resume_point.untold))
        for chunk in self.held:
            self._transcript.add(chunk)
        self.released += self.held
        self.held, self.held_bytes = [], 0

    def _own_chunk(self, text: str, **ending: str | None) -> Chunk:
        return Chunk.own(self._transcript.head, self._transcript.field, text, **ending)
