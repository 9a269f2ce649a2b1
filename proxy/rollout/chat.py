"""One chat completion: its request in the manner of `openai`'s client, and its reply."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import httpx
import msgspec
import openai
from openai.types.chat import ChatCompletion

from proxy.core.aliases import Json
from proxy.rollout.errors import RolloutError
from proxy.rollout.replicas import json_of
from proxy.rollout.results import Message, Turn


class ChatRequest(NamedTuple):
    body: Json
    headers: dict[str, str]
    timeout: float | None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "ChatRequest":
        """A deep copy, so that neither side sees what the other changes later."""
        body = {
            name: value
            for name, value in arguments.items()
            if not isinstance(value, openai.NotGiven | openai.Omit)
        }
        headers = {name.lower(): v for name, v in (body.pop("extra_headers", None) or {}).items()}
        timeout = body.pop("timeout", None)
        if not isinstance(timeout, int | float | None):
            raise TypeError("timeout is a number of seconds")
        body |= body.pop("extra_body", None) or {}
        if body.get("stream"):
            raise ValueError("rollouts are not streamed; leave out stream")
        return cls(plain(body), headers, timeout)


class ChatReply(NamedTuple):
    fields: Json
    backend: str | None

    @classmethod
    def of(cls, response: httpx.Response) -> "ChatReply":
        fields = json_of(response)
        if not fields.get("choices"):
            raise RolloutError("the reply has no choices")
        return cls(fields, response.headers.get("x-decode-backend"))

    def completion(self) -> ChatCompletion:
        try:
            return ChatCompletion.model_validate(self.fields)
        except ValueError:
            # Far slower, but it takes what only vLLM says, such as finish_reason "abort".
            return ChatCompletion.construct(**self.fields)

    def message(self) -> Message:
        said = self.fields["choices"][0]["message"]
        return {name: value for name, value in said.items() if value or name == "content"}

    def turn(self, asked: Json) -> Turn:
        """A trainer must not take missing ids for an empty answer."""
        choice = self.fields["choices"][0]
        ids = choice.get("token_ids")
        logprobs = [each["logprob"] for each in (choice.get("logprobs") or {}).get("content") or ()]
        if asked["return_token_ids"] and ids is None:
            raise RolloutError("the engine gave no token ids; pass return_token_ids=False")
        if asked["logprobs"] and ids and len(ids) != len(logprobs):
            raise RolloutError(f"the engine gave {len(logprobs)} logprobs for {len(ids)} tokens")
        prompt_ids = self.fields.get("prompt_token_ids") or []
        return Turn(prompt_ids, ids or [], logprobs, choice["finish_reason"], self.backend)


def plain(value: Any) -> Any:
    """A copy made of JSON's types."""
    return msgspec.to_builtins(value, enc_hook=_convert)


def _convert(value: Any) -> Any:
    if isinstance(value, openai.BaseModel):  # as when a reply's message is sent back
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
