"""/v1/messages, which vLLM serves by converting to and from a chat."""

import msgspec

from proxy.core.aliases import Json
from proxy.sim.ask import Ask
from proxy.sim.choice import Choice, Delta
from proxy.sim.errors import EngineError
from proxy.sim.routes.answer import Answer, named_event, shared_fields
from proxy.sim.settings import SimSettings

_BILLING = "x-anthropic-billing-header"


def read_messages(body: Json, settings: SimSettings) -> Ask:
    content = body.get("system")
    if isinstance(content, list) and not settings.is_sglang:
        content = [block for block in content if not block.get("text", "").startswith(_BILLING)]
    system = [{"role": "system", "content": content}] if content else []
    own = {
        "messages": body["messages"] and system + body["messages"],
        "max_tokens": body.get("max_tokens"),
        "stop": body.get("stop_sequences"),
        "bootstrap_room": None,  # SGLang's conversion drops it
    }
    if settings.is_sglang or settings.version < "0.27":
        own["cache_salt"] = None
    ask = msgspec.convert(shared_fields(body) | own, Ask, strict=False)
    ask.check("messages")
    return ask


class MessagesAnswer(Answer):
    id_prefix = "chatcmpl-"
    last_bytes = b""
    frame = staticmethod(named_event)
    _has_block = False

    def read(self, body: Json) -> Ask:
        if body.get("max_tokens") is None:
            raise EngineError(400, "max_tokens is required", "max_tokens")
        self._is_forced = (body.get("tool_choice") or {}).get("type") == "tool"
        return read_messages(body, self.settings)

    def whole(self) -> Json:
        if self._is_forced and self.generated == 1:
            raise EngineError(400, "the tool's input is not JSON")
        reply = self._message([{"type": "text", "text": self.choices[0].text}]) | self._ending()
        reply |= {"usage": self._usage(), "kv_transfer_params": self.transfer_params}
        return {name: value for name, value in reply.items() if value is not None}

    def opening_events(self) -> list[Json]:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def delta_events(self, choice: Choice, delta: Delta) -> list[Json]:
        if not delta.text:
            return []
        start = _block_event("start", content_block={"type": "text", "text": ""})
        events = [] if self._has_block else [start]
        self._has_block = True
        return [*events, _block_event("delta", delta={"type": "text_delta", "text": delta.text})]

    def closing_events(self) -> list[Json]:
        return [
            *([_block_event("stop")] if self._has_block else []),
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def error_event(self, error: EngineError) -> Json:
        return {"type": "error", "error": {"type": "internal_error", "message": error.message}}

    @staticmethod
    def error_body(error: EngineError, settings: SimSettings) -> Json:
        return {"type": "error", "error": {"type": error.kind, "message": error.message}}

    def _message(self, content: list[Json]) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant"}
        return {**head, "content": content, "model": self.model}

    def _ending(self) -> Json:
        choice = self.choices[0]
        stopped = "stop_sequence" if choice.stop_reason else "end_turn"
        reasons = {"length": "max_tokens", "abort": None}
        return {
            "stop_reason": reasons.get(choice.finish_reason or "", stopped),
            "stop_sequence": choice.stop_reason,
        }

    def _usage(self) -> Json:
        if self.settings.no_cached_usage:
            return {"input_tokens": self.prompt_tokens, "output_tokens": self.generated}
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens - self.created_cache_tokens,
            "output_tokens": self.generated,
            "cache_creation_input_tokens": self.created_cache_tokens,
            "cache_read_input_tokens": self.cached_tokens,
        }


def _block_event(stage: str, **fields: Json) -> Json:
    return {"type": f"content_block_{stage}", **fields, "index": 0}
