"""Chats and text completions that survive their engines.

An event is passed on only once the answer could go on from it. Tokens without text wait for
their text, and the finish waits for the end of the stream. What is still held back when an
engine fails is dropped, and generated again.
"""

import msgspec

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.attempt import Attempt
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.protocol.request import Request
from proxy.protocol.token_ids import split_off_prompt_ids, split_off_sglang_ids, without_ids
from proxy.relay.answer import FALSE_FINISHES, Answer, Ask, check_held
from proxy.relay.continuation.calls import CallHolder, ChunkSplice
from proxy.relay.continuation.chunk import REASONING_FIELDS, TEXT_FIELDS, Chunk
from proxy.relay.continuation.methods import Methods, ResumePoint
from proxy.relay.continuation.options import Options
from proxy.relay.continuation.parts import Splice
from proxy.relay.continuation.resuming import is_greedy, is_repeatable
from proxy.relay.continuation.transcript import PromptIds, Transcript, compact

CHUNK_BYTES = 1500  # a parsed event
# More than any character takes. Some engines and some tokens give no text at all.
MAX_SILENT_EVENTS = 8


class CompletionAnswer(Answer):
    def __init__(self, request: Request, continuation: str, holds_calls: bool = False) -> None:
        self._options, self._holds_calls = Options(request), holds_calls
        # vLLM leaves the echo out when it is asked for ids.
        if continuation != "never" and not self._options.echoes:
            request = request.with_body(request.body.changed(return_token_ids=True))
        self._collector: Collector | None = None
        super().__init__(request, continuation)
        self.are_ids_ours = not self._options.wants_ids

    def _start_over(self) -> None:
        self._resume_point: ResumePoint | None = None
        self._transcript = Transcript(self._options.is_chat)
        self._methods = Methods(self._first, self._options, self._transcript)
        if self._collector:
            self._collector.chunks.clear()
        super()._start_over()

    def _begin_segment(self) -> None:
        super()._begin_segment()
        self._chunks: list[Chunk] = []
        self._held_bytes = self._silent_events = 0
        self._can_scan = self._has_begun = self._is_finishing = False
        self._unjoined = self._resume_point  # until no stop string can span it
        self._holder, self._splice = CallHolder(), None
        if (point := self._resume_point) and point.given is not None:
            splice = Splice(self._transcript.parts, point.given, self._options.stops)
            told_ids = self._transcript.count_ids()
            is_parallel = self._first.body.is_on("parallel_tool_calls", default=True)
            several = point.repeats_all or is_parallel
            self._splice = ChunkSplice(splice, told_ids * point.repeats_all, several)

    @property
    def is_silent_by_choice(self) -> bool:
        is_behind = self._splice and not self._splice.splice.has_caught_up
        return self._holder.index is not None or bool(is_behind)

    def count_tokens(self) -> int:
        return max(self._transcript.count_ids(), super().count_tokens())  # either may lack some

    def count_prompt(self) -> tuple[int, int]:
        prompt, cached = super().count_prompt()
        return prompt or self._transcript.prompt_ids.count, cached

    def count_bytes(self) -> int:
        held = super().count_bytes() + self._transcript.count_bytes() + self._held_bytes
        if self._resume_point:  # its request has the whole context
            held += len(self.request.prompt_ids or b"") + self.request.body.count_bytes()
        return held + (self._collector.count_bytes() if self._collector else 0)

    def check_prefill(self, answer: bytes, attempt: Attempt) -> None:
        if not self._resume_point:
            super().check_prefill(answer, attempt)
        elif used := split_off_prompt_ids(answer)[1]:
            self._take_prompt_ids(used)

    def take_reply(self, reply: Reply) -> None:
        if self._resume_point or self._collector:
            raise Failure(Fault.ERROR, 502, "the engine did not stream a continuation")
        bare, prompt_ids = split_off_prompt_ids(reply.body)
        bare, is_sglang_chat = split_off_sglang_ids(bare)
        wants_ids = self._options.wants_ids
        reply = reply if wants_ids else reply.with_body(bare)
        try:
            super().take_reply(reply if wants_ids else reply.with_body(without_ids(bare)))
        except Failure as failure:
            # Half a tool call comes back as text, and SGLang streams no ids in a chat.
            options, body = self._options, self._first.body
            must_start_again = (
                options.may_call_tools
                or options.has_grammar
                or (is_sglang_chat and wants_ids)
                or (
                    is_repeatable(self._first) and not is_greedy(body)
                )  # which is exact, for a seed
            )
            if failure.fault in FALSE_FINISHES and not must_start_again:
                self._go_on_as_a_stream(reply, prompt_ids)
            raise

    def take_plain(self, events: bytes) -> bool:
        bare = self._can_scan and self._transcript.scan(events)
        if not bare:
            return False
        self.unsent += events if self._options.wants_ids else bare
        self._tokens += 1
        return True

    def _take_event(self, event: bytes, data: bytes) -> Failure | None:
        false_finish = None
        if not data:
            self.unsent += event if self.has_output else b""
        elif data == b"[DONE]":
            if self._splice:
                self._splice.splice.end()
            self._release(is_last=True)
        else:
            false_finish = self._take_data(data)
        is_plain = not (self._resume_point or self._collector or self._chunks)
        self._can_scan = self._has_progressed and is_plain
        return false_finish

    async def _go_on(self, ask: Ask) -> bool:
        if not (point := await self._methods.resume(ask)):
            return False
        self._resume_point, self.request = point, point.request or self.request
        point.cached_tokens = self.cached_tokens
        self._begin_segment()
        if not point.request:
            self._finish_early(point, point.untold, "length")
        return True

    def _is_sure_to_go_on(self) -> bool:
        return self._methods.are_sure_to_work()

    def _shape(self) -> object:
        transcript = self._transcript
        is_halfway = self._silent_events or any(
            each.is_half_a_call for each in transcript.calls[-1:]
        )
        is_holding = self._holder.index is not None
        return None if is_halfway else (transcript.field, len(transcript.calls), is_holding)

    async def _could_go_on(self, ask: Ask) -> bool:
        return await self._methods.rehearse(ask)

    def _give_up_method(self) -> bool:
        if self._resume_point:
            self._methods.give_up_current()
        return bool(self._resume_point)

    def _go_on_as_a_stream(self, reply: Reply, prompt_ids: bytes) -> None:
        """That way, the next interruption loses nothing either."""
        streamed = self._first.body.changed(stream=True, stream_options={"include_usage": True})
        self._first = self._first.with_body(streamed)
        self._collector = Collector(reply)
        self._start_over()
        self._take_prompt_ids(prompt_ids)
        if chunk := self._collector.interrupted_part():
            self._hold_false_finish(chunk, 0)

    def _take_data(self, data: bytes) -> Failure | None:
        bare, prompt_ids = (data, b"") if self._has_begun else split_off_prompt_ids(data)
        data = data if self._options.wants_ids else bare
        false_finish = self._false_finish_in(data)
        if not self._has_begun:
            self._has_begun = True
            self._take_prompt_ids(prompt_ids)
        hold = self._hold_false_finish if false_finish else self._hold
        hold(Chunk.parse(self._corrected(data)), len(data))
        return false_finish

    def _take_prompt_ids(self, used: bytes) -> None:
        wanted = self.request.prompt_ids
        if not self._resume_point:
            # Asked for again with another limit, such a prompt would be cut elsewhere.
            is_cut = self._first.body.is_set("truncate_prompt_tokens")
            self._transcript.prompt_ids = PromptIds(used, must_keep=is_cut)
        elif wanted and compact(used) != wanted:
            raise Failure(Fault.REJECTED, 502, "the engine ignored the ids of the answer so far")

    def _hold(self, chunk: Chunk, size: int) -> None:
        if self._resume_point:
            if chunk.is_only_a_role:
                return
            self._resume_point.adjust(chunk, self._transcript.head)
        self.has_token = self.has_token or not chunk.is_only_a_role
        if self._splice:
            if not (rest := self._splice.trimmed(chunk)):
                return
            chunk = rest
        if self._holds_calls and self._holder.ends_call(chunk) and not self._is_finishing:
            self._release()
        self._chunks.append(chunk)
        self._held_bytes += size
        check_held(self._held_bytes)
        self._is_finishing |= chunk.is_finish
        is_silent = not (chunk.text_fields or chunk.says_more_than_text)
        self._silent_events = self._silent_events + 1 if is_silent else 0
        is_waiting = 0 < self._silent_events <= MAX_SILENT_EVENTS + self._options.lag
        if not (self._is_finishing or is_waiting or self._holder.index is not None):
            self._release()

    def _hold_false_finish(self, chunk: Chunk, size: int) -> None:
        """Keeps its tokens, but not the text that the finish flushed out."""
        may_be_half_a_call = self._options.may_call_tools or self._options.has_grammar
        if not may_be_half_a_call:
            chunk.unfinish(self._options.lag)
            chunk.fields.pop("usage", None)
            self._hold(chunk, size)

    def _finish_early(
        self, point: ResumePoint, text: str, reason: str, stop: str | None = None
    ) -> None:
        """Ends the answer at its limit or at a stop string, where no engine knows to."""
        self._chunks = [chunk for chunk in self._chunks if chunk.choice]
        new_tokens = sum(1 if chunk.ids is None else len(chunk.ids) for chunk in self._chunks)
        for chunk in self._chunks:
            chunk.unfinish(len(chunk.text))
        self._chunks.append(
            self._transcript.own_chunk(text, finish_reason=reason, stop_reason=stop)
        )
        if self._options.wants_usage:
            usage = point.usage(new_tokens)
            self._chunks.append(Chunk(self._transcript.head | {"choices": [], "usage": usage}))
        self._unjoined = None
        self._release(is_last=True)

    def _release(self, is_last: bool = False) -> None:
        if point := self._unjoined:
            text = "".join(chunk.text for chunk in self._chunks)
            if found := point.find_stop(text):
                self._finish_early(point, found[0], "stop", stop=found[1])
                return
            if len(text) < point.reach and not is_last:
                return
            self._unjoined = None
            if point.untold:
                self._chunks.insert(0, self._transcript.own_chunk(point.untold))
        for chunk in self._chunks:
            self._pass_on(chunk)
        self._chunks, self._held_bytes = [], 0
        if is_last:
            self.is_complete = self.has_token = True
            if self._collector:
                self._complete_with(self._collector.reply(self._options.wants_ids))
            else:
                self.unsent += sse.DONE_EVENT

    def _pass_on(self, chunk: Chunk) -> None:
        self._has_progressed = True
        self._transcript.add(chunk)
        if self._collector:
            self._collector.chunks.append(chunk)
            return
        if not self._options.wants_ids:
            chunk.hide("token_ids")
        data = chunk.encode()
        if chunk.fields.get("usage"):
            self._note_usage(data)
            if self.is_usage_ours and not chunk.fields.get("choices"):
                return
        self._tokens += bool(chunk.text_fields)
        self.unsent += sse.event_of(data)


class Collector:
    """Lets an unstreamed answer go on as a stream, and makes one reply of that."""

    def __init__(self, interrupted: Reply) -> None:
        self._reply = interrupted
        self.chunks: list[Chunk] = []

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

    def count_bytes(self) -> int:
        return len(self._reply.body) + CHUNK_BYTES * len(self.chunks)

    def reply(self, wants_ids: bool) -> Reply:
        whole = Chunk(msgspec.json.decode(self._reply.body))
        choice, message = whole.choice, whole.choice.get("message", whole.choice)
        for field in TEXT_FIELDS:
            text = "".join(chunk.said.get(field) or "" for chunk in self.chunks)
            if text or message.get(field):
                message[field] = text
        logprobs: dict[str, list[object]] = {}
        for chunk in self.chunks:
            for name, entries in (chunk.choice.get("logprobs") or {}).items():
                logprobs.setdefault(name, []).extend(entries or ())
            if chunk.is_finish:
                choice |= {
                    name: chunk.choice.get(name) for name in ("finish_reason", "stop_reason")
                }
        choice["logprobs"] = logprobs or None
        choice["token_ids"] = [each for chunk in self.chunks for each in chunk.ids or ()]
        if not wants_ids:
            whole.hide("token_ids")
            whole.hide("prompt_token_ids")
        # The first engines' figures for the prompt are the true ones.
        usage = {**(self.chunks[-1].fields.get("usage") or {})} if self.chunks else {}
        usage.pop("prompt_tokens_details", None)
        whole.fields["usage"] = (whole.fields.get("usage") or {}) | usage
        return self._reply.with_body(whole.encode())
