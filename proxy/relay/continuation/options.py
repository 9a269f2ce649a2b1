"""What a completion asked for, as far as it bears on continuing it."""

from typing import Any

from proxy.core.aliases import Json
from proxy.protocol.body import Body
from proxy.protocol.request import Request
from proxy.protocol.routes.completions import Completions

DEFAULT_COMPLETION_TOKENS = 16

# A refusal for their size has to come before the answer begins.
_READ_LATER = frozenset(
    (
        "max_tokens",
        "max_completion_tokens",
        "min_tokens",
        "stop",
        "include_stop_str_in_output",
        "include_reasoning",
        "stream_options",
        "continue_final_message",
    )
)
_GRAMMARS = {"structured_outputs", "structural_tag", "json_schema", "regex", "ebnf"} | {
    f"guided_{kind}" for kind in ("json", "regex", "choice", "grammar")
}


def can_continue(request: Request) -> bool:
    """A grammar would start again in the middle of the answer, and choices stop separately."""
    body = request.body
    return (
        isinstance(request.route, Completions)
        and not request.route.obstacle(body)
        and not any(map(body.is_set, _GRAMMARS & body.fields.keys()))
        and body.inner("response_format").get("type", "text", Any) == "text"
        and body.get("tool_choice", None, Any) in (None, "none", "auto")
    )


class Options:
    """Read on demand, since a request that goes well needs hardly any."""

    def __init__(self, request: Request) -> None:
        self._body: Body = request.body
        self._body.check_options(_READ_LATER)
        self.is_chat = "chat" in request.route.path
        self.wants_ids: bool = self._body.get("return_token_ids", False, bool)
        self.echoes: bool = self._body.get("echo", False, bool)

    @property
    def limit(self) -> int | None:
        is_chat = "messages" in self._body.fields
        for name in ("max_completion_tokens", "max_tokens") if is_chat else ("max_tokens",):
            limit: int | None = self._body.get(name, None, int)
            if limit is not None:
                return limit
        return None if is_chat else DEFAULT_COMPLETION_TOKENS

    @property
    def min_tokens(self) -> int:
        return self._body.get("min_tokens", 0, int)

    def limits_after(self, generated: int) -> Json | None:
        """For the rest of the answer. None if nothing is left."""
        limits: Json = (
            {"min_tokens": max(0, self.min_tokens - generated)} if self.min_tokens else {}
        )
        if (limit := self.limit) is None:
            return limits
        names = {"max_tokens"} | ({"max_completion_tokens"} & self._body.fields.keys())
        return limits | dict.fromkeys(names, limit - generated) if limit > generated else None

    @property
    def stops(self) -> list[str]:
        stop: str | list[str] = self._body.get("stop", [], str | list[str])
        return [each for each in ([stop] if isinstance(stop, str) else stop) if each]

    @property
    def includes_stop(self) -> bool:
        return self._body.get("include_stop_str_in_output", False, bool)

    @property
    def lag(self) -> int:
        """How many characters an engine holds back, in case they begin a stop string."""
        return 0 if self.includes_stop else max(map(len, self.stops), default=1) - 1

    @property
    def may_call_tools(self) -> bool:
        is_allowed = self._body.get("tool_choice", None, Any) != "none"
        return is_allowed and self._body.is_set("tools", besides=b"[]")

    @property
    def sees_tokens(self) -> bool:
        """Such a client would notice a token that is taken back."""
        return self.wants_ids or self._body.is_set("logprobs")

    @property
    def hides_reasoning(self) -> bool:
        return not self._body.get("include_reasoning", True, bool)

    @property
    def wants_usage(self) -> bool:
        stream_options: Json = self._body.get("stream_options", {}, Json)
        return bool(stream_options.get("include_usage")) or not self._body.is_set("stream")
