"""/v1/responses."""

import itertools
import uuid

import msgspec

from proxy.core.aliases import Json
from proxy.sim.ask import Ask
from proxy.sim.choice import Choice, Delta
from proxy.sim.errors import EngineError
from proxy.sim.routes.answer import Answer, named_event, shared_fields
from proxy.sim.settings import SimSettings
from proxy.sim.tokens import detokenize

_STATUSES = {"length": "incomplete", "abort": "cancelled"}


class ResponsesAnswer(Answer):
    id_prefix = "resp_"
    last_bytes = b""
    obeys_rank = False
    frame = staticmethod(named_event)

    def __init__(self, body: Json, request_id: str, settings: SimSettings) -> None:
        super().__init__(body, request_id, settings)
        # This route takes its id from the body, and never from the header.
        self.id = str(body.get("request_id") or self.id_prefix + uuid.uuid4().hex[:16])
        self.model = self.ask.model or self.model
        self.is_stored = body.get("store", True)
        self.is_background = bool(body.get("background"))
        self._gives_messages = bool(body.get("enable_response_messages"))
        self._instructions = body.get("instructions")
        self._limit = self.ask.limit or settings.max_model_len - self.prompt_tokens
        self._item_id = f"msg_{uuid.uuid4().hex[:16]}"
        self._sequence = itertools.count()
        self._has_item = False

    def read(self, body: Json) -> Ask:
        given, system = body["input"], body.get("instructions")
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        own = {
            "truncate_prompt_tokens": -1 if body.get("truncation") == "auto" else None,
            "messages": ([{"role": "system", "content": system}] if system else []) + turns,
            "max_tokens": body.get("max_output_tokens"),
        }
        shared = shared_fields(body, "ignore_eos", "stop", "stop_token_ids")
        ask = msgspec.convert(shared | own, Ask, strict=False)
        ask.check("messages")
        return ask

    def whole(self) -> Json:
        status = _STATUSES.get(self.choices[0].finish_reason or "", "completed")
        return self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item("completed", [_part(self.choices[0].text)])],
            "usage": self._usage(),
            **(self._messages() if self._gives_messages else {}),
        }

    def as_it_stands(self) -> Json:
        if self.choices[0].finish_reason == "abort":
            return self._response("cancelled")  # with no usage
        return self.whole() if self.choices[0].finish_reason else self._response("queued")

    def history(self) -> list[Json]:
        turns = (self.ask.messages or [])[bool(self._instructions) :]
        return [*turns, {"role": "assistant", "content": self.choices[0].text}]

    def opening_events(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(stage, response=response) for stage in ("created", "in_progress")]

    def delta_events(self, choice: Choice, delta: Delta) -> list[Json]:
        if not delta.text:
            return []
        opening = self._open_item()
        return [*opening, self._part_event("output_text.delta", delta=delta.text, logprobs=[])]

    def closing_events(self) -> list[Json]:
        text, response = self.choices[0].text, self.whole()
        return [
            *self._open_item(),
            self._part_event("output_text.done", logprobs=[], text=text),
            self._part_event("content_part.done", part=_part(text)),
            self._event("output_item.done", item=response["output"][0], output_index=0),
            self._event("completed", response=response),
        ]

    def error_event(self, error: EngineError) -> Json:
        fields = {"code": error.kind, "message": error.message, "param": error.param}
        return {**fields, "sequence_number": next(self._sequence), "type": "error"}

    def _messages(self) -> Json:
        def raw(ids: list[int]) -> list[Json]:
            return [{"message": detokenize(ids), "tokens": ids, "type": "raw_message_tokens"}]

        ids = self.choices[0].ids
        return {"input_messages": raw(self.prompts[0]), "output_messages": raw(ids) if ids else []}

    def _open_item(self) -> list[Json]:
        if self._has_item:
            return []
        self._has_item = True
        return [
            self._event("output_item.added", item=self._item("in_progress", []), output_index=0),
            self._part_event("content_part.added", part=_part("") | {"logprobs": []}),
        ]

    def _event(self, kind: str, **fields: object) -> Json:
        fields |= {"sequence_number": next(self._sequence), "type": f"response.{kind}"}
        return dict(sorted(fields.items()))

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, content_index=0, item_id=self._item_id, output_index=0, **fields)

    def _item(self, status: str, content: list[Json]) -> Json:
        head = {"id": self._item_id, "content": content, "role": "assistant"}
        return {**head, "status": status, "type": "message", "phase": None}

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "created_at": self.created,
            "incomplete_details": None,
            "instructions": self._instructions,
            "metadata": None,
            "model": self.model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "temperature": 0.0,
            "tool_choice": "none",
            "tools": [],
            "top_p": 1.0,
            "background": self.is_background,
            "max_output_tokens": self._limit,
            **dict.fromkeys(("max_tool_calls", "previous_response_id", "prompt", "reasoning")),
            "service_tier": "auto",
            "status": status,
            **dict.fromkeys(("text", "top_logprobs")),
            "truncation": "disabled",
            **dict.fromkeys(("usage", "user")),
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "kv_transfer_params": self.transfer_params,
            **dict.fromkeys(("ec_transfer_params", "input_messages", "output_messages")),
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self.cached_tokens,
                "cache_write_tokens": self.created_cache_tokens,
                "input_tokens_per_turn": [],
                "cached_tokens_per_turn": [],
            },
            "output_tokens": self.generated,
            "output_tokens_details": {
                "reasoning_tokens": 0,
                "tool_output_tokens": 0,
                "output_tokens_per_turn": [],
                "tool_output_tokens_per_turn": [],
            },
            "total_tokens": self.prompt_tokens + self.generated,
        }


def _part(text: str) -> Json:
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}
