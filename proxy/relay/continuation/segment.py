"""One attempt's part of an answer.

An event is passed on only once the answer could go on from it. Tokens without text wait for
their text, and the finish waits for the end of the stream. What is still held back when an
engine fails is dropped, and generated again.
"""

from proxy.relay.answer import check_held
from proxy.relay.continuation.chunk import Chunk
from proxy.relay.continuation.methods import ResumePoint
from proxy.relay.continuation.options import Options
from proxy.relay.continuation.transcript import Transcript

# More than any character takes. Some engines and some tokens give no text at all.
MAX_SILENT_EVENTS = 8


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
