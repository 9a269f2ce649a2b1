import enum
from typing import Any, ClassVar, NamedTuple

import msgspec
from msgspec import Raw

from proxy.core.aliases import Json
from proxy.protocol import sse
from proxy.protocol.body import Body, Fields, decode_or
from proxy.protocol.errors import JSON_TYPE, Failure, Fault, Reply

# In OpenAI's two spellings, Anthropic's, which leaves the cached ones out, and Cohere's.
_PROMPT_COUNTS = (
    "prompt_tokens",
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "image_tokens",
)


class Kind(enum.Enum):
    PREAMBLE = "what an engine sends before it knows that it can answer, such as a role"
    OUTPUT = "part of the answer"
    DONE = "the end of the answer"


class Obstacle(NamedTuple):
    """Why a request is not split between a prefiller and a decoder."""

    cause: str  # completes "one KV transfer cannot serve"
    is_certain: bool = True  # or it is split all the same where no engine could do it whole


class _Error(msgspec.Struct):
    code: int = 500


class Route:
    """The defaults are those of OpenAI's older routes."""

    # Events and answers with none of these are passed on without being parsed.
    signs: ClassVar[tuple[bytes, ...]] = ()
    generates: ClassVar[bool] = True  # in a way that can be split, streamed and scheduled by cache
    runs_model: ClassVar[bool] = True  # or an answer says nothing of the engine behind the server
    obeys_rank: ClassVar[bool] = False  # the header that names a data-parallel rank
    stores_answers: ClassVar[bool] = False
    takes_form: ClassVar[bool] = False
    kind_of_abort: ClassVar[Kind] = Kind.OUTPUT
    usage_details: ClassVar[str] = "prompt_tokens_details"
    token_mark: ClassVar[bytes] = b"\n\n"  # stands once in each event that carries output
    can_forbid_early_end: ClassVar[bool] = True  # of a prefill, before its one token
    hides_evictions: ClassVar[bool] = False

    def __init__(self, path: str) -> None:
        self.path = path

    def obstacle(self, body: Body, *, batches: bool = False) -> Obstacle | None:
        """What keeps any decoder from answering from a prefiller's KV.

        A transfer is used once, and holds nothing but the KV. It has one prompt, unless the
        connector takes `batches`.
        """
        return None if self.generates else Obstacle(self.path)

    def vllm_obstacle(self, body: Body) -> Obstacle | None:
        """What else does on vLLM, whose prefiller is asked for another length than its decoder."""
        return None

    def count_prompts(self, body: Body) -> int:
        return 1

    def count_choices(self, body: Body) -> int:
        """For each prompt."""
        return 1

    def count_sequences(self, body: Body) -> int:
        """That an engine generates for it at once."""
        return self.count_prompts(body) * self.count_choices(body)

    def can_take_apart(self, body: Body) -> bool:
        """Whether `one_choice` can make a request of each of its sequences."""
        return False

    def one_choice(self, body: Body, index: int) -> Body:
        """The request for one of them. The choices of a prompt follow each other."""
        raise NotImplementedError

    def takes_prompt_ids(self, body: Body) -> bool:
        """Whether one engine can give the prompt's ids, and another answer alike from them."""
        return False

    def needs_one_engine(self, body: Body) -> bool:
        """Whether it refers to something that only one engine has stored."""
        return False

    def output_limit(self, body: Body) -> int:
        """The most tokens that it asks for; 0 if it does not say."""
        names = ("max_completion_tokens", "max_tokens", "max_output_tokens")
        return max(0, next(filter(None, (body.get(name, 0, int) for name in names)), 0))

    def with_usage(self, body: Body) -> Body:
        """The same body, if its answer has the usage anyway."""
        return body

    def one_token(self, body: Body) -> Body:
        """The same prompt, for an answer that stops after one token, and for its length.

        Mooncake's and Ascend's connectors hold no blocks after any other finish.
        """
        raise NotImplementedError

    def has_ended_early(self, answer: bytes) -> bool:
        """Whether such an answer has had another finish all the same."""
        return False

    def kind_of(self, data: bytes, body: Body) -> Kind:
        """Classifies an event's data or a whole answer, and raises Failure for a bad end."""
        return Kind.OUTPUT

    def has_sign(self, data: bytes) -> bool:
        return max(map(data.find, self.signs), default=-1) >= 0

    def prompt_tokens(self, usage: Json) -> int:
        """With those that were cached; 0 if it does not say."""
        counts = filter(None, map(usage.get, _PROMPT_COUNTS))
        return sum([count for count in counts if isinstance(count, int) and count > 0])

    def output_tokens(self, usage: Json) -> int:
        count = usage.get("completion_tokens") or usage.get("output_tokens")
        return max(0, count) if isinstance(count, int) else 0

    def cached_tokens(self, usage: Json) -> int | None:
        details = usage.get(self.usage_details)
        cached = details.get("cached_tokens") if isinstance(details, dict) else None
        return cached if isinstance(cached, int) else None

    def set_cached_tokens(self, usage: Json, cached: int) -> None:
        usage[self.usage_details]["cached_tokens"] = cached

    def with_cached_tokens(self, data: bytes, cached: int) -> bytes:
        """A decoder may count all the KV that it pulled as cached. Users bill by this figure."""
        fields: Fields = decode_or({}, data, Fields)
        usage: Json = decode_or({}, fields.get("usage"), Json)
        if self.cached_tokens(usage) in (None, cached):
            return data
        self.set_cached_tokens(usage, cached)
        return msgspec.json.encode(fields | {"usage": usage})

    def error_reply(self, failure: Failure) -> Reply:
        return failure.reply

    def opening_of(self, preamble: bytes) -> Json:
        """What `error_events` needs of the data of a stream's first events."""
        return {}

    def error_events(self, failure: Failure, opening: Json, last_events: bytes) -> bytes:
        """What ends a stream that cannot be finished."""
        return sse.event_of(error_json(failure)) + sse.DONE_EVENT


class Pooling(Route):
    """Runs the model on one engine, and has no stream."""

    generates = False

    def output_limit(self, body: Body) -> int:
        return 1


class ChatBatch(Route):
    """Answers several conversations at once, on one engine."""

    generates = False

    def count_prompts(self, body: Body) -> int:
        return body.count_prompts("messages")


class Tokenizer(Route):
    generates = runs_model = False


def without_early_end(options: Body, without: tuple[str, ...] = (), **limits: Any) -> Body:
    """`min_tokens` alone lets these end an answer where a grammar or a list allows nothing else."""
    without = ("stop_token_ids", "allowed_token_ids", *without)
    return options.changed(without=without, ignore_eos=True, **limits)


def error_json(failure: Failure) -> bytes:
    """The engine's own error if a client would know it for one, and else ours."""
    fields: Fields = decode_or({}, failure.reply.body, Fields)
    if fields.get("error", Raw(b"null")) != Raw(b"null"):
        return failure.reply.body
    return Failure(failure.fault, failure.status, f"the engine failed: {failure.cause}").reply.body


def error_event_failure(data: bytes) -> Failure:
    fields: Fields = decode_or({}, data, Fields)
    code = decode_or(_Error(), fields.get("error"), _Error).code
    status = code if 400 <= code <= 599 else 500
    return Failure.of_engine(Reply(status, [JSON_TYPE], data), f"error event {status}")


def interruption(is_aborted: bool, stop_reason: Any, stops: Raw | None) -> Failure | None:
    """A finish that does not mean that the answer is whole."""
    if is_aborted:
        return Failure(Fault.ABORTED, 503, "the engine aborted the request")
    # Ascend's signal, unless it is the client's own stop string.
    if stop_reason == "recomputed" and b'"recomputed"' not in bytes(stops or b""):
        return Failure(Fault.EVICTED, 503, "the decoder ran out of room for this request")
    return None
