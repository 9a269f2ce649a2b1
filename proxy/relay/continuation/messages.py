"""The events of /v1/messages, for blocks.py."""

import secrets
from collections.abc import Sequence

import msgspec
from msgspec import Raw

from proxy.core.aliases import Json
from proxy.protocol.body import Body
from proxy.relay.continuation.blocks import BlockAnswer, Resumption, Step
from proxy.relay.continuation.parts import Kind, Part, calls_of
from proxy.relay.continuation.resuming import extended

_KINDS: dict[str, Kind] = {"thinking": "reasoning", "text": "text", "tool_use": "call"}
# The type of a part's deltas, and the field that has their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_FIELDS = dict(_DELTAS.values())


class _Typed(msgspec.Struct):
    type: str = ""
    name: str = ""


class MessagesAnswer(BlockAnswer):
    say_mark = b"event: content_block_delta\n"
    stop_field = "stop_sequences"
    framing_mark = b'"signature_delta"'

    def _step_of(self, event: Json) -> Step:
        match event:
            case {"type": "content_block_start", "content_block": {"type": str(kind)} as block}:
                is_filled = any(map(block.get, ("text", "thinking", "input")))
                if kind not in _KINDS or is_filled:
                    return Step("unknown")
                return Step("open", part=Part(_KINDS[kind], "", str(block.get("name", "")), block))
            case {"type": "content_block_delta", "delta": {"type": str(kind)} as delta}:
                if isinstance(text := delta.get(_FIELDS.get(kind)), str):
                    return Step("say", text)
                return Step("framing" if kind == "signature_delta" else "unknown")
            case {"type": "content_block_stop"}:
                return Step("close")
            case {"type": "message_delta"}:
                return Step("framing")
            case {"type": "message_start" | "message_stop" | "ping"}:
                return Step("nothing")
        return Step("unknown")

    def _events_for(self, step: Step, parts: list[Part]) -> list[Json]:
        def event(stage: str, **fields: Json) -> Json:
            return {"type": f"content_block_{stage}", **fields, "index": len(parts) - 1}

        kind, field = _DELTAS[parts[-1].kind]
        if step.does == "open":
            return [event("start", content_block=parts[-1].opening)]
        if step.does == "say":
            return [event("delta", delta={"type": kind, field: step.text})]
        # vLLM's are random too, and it checks none.
        signed = event(
            "delta", delta={"type": "signature_delta", "signature": secrets.token_hex(16)}
        )
        return [signed, event("stop")] if parts[-1].kind == "reasoning" else [event("stop")]

    def _ending_for(self, event: Json, parts: list[Part], resumption: Resumption) -> Json | None:
        match event:
            case {"type": "message_delta", "delta": dict(ending), "usage": dict(usage)}:
                if resumption.is_spent:
                    ending |= {"stop_reason": "max_tokens", "stop_sequence": None}
                elif calls_of(parts) and ending.get("stop_reason") == "end_turn":
                    ending["stop_reason"] = "tool_use"
                if resumption.given:
                    event["usage"] = self._whole_usage(usage, resumption)
                return event
            case {"type": "message_delta" | "message_stop"}:
                return event
        return None

    def _whole_usage(self, usage: Json, resumption: Resumption) -> Json:
        new = 0 if resumption.is_spent else self.request.route.output_tokens(usage)
        whole = {
            "input_tokens": resumption.prompt_tokens,
            "output_tokens": resumption.generated + new,
        }
        # What this engine had cached was mostly left there by the request itself.
        return whole | {name: 0 for name in usage if name.startswith("cache_") and "tokens" in name}

    def _with_turn(self, body: Body, parts: Sequence[Part]) -> Body:
        def block(part: Part) -> Json:
            if part.kind == "call":
                return part.opening | {"input": Raw(part.text.encode() or b"{}")}
            return {"type": part.opening["type"], _DELTAS[part.kind][1]: part.text}

        return extended(body, "messages", [{"role": "assistant", "content": [*map(block, parts)]}])

    def _body_for_the_rest(self, resumption: Resumption, limit: int) -> Body:
        body = resumption.request.body
        if not resumption.given:
            return body
        # An engine refuses a budget for thinking that is not below the limit.
        is_too_large = body.inner("thinking").get("budget_tokens", 0, int) >= limit
        return body.changed(without=("thinking",) if is_too_large else (), max_tokens=limit)

    def _has_grammar(self) -> bool:
        body = self._first.body
        is_forced = body.get("tool_choice", _Typed(), _Typed).type in ("any", "tool")
        return is_forced or body.inner("output_config").is_set("format")

    def _allows_several_calls(self) -> bool:
        return not self._first.body.inner("tool_choice").is_on("disable_parallel_tool_use")
