"""A request's JSON body. Only its top level is parsed, so each value travels byte for byte."""

import codecs
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from proxy.relay.failure import Failure, Fault

T = TypeVar("T")

Fields = dict[str, Raw]
TRANSFER_PARAMS = "kv_transfer_params"

_decode_fields = msgspec.json.Decoder(Fields).decode
_UNSET = (b"null", b"false")


def decode_or(default: T, raw: Raw | bytes | None, shape: Any) -> T:
    """Reads a value if it has the expected shape. Rejecting it is left to the engine."""
    try:
        return default if raw is None else msgspec.json.decode(raw, type=shape)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return default


class Body:
    def __init__(self, data: bytes) -> None:
        self.fields = _parse(data)
        # An engine trusts these blindly, and wrong ones kill it. vLLM also takes them from
        # its extra arguments.
        self.fields.pop(TRANSFER_PARAMS, None)
        extra: Fields = decode_or({}, self.fields.get("vllm_xargs"), Fields)
        if extra.pop(TRANSFER_PARAMS, None) is not None:
            self.fields["vllm_xargs"] = Raw(msgspec.json.encode(extra))
        self.model: str | None = decode_or(None, self.fields.get("model"), str)
        self.wants_stream: bool = decode_or(False, self.fields.get("stream"), bool)

    def encode(self, *, without: tuple[str, ...] = (), **changes: Any) -> bytes:
        fields = self.fields | changes
        for name in without:
            fields.pop(name, None)
        return msgspec.json.encode(fields)

    def can_be_split(self) -> bool:
        """Whether a decoder can answer from a prefiller's KV.

        One transfer holds one sequence, and none of the logprobs of its prompt.
        """
        return not (
            self._is_set("n", besides=b"1")
            or self._is_set("best_of", besides=b"1")
            or self._is_set("use_beam_search")
            or self._is_set("prompt_embeds")
            or self._is_set("prompt_logprobs")
            or (self._is_set("echo") and self._is_set("logprobs"))
            or len(self.prompts()) > 1
        )

    def can_be_evicted(self) -> bool:
        """False if the client's own stop string reads like the signal of an eviction."""
        return b"recomputed" not in bytes(self.fields.get("stop", b""))

    def prompts(self) -> list[Raw]:
        """Each prompt of a completion: a JSON string, or a list of token ids."""
        prompt = self.fields.get("prompt")
        if prompt is None:
            return []
        start = memoryview(prompt)[:64].tobytes()
        if not start.startswith(b"[") or start[1:].lstrip()[:1].isdigit():
            return [prompt]
        items: list[Raw] = decode_or([], prompt, list[Raw])
        return items if items and memoryview(items[0])[0] in b'"[' else [prompt]

    def _is_set(self, name: str, besides: bytes = b"null") -> bool:
        raw = self.fields.get(name)
        return raw is not None and memoryview(raw) not in (*_UNSET, besides)


def _parse(data: bytes) -> Fields:
    try:
        return _decode_fields(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        problem = "is nested too deeply"
    except msgspec.ValidationError:
        problem = "must be a JSON object"
    except msgspec.DecodeError as error:
        problem = f"is not valid JSON: {error}" if data.strip() else "is empty; send a JSON object"
    raise Failure.own(Fault.REJECTED, 400, f"the request body {problem}")
