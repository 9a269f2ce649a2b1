"""OpenAI's /v1/responses."""

import re
import secrets
import time

import msgspec
from msgspec import Raw

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.body import MAX_OPTION_BYTES, Body, Fields, decode_or
from proxy.protocol.errors import Failure
from proxy.protocol.routes.base import (
    Kind,
    Obstacle,
    Route,
    error_event_failure,
    error_json,
    interruption,
    without_early_end,
)

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number":\s*(\d+)')
_PREAMBLE = ("response.created", "response.queued", "response.in_progress")
_ENDS = ("response.completed", "response.incomplete")
# An engine runs these itself, and then generates again with the same transfer parameters.
_ENGINES_TOOLS = ("web_search_preview", "code_interpreter", "container", "mcp")


class _Tool(msgspec.Struct):
    type: str = ""


class _Response(msgspec.Struct):
    status: str | None = None
    error: Json | None = None


class _Head(msgspec.Struct):
    id: str
    created_at: float = 0
    model: str = ""


class _Opening(msgspec.Struct):
    response: _Head


class _Event(_Response):
    type: str = ""
    response: _Response = msgspec.field(default_factory=_Response)


class Responses(Route):
    signs = (b'"error"', b'"status"')
    stores_answers = True
    kind_of_abort = Kind.DONE
    usage_details = "input_tokens_details"
    token_mark = b'.delta"'
    hides_evictions = True

    def obstacle(self, body: Body, *, batches: bool = False) -> Obstacle | None:
        if self.needs_one_engine(body) or body.is_on("background"):
            return Obstacle("a stored response")
        if body.is_crowded and len(body.fields.get("tools", b"")) > MAX_OPTION_BYTES:
            return Obstacle("more tools than can be looked at")
        tools: list[_Tool] = decode_or([], body.fields.get("tools"), list[_Tool])
        if any(tool.type in _ENGINES_TOOLS for tool in tools):
            return Obstacle("a tool that the engine runs")
        return None

    def vllm_obstacle(self, body: Body) -> Obstacle | None:
        if "truncation" in body.fields and body.get("truncation", "", str) != "disabled":
            return Obstacle("a prompt that is cut to fit the answer; disable `truncation`")
        return None

    def needs_one_engine(self, body: Body) -> bool:
        return body.is_set("previous_response_id")

    def one_token(self, body: Body) -> Body:
        return without_early_end(
            body, without=("enable_response_messages",), max_output_tokens=1, store=False
        )

    def kind_of(self, data: bytes, body: Body) -> Kind:
        event = decode_or(_Event(), data, _Event)
        status = event.status or event.response.status
        if event.error or event.type in ("error", "response.failed") or status == "failed":
            inner = event.response.error
            raise error_event_failure(msgspec.json.encode({"error": inner}) if inner else data)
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

    def opening_of(self, preamble: bytes) -> Json:
        opening: _Opening | None = decode_or(None, preamble, _Opening)
        return msgspec.structs.asdict(opening.response) if opening else {}

    def error_events(self, failure: Failure, opening: Json, last_events: bytes) -> bytes:
        """Codex reads a cause only from `response.failed`, and openai raises only for `error`."""
        error = msgspec.json.decode(error_json(failure))["error"]
        message = str(error.get("message") if isinstance(error, dict) else error)
        is_passing = failure.status >= 500 or failure.status == 429
        response = {
            "id": f"resp_{secrets.token_hex(16)}",
            "created_at": int(time.time()),
            "model": "",
            **opening,
            "object": "response",
            "output": [],
        }
        cause = {"code": "server_error" if is_passing else "invalid_prompt", "message": message}
        events: list[Json] = [
            {"type": "response.created", "response": response | {"status": "in_progress"}},
            {
                "type": "response.failed",
                "response": response | {"status": "failed", "error": cause},
            },
            {
                "type": "error",
                "code": "server_error" if failure.status >= 500 else "invalid_request_error",
                "message": message,
                "param": None,
                "error": error,
            },
        ]
        first = int([b"-1", *_SEQUENCE_NUMBER.findall(last_events)][-1]) + 1
        return b"".join(
            sse.event_of(
                msgspec.json.encode(event | {"sequence_number": number}), event["type"].encode()
            )
            for number, event in enumerate(events[bool(last_events) :], first)
        )
