"""What a completion asked for, as far as it bears on continuing it."""

from typing import Any

from proxy.core.aliases import Json
from proxy.protocol.request import Request

DEFAULT_COMPLETION_TOKENS = 16

_GRAMMARS = {"structured_outputs", "structural_tag", "json_schema", "regex", "ebnf"} | {
    f"guided_{kind}" for kind in ("json", "regex", "choice", "grammar")
}
_READ_LATER = frozenset(
    ("tool_choice", "stream_options", "min_tokens", "max_tokens", "max_completion_tokens")
)


class Options:
    """Most are read only once an answer breaks, but a refusal for their size must come first."""

    def __init__(self, request: Request) -> None:
        body = self._body = request.body
        body.check_sizes(_READ_LATER)
        self.is_chat = "chat" in request.route.path
        self.wants_ids = body.is_on("return_token_ids")
        self.echoes = body.is_on("echo")
        self.includes_stop = body.is_on("include_stop_str_in_output")
        self.longest_stop = max(map(len, self.stops), default=1)
        # How many characters an engine holds back, in case they begin a stop string.
        self.lag = 0 if self.includes_stop else self.longest_stop - 1
        self._has_format = body.inner("response_format").get("type", "text", Any) != "text"

    @property
    def sees_tokens(self) -> bool:
        """Such a client would notice a token that is taken back."""
        return self.wants_ids or self._body.is_set("logprobs")

    @property
    def extends_final_message(self) -> bool:
        return self._body.is_on("continue_final_message")

    @property
    def hides_reasoning(self) -> bool:
        return self._body.hides_reasoning

    @property
    def may_call_tools(self) -> bool:
        return self._body.is_set("tools", besides=b"[]") and self._tool_choice != "none"

    @property
    def has_grammar(self) -> bool:
        is_forced = self._tool_choice not in (None, "none", "auto")
        return self._has_format or is_forced or any(map(self._body.is_set, _GRAMMARS))

    @property
    def wants_usage(self) -> bool:
        return self._body.streams_usage or not self._body.is_streamed

    @property
    def min_tokens(self) -> int:
        return self._body.get("min_tokens", 0, int)

    @property
    def stops(self) -> list[str]:
        """They are not kept, as a long list takes many times its bytes."""
        stop: str | list[str] = self._body.get("stop", [], str | list[str])
        return [each for each in ([stop] if isinstance(stop, str) else stop) if each]

    @property
    def _tool_choice(self) -> Any:
        return self._body.get("tool_choice", None, Any)

    @property
    def _limit(self) -> int | None:
        if "messages" not in self._body.fields:
            return self._body.get("max_tokens", DEFAULT_COMPLETION_TOKENS, int)
        return self._body.get("max_completion_tokens", self._body.get("max_tokens", None, int), int)

    def limits_after(self, generated: int) -> Json | None:
        """For the rest of the answer. None if nothing is left."""
        least, limit = self.min_tokens, self._limit
        limits = {"min_tokens": max(0, least - generated)} if least else {}
        if limit is None:
            return limits
        names = {"max_tokens"} | ({"max_completion_tokens"} & self._body.fields.keys())
        return limits | dict.fromkeys(names, limit - generated) if limit > generated else None
