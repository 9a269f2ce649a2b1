"""What the routes that generate have in common."""

import abc
import time

import msgspec

from proxy.core.aliases import Json
from proxy.protocol.sse import DONE_EVENT, event_of
from proxy.sim.ask import Ask
from proxy.sim.cache import BLOCK_TOKENS
from proxy.sim.choice import Choice, Delta
from proxy.sim.errors import EngineError
from proxy.sim.settings import SimSettings

FINGERPRINT = "pd-proxy-sim"
_ON_EVERY_ROUTE = (
    "model",
    "stream",
    "cache_salt",
    "kv_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
)


class Answer(abc.ABC):
    """Reads one request, and writes its choices as a reply or as the events of a stream."""

    id_prefix: str
    last_bytes = DONE_EVENT
    obeys_rank = True

    def __init__(self, body: Json, request_id: str, settings: SimSettings) -> None:
        self.settings = settings
        self.ask = self.read(body)
        self.prompts = self.ask.prompts(settings)
        self.id = self.id_prefix + request_id
        self.model = settings.model
        self.created = int(time.time())
        self.choices: list[Choice] = []
        self.prompt_tokens = sum(map(len, self.prompts))
        self.address = ("", 0)  # of its engine
        self.rank = 0
        self.cached_tokens = 0
        self.uncomputed_tokens = 0  # that are left to the batch
        self.transfer_params: Json | None = None
        self.gives_ids = bool(self.ask.return_token_ids) and not settings.no_token_ids

    @abc.abstractmethod
    def read(self, body: Json) -> Ask: ...

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @abc.abstractmethod
    def delta_events(self, choice: Choice, delta: Delta) -> list[Json]: ...

    @abc.abstractmethod
    def closing_events(self) -> list[Json]: ...

    def opening_events(self) -> list[Json]:
        return []

    def error_event(self, error: EngineError) -> Json:
        return error.body

    @staticmethod
    def error_body(error: EngineError, settings: SimSettings) -> Json:
        return {"object": "error", **error.body["error"]} if settings.is_sglang else error.body

    @staticmethod
    def frame(event: Json) -> bytes:
        return event_of(msgspec.json.encode(event))

    @property
    def generated(self) -> int:
        return sum(choice.generated for choice in self.choices)

    @property
    def created_cache_tokens(self) -> int:
        return max(0, self.prompt_tokens // BLOCK_TOKENS * BLOCK_TOKENS - self.cached_tokens)

    def usage(self, **details: int | None) -> Json:
        details = {"cached_tokens": self.cached_tokens, **details}
        cached = None if self.settings.no_cached_usage else details
        return counts(self.prompt_tokens, self.generated) | {"prompt_tokens_details": cached}


def counts(prompt_tokens: int, generated: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + generated,
        "completion_tokens": generated,
    }


def named_event(event: Json) -> bytes:
    return b"event: %s\n%s" % (event["type"].encode(), event_of(msgspec.json.encode(event)))


def shared_fields(body: Json, *more: str) -> Json:
    """The fields of a body that mean the same as in a chat. A route ignores the others."""
    return {name: body[name] for name in (*_ON_EVERY_ROUTE, *more) if name in body}
