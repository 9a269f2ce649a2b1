"""POST /generate, whose events of ids are made from a completion's, and go on from those ids."""

import msgspec

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.body import decode_or
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.protocol.request import Request
from proxy.relay.answer import Answer, Ask, Recovery
from proxy.relay.continuation.methods import MAX_TOKENS_IN_A_CHARACTER
from proxy.relay.continuation.options import Options
from proxy.relay.continuation.resuming import detokenize

ID_BYTES = 40  # in a list


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    matched_stop: int | str | None = None  # SGLang's name for it


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []


class TokenAnswer(Answer):
    def __init__(self, request: Request, hidden_ids: list[int], continuation: str) -> None:
        self._hidden_ids = hidden_ids
        self._options = Options(request)
        self._count: int = request.body.get("n", 1, int)
        self._told: list[int] = []
        self._finished: set[int] = set()
        # Several sequences stop separately, and one prompt cannot go on from them all.
        super().__init__(request, continuation if self._count == 1 else "never")

    def count_prompt(self) -> tuple[int, int]:
        return self._first.body.prompt.tokens, super().count_prompt()[1]

    def count_bytes(self) -> int:
        bodies = {self._first.body, self.request.body}  # neither is the client's own
        told = ID_BYTES * len(self._told)
        return super().count_bytes() + told + sum(each.count_bytes() for each in bodies)

    def take_reply(self, reply: Reply) -> None:
        raise Failure(Fault.REJECTED, 502, "the engine did not stream its answer")

    def take_plain(self, events: bytes) -> bool:
        return False

    async def recover(self, failure: Failure, ask: Ask) -> Recovery:
        if self._complete_if_finished():  # only the end of the stream was lost
            return Recovery.GO_ON
        return await super().recover(failure, ask)

    def _take_event(self, event: bytes, data: bytes) -> Failure | None:
        if data == b"[DONE]" and not self._complete_if_finished():
            raise Failure(Fault.DISCONNECTED, 502, "the engine's stream had no finish")
        if self.is_complete or not data:
            return None
        false_finish = self._false_finish_in(data)
        chunk: _Chunk | None = decode_or(None, data, _Chunk)
        if chunk is None:
            raise Failure(Fault.ERROR, 502, "the engine sent a malformed event")
        for choice in chunk.choices:
            if choice.index in self._finished:
                continue
            if self._cut_at_a_hidden_id(choice):
                self._take_choice(choice, "stop")
                self._complete_if_finished()
            else:
                self._take_choice(choice, None if false_finish else choice.finish_reason)
        return false_finish

    async def _go_on(self, ask: Ask) -> bool:
        first, told = self._first, self._told
        if not self._is_sure_to_go_on():
            text = await detokenize(first, told[-MAX_TOKENS_IN_A_CHARACTER:], ask)
            if text is None or text.endswith("\ufffd"):
                return False
        if (limits := self._options.limits_after(len(told))) is None:
            self._tell(0, [], "length")
            return self._complete_if_finished()
        prompt: list[int] = decode_or([], first.body.fields["prompt"], list[int])
        self.request = first.with_body(first.body.changed(prompt=prompt + told, **limits))
        self._begin_segment()
        return True

    def _is_sure_to_go_on(self) -> bool:
        return not self._holdback.may_end_inside_character

    def _begin_segment(self) -> None:
        super()._begin_segment()
        self._holdback = Holdback(self._options.stops if self._continued_after else [])

    def _cut_at_a_hidden_id(self, choice: _Choice) -> bool:
        """Where the engine has gone past one, as SGLang does under `ignore_eos`."""
        ids = choice.token_ids or []
        at = next((at for at, each in enumerate(ids) if each in self._hidden_ids), None)
        if at is None or (at == len(ids) - 1 and choice.finish_reason == "stop"):
            return False
        if self._tokens + at < self._options.min_tokens * self._count:
            return False
        choice.token_ids, choice.stop_reason = ids[: at + 1], ids[at]
        return True

    def _take_choice(self, choice: _Choice, finish_reason: str | None) -> None:
        # No parser runs on completions, so only a finish can bring the text of earlier tokens.
        lacks_ids = not choice.token_ids and choice.text and not choice.finish_reason
        is_first_finish = finish_reason and not self.has_token
        if lacks_ids or (choice.token_ids is None and (choice.text or is_first_finish)):
            message = "the engine gave no token ids; /generate needs one with return_token_ids"
            raise Failure(Fault.REJECTED, 502, message)
        self.has_token |= bool(choice.token_ids or finish_reason)
        ids = self._holdback.add(choice.token_ids or [], choice.text or "")
        if finish_reason:
            ids += self._holdback.release()
            if finish_reason == "stop" and ids and ids[-1] in self._hidden_ids:
                ids.pop()
                self._tokens += 1
        if ids or finish_reason:
            stop = choice.matched_stop if choice.stop_reason is None else choice.stop_reason
            self._tell(choice.index, ids, finish_reason, stop)

    def _tell(self, index: int, ids: list[int], finish: str | None, stop: object = None) -> None:
        self._has_progressed = True
        self._tokens += len(ids)
        if self._continued_after:
            self._told += ids
        event: Json = {"token_ids": ids}
        if finish:
            self._finished.add(index)
            event |= {"finish_reason": finish} | ({} if stop is None else {"stop_reason": stop})
        if self._count > 1:
            event["index"] = index
        self.unsent += sse.event_of(msgspec.json.encode(event))

    def _complete_if_finished(self) -> bool:
        if len(self._finished) >= self._count:
            self.is_complete = self.has_token = True
            self.unsent += sse.DONE_EVENT
        return self.is_complete


class Holdback:
    """Keeps an attempt's ids from the client while no other engine could go on from them.

    A new engine would miss a stop string that began before its prompt ended. And after a prompt
    that ends inside a character, vLLM looks for stop strings in the prompt too.
    """

    def __init__(self, stops: list[str]) -> None:
        self.may_end_inside_character = False  # of the ids that it released last
        self._stops = stops
        self._held: list[int] = []
        self._partial = ""  # the end of the text, as far as it may begin a stop string
        self._silent = 0

    def add(self, ids: list[int], text: str) -> list[int]:
        """Returns the ids that the client can have now."""
        if not self._stops:
            return ids
        self._held += ids
        self._silent = 0 if text else self._silent + len(ids)
        self._partial = self._start_of_a_stop(self._partial + text)
        if self._partial or 0 < self._silent < MAX_TOKENS_IN_A_CHARACTER or not self._held:
            return []
        self.may_end_inside_character = len(ids) > 1 or not text
        return self.release()

    def release(self) -> list[int]:
        held, self._held = self._held, []
        return held

    def _start_of_a_stop(self, text: str) -> str:
        earliest = len(text)
        for stop in self._stops:
            at = text.find(stop[0], max(0, len(text) - len(stop) + 1), earliest)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, earliest)
            earliest = earliest if at < 0 else at
        return text[earliest:]
