"""Dynamo's preprocessed request, and the completion that it amounts to."""

from typing import Annotated, Any

import msgspec

from proxy.core.aliases import Json
from proxy.protocol.body import Body
from proxy.protocol.errors import Failure, Fault

MAX_STOP_STRINGS = 256
MAX_TOKEN_IDS = 2_000_000

TokenId = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
# The text "nan" is read as a number too, and would reach the engine as null.
Finite = Annotated[float, msgspec.Meta(ge=-1e308, le=1e308)]
StopString = Annotated[str, msgspec.Meta(min_length=1)]
StopStrings = Annotated[list[StopString], msgspec.Meta(max_length=MAX_STOP_STRINGS)]

_NULL = msgspec.Raw(b"null")
_PASSED_ON = ("model", "priority", "cache_salt")
# Dynamo's other fields are notes for its own pipeline. These would change the answer.
_OTHER_PROMPTS = ("batch_token_ids", "multi_modal_data", "prompt_embeds")


class StopConditions(msgspec.Struct):
    max_tokens: Positive | None = None
    min_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids_hidden: list[TokenId] | None = None
    ignore_eos: bool | None = None


class SamplingOptions(msgspec.Struct):
    n: Positive | None = None
    best_of: Positive | None = None
    temperature: Finite | None = None
    top_p: Finite | None = None
    top_k: int | None = None
    min_p: Finite | None = None
    seed: int | None = None
    presence_penalty: Finite | None = None
    frequency_penalty: Finite | None = None
    repetition_penalty: Finite | None = None
    length_penalty: Finite | None = None
    use_beam_search: bool | None = None
    include_stop_str_in_output: bool | None = None  # of text, so the ids are the same either way


class Order(msgspec.Struct):
    token_ids: Annotated[list[TokenId], msgspec.Meta(min_length=1)]
    stop_conditions: StopConditions = msgspec.field(default_factory=StopConditions)
    sampling_options: SamplingOptions = msgspec.field(default_factory=SamplingOptions)
    eos_token_ids: list[TokenId] = []
    model: str | None = None

    @classmethod
    def read(cls, body: Body) -> "Order":
        known = [(name, body.fields.get(name, _NULL)) for name in cls.__struct_fields__]
        given = Body({name: raw for name, raw in known if raw != _NULL}).encode()
        if given.count(b",") > MAX_TOKEN_IDS:
            raise Failure(Fault.REJECTED, 400, f"the request has over {MAX_TOKEN_IDS} token ids")
        try:
            order = msgspec.json.decode(given, type=cls, strict=False)
        except (ValueError, msgspec.DecodeError, RecursionError) as problem:
            raise Failure(Fault.REJECTED, 400, str(problem)) from None
        _refuse_unknown_options(body)
        _refuse_searches(order.sampling_options)
        return order

    @property
    def hidden_ids(self) -> list[int]:
        return self.stop_conditions.stop_token_ids_hidden or []

    def completion(self, body: Body, max_tokens: int) -> Body:
        conditions = self.stop_conditions
        stops = [conditions.stop] if isinstance(conditions.stop, str) else conditions.stop
        eos_ids = [] if conditions.ignore_eos else self.eos_token_ids
        options = msgspec.structs.asdict(self.sampling_options) | {
            "min_tokens": conditions.min_tokens,
            "ignore_eos": conditions.ignore_eos,
            "stop": stops or None,
            "stop_token_ids": list(dict.fromkeys(self.hidden_ids + eos_ids)) or None,
            # Otherwise the text lags, and does not show which ids may begin a stop string.
            "include_stop_str_in_output": True if stops else None,
        }
        return Body({name: body.fields[name] for name in _PASSED_ON if body.is_set(name)}).changed(
            without=("best_of", "length_penalty", "use_beam_search"),
            prompt=self.token_ids,
            max_tokens=max_tokens,
            stream=True,
            return_token_ids=True,
            **{name: value for name, value in options.items() if value is not None},
        )


def _refuse_unknown_options(body: Body) -> None:
    """An engine ignores what it does not know, and the caller would never find out."""
    known = {
        "stop_conditions": StopConditions.__struct_fields__,
        "sampling_options": SamplingOptions.__struct_fields__,
        "output_options": ("skip_special_tokens", "formatted_prompt"),  # of text
    }
    for group, names in known.items():
        options: Json = body.get(group, {}, Json)
        for name, value in options.items():
            if name not in names and _says_something(value):
                raise _refusal(f"{group}.{name[:100]}", "/generate has no such option")
    for group in ("stop_conditions", "sampling_options"):
        for name in known[group]:
            if body.is_set(name):
                raise _refusal(name, f"it belongs in {group}")
    for name in _OTHER_PROMPTS:
        if _says_something(body.get(name, None, Any)):
            raise _refusal(name, "the prompt is token_ids alone")


def _refuse_searches(options: SamplingOptions) -> None:
    if options.use_beam_search:
        raise _refusal("sampling_options.use_beam_search", "engines cannot stream a beam search")
    if options.length_penalty not in (None, 1):
        raise _refusal("sampling_options.length_penalty", "it applies only to a beam search")
    if options.best_of not in (None, options.n or 1):
        raise _refusal("sampling_options.best_of", "engines return all that they sample; use n")


def _says_something(value: Any) -> bool:
    return value is not False and value not in (None, [], {})


def _refusal(option: str, reason: str) -> Failure:
    return Failure(Fault.REJECTED, 400, f"{option} cannot be honoured: {reason}")
