"""Anthropic's /v1/messages."""

import msgspec

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.body import Body, decode_or
from proxy.protocol.errors import Failure, Reply
from proxy.protocol.routes.base import Kind, Obstacle, Route, error_event_failure, interruption

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _Ending(msgspec.Struct):
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _Event(_Ending):
    type: str = ""
    delta: _Ending = msgspec.field(default_factory=_Ending)


class Messages(Route):
    signs = (b'"error"', b'"message_stop"', b'"message_delta"', b'"usage"')
    obeys_rank = True
    token_mark = b'"content_block_delta"'
    can_forbid_early_end = False  # vLLM drops `min_tokens` here before 0.35

    def vllm_obstacle(self, body: Body) -> Obstacle | None:
        # Many tool parsers then take the prefiller's one token for the call's JSON, and give 400.
        is_forced = body.inner("tool_choice").get("type", "", str) == "tool"
        return Obstacle("a forced tool", is_certain=False) if is_forced else None

    def one_token(self, body: Body) -> Body:
        return body.changed(without=("stop_sequences",), max_tokens=1, min_tokens=1)

    def has_ended_early(self, answer: bytes) -> bool:
        return decode_or(_Event(), answer, _Event).stop_reason == "end_turn"

    def kind_of(self, data: bytes, body: Body) -> Kind:
        event = decode_or(_Event(), data, _Event)
        if event.type == "error":
            raise error_event_failure(data)
        if event.type in ("message", "message_delta"):
            ending = event if event.type == "message" else event.delta
            # vLLM has no word for an abort here, and gives no reason at all.
            stops = body.fields.get("stop_sequences")
            if cut := interruption(not ending.stop_reason, ending.stop_sequence, stops):
                raise cut
        if event.type in ("message_start", "ping"):
            return Kind.PREAMBLE
        return Kind.DONE if event.type == "message_stop" else Kind.OUTPUT

    def cached_tokens(self, usage: Json) -> int | None:
        cached = usage.get("cache_read_input_tokens")
        return cached if isinstance(cached, int) else None

    def set_cached_tokens(self, usage: Json, cached: int) -> None:
        # Here the cached tokens are not part of the input tokens, but beside them.
        uncached = usage["cache_read_input_tokens"] - cached
        usage["input_tokens"] = max(0, (usage.get("input_tokens") or 0) + uncached)
        usage["cache_read_input_tokens"] = cached

    def error_reply(self, failure: Failure) -> Reply:
        return failure.engines_reply or failure.reply.with_body(_error(failure))

    def error_events(self, failure: Failure, opening: Json, last_events: bytes) -> bytes:
        if failure.status >= 500:  # the one error in a stream that Claude Code tries again
            return sse.event_of(_error(Failure(failure.fault, 503, failure.message)), b"error")
        is_anthropics = decode_or(_Event(), failure.reply.body, _Event).type == "error"
        return sse.event_of(failure.reply.body if is_anthropics else _error(failure), b"error")


class CountTokens(Messages):
    generates = runs_model = obeys_rank = False


def _error(failure: Failure) -> bytes:
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    error = {"type": _ERROR_TYPES.get(failure.status, usual), "message": failure.message}
    return msgspec.json.encode({"type": "error", "error": error})
