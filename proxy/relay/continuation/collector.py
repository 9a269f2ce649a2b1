"""Lets an unstreamed answer go on as a stream, and turns that back into one reply."""

import msgspec

from proxy.core.aliases import Json
from proxy.protocol.errors import Reply
from proxy.relay.continuation.chunk import REASONING_FIELDS, TEXT_FIELDS, Chunk

CHUNK_BYTES = 1500  # a parsed event


class Collector:
    def __init__(self, interrupted: Reply) -> None:
        self._reply = interrupted
        self._chunks: list[Chunk] = []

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

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)

    def count_bytes(self) -> int:
        return len(self._reply.body) + CHUNK_BYTES * len(self._chunks)

    def clear(self) -> None:
        self._chunks.clear()

    def reply(self, wants_ids: bool) -> Reply:
        whole = Chunk(msgspec.json.decode(self._reply.body))
        choice, message = whole.choice, whole.choice.get("message", whole.choice)
        for field in TEXT_FIELDS:
            text = "".join(chunk.said.get(field) or "" for chunk in self._chunks)
            if text or message.get(field):
                message[field] = text
        logprobs: dict[str, list[object]] = {}
        for chunk in self._chunks:
            for name, entries in (chunk.choice.get("logprobs") or {}).items():
                logprobs.setdefault(name, []).extend(entries or ())
            if chunk.is_finish:
                choice |= {
                    name: chunk.choice.get(name) for name in ("finish_reason", "stop_reason")
                }
        choice["logprobs"] = logprobs or None
        choice["token_ids"] = [each for chunk in self._chunks for each in chunk.ids or ()]
        if not wants_ids:
            whole.hide("token_ids")
            whole.hide("prompt_token_ids")
        # The first engines' figures for the prompt are the true ones.
        usage = {**(self._chunks[-1].fields.get("usage") or {})} if self._chunks else {}
        usage.pop("prompt_tokens_details", None)
        whole.fields["usage"] = (whole.fields.get("usage") or {}) | usage
        return self._reply._replace(body=whole.encode())
