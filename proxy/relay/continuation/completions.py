"""Chats and text completions that survive their engines."""

import msgspec

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.attempt import Attempt
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.protocol.request import Request
from proxy.relay.answer import Answer, Ask, Recovery
from proxy.relay.continuation.chunk import (
    REASONING_FIELDS,
    TEXT_FIELDS,
    Chunk,
    split_off_prompt_ids,
    split_off_sglang_ids,
    without_ids,
)
from proxy.relay.continuation.methods import Methods
from proxy.relay.continuation.options import Options
from proxy.relay.continuation.segment import ResumePoint, Segment
from proxy.relay.continuation.transcript import PromptIds, Transcript, compact

FALSE_FINISHES = (Fault.EVICTED, Fault.ABORTED)
PLANNED = (Fault.EVICTED, Fault.MOVED)

CHUNK_BYTES = 1500  # a parsed event


class ContinuableAnswer(Answer):
    def __init__(self, request: Request, after_failures: bool) -> None:
        self._options = Options(request)
        # vLLM leaves the echo out when it is asked for ids.
        if not self._options.echoes:
            request = request._replace(body=request.body.changed(return_token_ids=True))
        super().__init__(request)
        self._first = request
        self._after_failures = after_failures
        self._collector: Collector | None = None
        self._resume_point: ResumePoint | None = None
        self._can_scan = self._has_progressed = False
        self._start_over()

    def can_move(self) -> bool:
        return not self.has_output or self._methods.are_sure_to_work()

    def count_tokens(self) -> int:
        return max(self._transcript.count_ids(), super().count_tokens())  # either may lack some

    def count_prompt(self) -> tuple[int, int]:
        prompt, cached = super().count_prompt()
        return prompt or self._transcript.prompt_ids.count, cached

    def count_bytes(self) -> int:
        held = super().count_bytes() + self._transcript.count_bytes() + self._segment.held_bytes
        if self._resume_point:  # its request has the whole context
            held += len(self.request.prompt_ids or b"") + self.request.body.count_bytes()
        return held + (self._collector.count_bytes() if self._collector else 0)

    def check_prefill(self, answer: bytes, attempt: Attempt) -> None:
        if not self._resume_point:
            super().check_prefill(answer, attempt)
        elif used := split_off_prompt_ids(answer)[1]:
            self._check_prompt(used)

    def take_reply(self, reply: Reply) -> None:
        if self._resume_point or self._collector:
            raise Failure(Fault.ERROR, 502, "the engine did not stream a continuation")
        bare, prompt_ids = split_off_prompt_ids(reply.body)
        bare, is_sglang_chat = split_off_sglang_ids(bare)
        wants_ids = self._options.wants_ids
        body = reply.body if wants_ids else without_ids(bare)
        try:
            super().take_reply(reply._replace(body=body))
        except Failure as failure:
            # Half a tool call comes back as text, and SGLang streams no ids in a chat.
            must_start_again = self._options.may_call_tools or (is_sglang_chat and wants_ids)
            if failure.fault in FALSE_FINISHES and not must_start_again:
                self._go_on_as_a_stream(
                    reply if wants_ids else reply._replace(body=bare), prompt_ids
                )
            raise

    def take_plain(self, events: bytes) -> bool:
        bare = self._can_scan and self._transcript.scan(events)
        if not bare:
            return False
        self.unsent += events if self._options.wants_ids else bare
        self._events += 1
        return True

    def take_events(self, events: bytes) -> None:
        segment = self._segment
        for event in sse.split_events(events):
            data = sse.data_of(event)
            if not data:
                self.unsent += event if self.has_output else b""
            elif data == b"[DONE]":
                segment.end()
            else:
                self._take_chunk(data)
            if segment.released or segment.is_complete:
                self._pass_on()
            if self.is_complete:
                return
        self.has_token = segment.has_token
        self._can_scan = self._has_progressed and not (
            self._resume_point or self._collector or segment.held
        )

    async def recover(self, failure: Failure, ask: Ask) -> Recovery:
        if failure.fault is Fault.REJECTED and self._resume_point:
            self._methods.give_up_current()  # it is our continuation that is at fault
            may_go_on = True
        elif not failure.can_retry:
            return Recovery.GIVE_UP
        elif not self._has_progressed:
            self._begin_segment()
            return Recovery.START_AGAIN
        else:
            may_go_on = self._after_failures or failure.fault in PLANNED

        resumption = await self._methods.resume(ask) if may_go_on else None
        if not resumption:
            if self.has_output:
                return Recovery.GIVE_UP
            self._start_over()
            return Recovery.START_AGAIN
        self._resume_point, self.request = (
            resumption.resume_point,
            resumption.request or self.request,
        )
        self._resume_point.cached_tokens = self.cached_tokens
        self._begin_segment()
        if not resumption.request:
            self._segment.finish_early(resumption.resume_point.untold, "length")
            self._pass_on()
        return Recovery.GO_ON

    def _start_over(self) -> None:
        self.request, self._resume_point = self._first, None
        self._transcript = Transcript(self._options.is_chat)
        self._methods = Methods(self._first, self._options, self._transcript)
        if self._collector:
            self._collector.clear()
        self._begin_segment()

    def _begin_segment(self) -> None:
        self._segment = Segment(self._options, self._transcript, self._resume_point)
        self.has_token = self._can_scan = self._has_begun = self._has_progressed = False

    def _go_on_as_a_stream(self, reply: Reply, prompt_ids: bytes) -> None:
        """That way, the next interruption loses nothing either."""
        streamed = self._first.body.changed(stream=True, stream_options={"include_usage": True})
        self._first = self._first._replace(body=streamed)
        self._collector = Collector(reply)
        self._start_over()
        self._keep_prompt_ids(prompt_ids)
        if chunk := self._collector.interrupted_part():
            self._segment.take_false_finish(chunk)
            self._pass_on()

    def _take_chunk(self, data: bytes) -> None:
        bare, prompt_ids = (data, b"") if self._has_begun else split_off_prompt_ids(data)
        data = data if self._options.wants_ids else bare
        false_finish = None
        try:
            if self.request.route.has_sign(data):
                self._kind_of(data)
        except Failure as failure:
            if failure.fault not in FALSE_FINISHES:
                raise
            false_finish = failure
        if not self._has_begun:
            self._has_begun = True
            self._check_prompt(prompt_ids)
        chunk = Chunk.parse(self._corrected(data))
        if not false_finish:
            self._segment.take(chunk, len(data))
            return
        self._segment.take_false_finish(chunk)
        if not self._segment.is_complete:  # as it is if its text completed a stop string
            self._pass_on()
            raise false_finish

    def _check_prompt(self, used: bytes) -> None:
        wanted = self.request.prompt_ids
        if not self._resume_point:
            self._keep_prompt_ids(used)
        elif wanted and compact(used) != wanted:
            raise Failure(Fault.REJECTED, 502, "the engine ignored the ids of the answer so far")

    def _keep_prompt_ids(self, listed: bytes) -> None:
        # Asked for again with another limit, such a prompt would be cut elsewhere.
        is_cut = self._first.body.is_set("truncate_prompt_tokens")
        self._transcript.prompt_ids = PromptIds(listed, must_keep=is_cut)

    def _pass_on(self) -> None:
        for chunk in self._segment.released:
            self._has_progressed = True
            if self._collector:
                self._collector.add(chunk)
                continue
            if not self._options.wants_ids:
                chunk.hide("token_ids")
            data = chunk.encode()
            if chunk.fields.get("usage"):
                self._note_usage(data)
                if self.is_usage_ours and not chunk.fields.get("choices"):
                    continue
            self._events += bool(chunk.text_fields)
            self.unsent += sse.event_of(data)
        self._segment.released.clear()
        if self._segment.is_complete:
            self._complete()

    def _complete(self) -> None:
        self.is_complete = self.has_token = True
        if self._collector:
            self._complete_with(self._collector.reply(self._options.wants_ids))
        else:
            self.unsent += sse.DONE_EVENT


class Collector:
    """Lets an unstreamed answer go on as a stream, and turns that back into one reply."""

    def __init__(self, interrupted: Reply) -> None:
        self._reply = interrupted
        self._chunks: list[Chunk] = []

    def interrupted_part(self) -> Chunk | None:
        """What the reply had, as one event. None if a stream could not go on from it."""
        fields: Json = msgspec.json.decode(self._reply.body)
        choice = fields["choices"][0]
        if "message" in choice:
            choice["delta"] = choice.pop("message")
        chunk = Chunk(fields)
        # A whole reply's reasoning has been trimmed, and routed experts are not in events.
        is_unusable = choice.get("routed_experts") or set(chunk.text_fields) & {*REASONING_FIELDS}
        return None if is_unusable else chunk

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)

    def count_bytes(self) -> int:
        return len(self._reply.body) + CHUNK_BYTES * len(self._chunks)

    def clear(self) -> None:
        self._chunks.clear()

    def reply(self, wants_ids: bool) -> Reply:
        whole = Chunk(msgspec.json.decode(self._reply.body))
        choice, message = whole.choice, whole.choice.get("message", whole.choice)
        for field in TEXT_FIELDS:
            text = "".join(chunk.said.get(field) or "" for chunk in self._chunks)
            if text or message.get(field):
                message[field] = text
        logprobs: dict[str, list[object]] = {}
        for chunk in self._chunks:
            for name, entries in (chunk.choice.get("logprobs") or {}).items():
                logprobs.setdefault(name, []).extend(entries or ())
            if chunk.is_finish:
                choice |= {
                    name: chunk.choice.get(name) for name in ("finish_reason", "stop_reason")
                }
        choice["logprobs"] = logprobs or None
        choice["token_ids"] = [each for chunk in self._chunks for each in chunk.ids or ()]
        if not wants_ids:
            whole.hide("token_ids")
            whole.hide("prompt_token_ids")
        # The first engines' figures for the prompt are the true ones.
        usage = {**(self._chunks[-1].fields.get("usage") or {})} if self._chunks else {}
        usage.pop("prompt_tokens_details", None)
        whole.fields["usage"] = (whole.fields.get("usage") or {}) | usage
        return self._reply._replace(body=whole.encode())
