"""The events of /v1/responses, for blocks.py."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from proxy.core.aliases import Json
from proxy.protocol.body import Body, decode_or
from proxy.protocol.request import Request
from proxy.relay.answer import Ask
from proxy.relay.continuation.blocks import BlockAnswer, Method, Resumption, Step
from proxy.relay.continuation.parts import CALL_ID_FIELDS, Kind, Part
from proxy.relay.continuation.resuming import count_prompt, extended
from proxy.relay.stored import BEGINNING, Beginning, whole_response

# By an item's type: its kind, the name of its events, and the field that has its text in those.
_ITEMS: dict[str, tuple[Kind, str, str]] = {
    "reasoning": ("reasoning", "reasoning_text", "text"),
    "message": ("text", "output_text", "text"),
    "function_call": ("call", "function_call_arguments", "arguments"),
    "custom_tool_call": ("call", "custom_tool_call_input", "input"),
}
_SAYING = {f"response.{name}.delta" for _, name, _ in _ITEMS.values()}
_FRAMING = re.compile(r"response\.(content_part\.added|reasoning_part\.added|\w+\.done)")
_SILENT = re.compile(r"response\.(created|queued|in_progress|completed|incomplete)")


class ResponsesAnswer(BlockAnswer):
    say_mark = b".delta\ndata:"
    stop_field = "stop"
    _sequence_number = _attempts = 0

    def _step_of(self, event: Json) -> Step:
        name = str(event.get("type"))
        match event:
            case {"delta": str(text)} if name in _SAYING and not event.get("content_index"):
                return Step("say", text)
            case {"type": "response.output_item.added", "item": {"type": str(kind)} as item}:
                if kind in _ITEMS:
                    return Step("open", part=Part(_ITEMS[kind][0], "", str(item.get("name")), item))
            case {"type": "response.output_item.done"}:
                return Step("close")
        if _FRAMING.fullmatch(name):
            return Step("framing")
        return Step("nothing" if _SILENT.fullmatch(name) else "unknown")

    def _begin_segment(self) -> None:
        super()._begin_segment()
        self._sequence_number = int(self._last_told.get("sequence_number") or 0)

    def _frame(self, event: Json) -> bytes:
        self._sequence_number += 1
        return super()._frame(event | {"sequence_number": self._sequence_number})

    def _events_for(self, step: Step, parts: list[Part]) -> list[Json]:
        part, index = parts[-1], len(parts) - 1
        (_, name, field), is_call = _ITEMS[part.opening["type"]], part.kind == "call"

        def of_item(stage: str, item: Json) -> Json:
            return {"type": f"response.output_item.{stage}", "item": item, "output_index": index}

        def within(kind: str, **fields: object) -> Json:
            place = {"item_id": part.opening.get("id"), "output_index": index}
            place |= {} if is_call else {"content_index": 0}
            place |= {"logprobs": []} if kind.startswith("output_text") else {}
            return {"type": f"response.{kind}", **place, **fields}

        if step.does == "say":
            return [within(f"{name}.delta", delta=step.text)]
        if step.does == "open":
            content = [] if is_call else [within("content_part.added", part=_content_of(part))]
            return [of_item("added", part.opening), *content]
        done = within(f"{name}.done", **{field: part.text}) | (
            {"name": part.name} if is_call else {}
        )
        content = [] if is_call else [within("content_part.done", part=_content_of(part))]
        return [done, *content, of_item("done", _item_of(part))]

    def _ending_for(self, event: Json, parts: list[Part], resumption: Resumption) -> Json | None:
        match event:
            case {"type": "response.completed" | "response.incomplete", "response": dict(response)}:
                response = whole_response(response) | self.opening
                return event | {"response": response | {"output": [*map(_item_of, parts)]}}
        return None

    def _with_turn(self, body: Body, parts: Sequence[Part]) -> Body:
        return extended(body, "input", [*map(_item_of, parts)])

    def _body_for_the_rest(self, resumption: Resumption, limit: int) -> Body:
        body, first = resumption.request.body, self._first.body
        is_stored, self._attempts = first.is_on("store", default=True), self._attempts + 1
        told = self._read_told() if is_stored else []
        beginning = Beginning(
            attempt=self._attempts,
            output=[*map(_item_of, resumption.given)] if is_stored else [],
            ids=[{n: e.opening[n] for n in CALL_ID_FIELDS if n in e.opening} for e in told],
            opening=self.opening,
            prompt_tokens=resumption.prompt_tokens,
            generated=resumption.generated,
            reasoning_tokens=resumption.reasoning_tokens,
            is_spent=resumption.is_spent,
            max_output_tokens=first.get("max_output_tokens", None, int),
            metadata=first.get("metadata", None, Json),
        )
        if resumption.request.prompt_ids:  # only a response that follows this one reads it
            body = self._with_turn(body, resumption.given)
        body = body.changed(metadata={BEGINNING: msgspec.json.encode(beginning).decode()})
        return body.changed(max_output_tokens=limit) if limit else body

    def _has_grammar(self) -> bool:
        body = self._first.body
        is_forced = body.get("tool_choice", None, Any) not in (None, "none", "auto")
        has_format = body.inner("text").inner("format").get("type", "text", Any) != "text"
        return is_forced or has_format or body.is_set("structured_outputs")

    def _allows_several_calls(self) -> bool:
        return self._first.body.is_on("parallel_tool_calls", default=True)

    def _is_continuable(self) -> bool:
        """An engine's own tools would run again, and the last events would lack logprobs."""
        body, route = self._first.body, self._first.route
        wants_logprobs = "message.output_text.logprobs" in body.get(
            "include", list[Any](), list[Any]
        )
        has_obstacle = route.obstacle(body.changed(without=("previous_response_id",)))
        return bool(self.opening) and not (wants_logprobs or has_obstacle)

    def _all_methods(self) -> list[Method]:
        return [*super()._all_methods(), self._by_text]

    def _request_again(self) -> Request:
        return self._first.with_body(self._first.body.changed(request_id=self.opening["id"]))

    async def _by_template(self, told: list[Part], ask: Ask) -> Resumption | None:
        return await super()._by_template(told, ask) if self._begins_a_turn() else None

    async def _by_text(self, told: list[Part], ask: Ask) -> Resumption | None:
        """vLLM goes on with a last message that is incomplete. Another engine may close it."""
        is_plain = [each.kind for each in told] == ["text"] and self._begins_a_turn()
        if not is_plain or self._has_grammar():
            return None
        first, item = self._request_again(), _item_of(told[0])
        left_open, closed = (
            first.with_body(extended(first.body, "input", [item | {"status": status}]))
            for status in ("incomplete", "completed")
        )
        counts = [await count_prompt(each, ask) for each in (first, left_open, closed)]
        if not 0 < counts[0] < counts[1] < counts[2]:
            return None
        return self._resume(Resumption(left_open, told, counts[0], counts[1] - counts[0]))

    def _begins_a_turn(self) -> bool:
        body = self._first.body
        items: list[Raw] = decode_or([], body.fields.get("input"), list[Raw])
        last: Json = decode_or({}, items[-1], Json) if items else {}
        is_extending = last.get("status") in ("in_progress", "incomplete")
        return not (is_extending or body.hides_reasoning)


def _content_of(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": None}


def _item_of(part: Part) -> Json:
    field = _ITEMS[part.opening["type"]][2]
    said = {field: part.text} if part.kind == "call" else {"content": [_content_of(part)]}
    return part.opening | said | ({"status": "completed"} if "status" in part.opening else {})
