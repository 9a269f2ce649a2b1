"""What differs between KV connectors: the bodies of the two legs."""

from typing import Protocol

import msgspec
from msgspec import Raw

from proxy.relay.body import TRANSFER_PARAMS, Body
from proxy.relay.failure import Failure, Fault

Params = Raw | None  # opaque; None where the KV goes through a shared store


class Dialect(Protocol):
    def prefill_body(self, body: Body) -> bytes: ...

    def read_params(self, prefill_answer: bytes) -> Params: ...

    def decode_body(self, body: Body, params: Params) -> bytes: ...

    def release_body(self, params: Raw) -> bytes:
        """A completion that makes a decoder free the prefiller's blocks."""


class _PrefillAnswer(msgspec.Struct):
    choices: Raw
    kv_transfer_params: Raw = Raw(b"null")


class Nixl:
    """The prefiller answers with parameters, by which the decoder then pulls the KV."""

    _decode_answer = msgspec.json.Decoder(_PrefillAnswer).decode

    def prefill_body(self, body: Body) -> bytes:
        # Ascend's connectors hold blocks only after a finish by length, hence min_tokens.
        limits = {"max_tokens": 1, "min_tokens": 1}
        if "max_completion_tokens" in body.fields:
            limits["max_completion_tokens"] = 1
        return body.encode(
            without=("stream_options",),
            stream=False,
            kv_transfer_params={"do_remote_decode": True, "do_remote_prefill": False},
            **limits,
        )

    def read_params(self, prefill_answer: bytes) -> Params:
        try:
            params = self._decode_answer(prefill_answer).kv_transfer_params
        except (msgspec.DecodeError, RecursionError):
            raise Failure.own(Fault.ERROR, 502, "the prefiller's answer is no completion") from None
        return None if params == Raw(b"null") else params.copy()

    def decode_body(self, body: Body, params: Params) -> bytes:
        return body.encode() if params is None else body.encode(kv_transfer_params=params)

    def release_body(self, params: Raw) -> bytes:
        # vLLM has no route for this, but frees the blocks of any request that it turns down.
        rejected = {"model": "pd-proxy-releases-blocks", "prompt": "x", "max_tokens": 1}
        return msgspec.json.encode({**rejected, TRANSFER_PARAMS: params})


DIALECTS: dict[str, type[Dialect]] = {"nixl": Nixl}
