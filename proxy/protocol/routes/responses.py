"""OpenAI's /v1/responses."""

import re

import msgspec
from msgspec import Raw

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import Failure
from proxy.protocol.routes.base import Kind, Route, error_event_failure, error_json, interruption

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number":\s*(\d+)')
_PREAMBLE = ("response.created", "response.queued", "response.in_progress")
_ENDS = ("response.completed", "response.incomplete")


class _Response(msgspec.Struct):
    status: str | None = None


class _Event(_Response):
    type: str = ""
    error: Json | None = None
    response: _Response = msgspec.field(default_factory=_Response)


class Responses(Route):
    signs = (b'"error"', b'"status"')
    stores_answers = True
    kind_of_abort = Kind.DONE
    usage_details = "input_tokens_details"

    def can_split(self, body: Body, *, batches: bool = False) -> bool:
        return not (self.needs_one_engine(body) or body.is_set("background"))

    def needs_one_engine(self, body: Body) -> bool:
        return body.is_set("previous_response_id")

    def one_token(self, body: Body) -> Json:
        return {"max_output_tokens": 1, "ignore_eos": True, "store": False}

    def kind_of(self, data: bytes, body: Body) -> Kind:
        event = decode_or(_Event(), data, _Event)
        status = event.status or event.response.status
        if event.error or event.type in ("error", "response.failed") or status == "failed":
            raise error_event_failure(data)
        if cut := interruption(status == "cancelled", None, None):
            raise cut
        if event.type in _PREAMBLE:
            return Kind.PREAMBLE
        return Kind.DONE if event.type in _ENDS else Kind.OUTPUT

    def with_cached_tokens(self, data: bytes, cached: int) -> bytes:
        event: Fields = decode_or({}, data, Fields)
        if "response" not in event:
            return super().with_cached_tokens(data, cached)
        response = Raw(super().with_cached_tokens(bytes(event["response"]), cached))
        return (
            data
            if response == event["response"]
            else msgspec.json.encode(event | {"response": response})
        )

    def error_events(self, failure: Failure, last_events: bytes) -> bytes:
        error = msgspec.json.decode(error_json(failure))["error"]
        event = {
            "type": "error",
            "code": "server_error" if failure.status >= 500 else "invalid_request_error",
            "message": error.get("message") if isinstance(error, dict) else str(error),
            "param": None,
            "sequence_number": int([b"-1", *_SEQUENCE_NUMBER.findall(last_events)][-1]) + 1,
            "error": error,  # the openai client raises only for this field
        }
        return sse.event_of(msgspec.json.encode(event), b"error")
