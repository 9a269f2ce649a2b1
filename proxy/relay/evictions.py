"""Tells an evicted answer on /v1/responses from a whole one, though vLLM calls both `completed`.

The engine is asked for the answer's token ids, of which a whole answer's last is an end token.
Nothing lists a model's end tokens, so an engine is made to generate that one, and stops or not.
"""

from collections import defaultdict

import msgspec
from msgspec import Raw

from proxy.protocol import sse
from proxy.protocol.body import Fields, decode_or
from proxy.protocol.errors import Failure, Fault, Reply
from proxy.protocol.request import Request
from proxy.protocol.routes import COMPLETIONS
from proxy.relay.answer import Ask
from proxy.relay.continuation.chunk import Chunk
from proxy.relay.continuation.options import Options
from proxy.relay.continuation.responses import ResponsesAnswer
from proxy.relay.continuation.resuming import detokenize

EndTokens = defaultdict[str, set[int]]  # by backend's base model; a model has a few

_COMPLETED = b'"response.completed"'
_ECHOES = dict.fromkeys(("input_messages", "output_messages"), Raw(b"null"))


class _Item(msgspec.Struct):
    type: str = ""
    status: str | None = None
    tokens: list[int] | None = None


class _Response(msgspec.Struct):
    status: str = ""
    model: str = ""
    output: list[_Item] = []
    output_messages: list[_Item] | None = None


class CheckedResponse(ResponsesAnswer):
    """Holds the end of an answer back until `check` has passed it."""

    def __init__(
        self, request: Request, continuation: str, holds_calls: bool, end_tokens: EndTokens
    ) -> None:
        with_ids = request.with_body(request.body.changed(enable_response_messages=True))
        super().__init__(with_ids, continuation, holds_calls)
        self.asked = request
        self._end_tokens = end_tokens
        self._end: Reply | bytes = b""

    def take_reply(self, reply: Reply) -> None:
        self._end, self.awaits_check = reply, True

    def _take_event(self, event: bytes, data: bytes) -> Failure | None:
        if _COMPLETED not in data or "response" not in _fields_of(data):
            return super()._take_event(event, data)
        self._end, self.awaits_check = event, True
        return None

    async def check(self, ask: Ask, may_be_evicted: bool) -> None:
        end, self._end, self.awaits_check = self._end, b"", False
        event = {} if isinstance(end, Reply) else _fields_of(sse.data_of(end))
        data = end.body if isinstance(end, Reply) else bytes(event["response"])
        response = decode_or(_Response(), data, _Response)
        is_in_doubt = may_be_evicted and response.status == "completed"
        if is_in_doubt and not await self._is_whole(response, ask):
            raise Failure(Fault.EVICTED, 503, "the decoder ran out of room for this request")
        if response.output_messages and not self.asked.body.is_on("enable_response_messages"):
            data = msgspec.json.encode(_fields_of(data) | _ECHOES)
        if isinstance(end, Reply):
            super().take_reply(end.with_body(data))
        else:
            event["response"] = Raw(data)
            data = msgspec.json.encode(event)
            super()._take_event(sse.with_data(end, data), data)

    async def _is_whole(self, response: _Response, ask: Ask) -> bool:
        if response.output_messages is None:
            message = "the decoder gave no token ids, without which an eviction would not show"
            raise Failure(Fault.ERROR, 502, message)
        if not response.output_messages:
            return False
        if (ids := response.output_messages[-1].tokens) is None:  # gpt-oss, which marks a cut item
            last = response.output[-1] if response.output else _Item("reasoning")
            return last.type != "reasoning" and last.status != "incomplete"
        if not ids:
            return False
        known = self._end_tokens[response.model]
        if ids[-1] in known or ids[-1] in self.asked.body.get("stop_token_ids", [], list[int]):
            return True
        if await self._has_met_a_stop_string(ids, ask):
            return True
        if await self._is_end_token(ids[-1], ask):
            known.add(ids[-1])
        return ids[-1] in known

    async def _has_met_a_stop_string(self, ids: list[int], ask: Ask) -> bool:
        if not (stops := Options(self.asked).stops):
            return False
        longest = max(len(each.encode(errors="replace")) for each in stops)
        text = await detokenize(self.asked, ids[-longest - 1 :], ask) or ""
        return any(each in text for each in stops)

    async def _is_end_token(self, token: int, ask: Ask) -> bool:
        forced = self.asked.aside(COMPLETIONS, prompt="Hi", max_tokens=2, allowed_token_ids=[token])
        if not (reply := await ask(forced)):
            raise Failure(Fault.ERROR, 502, "no engine could say whether the answer is whole")
        return Chunk(reply).choice.get("finish_reason") == "stop"


def _fields_of(data: bytes) -> Fields:
    return decode_or({}, data, Fields)
