"""What a batch returns: plain data, which pickles."""

import dataclasses
from typing import Any

Message = dict[str, Any]


@dataclasses.dataclass
class Turn:
    """One answer of the model. The prompt is the whole conversation, as the engine rendered it."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]  # one for each of token_ids
    finish_reason: str
    backend: str | None  # the engine that decoded it, unless the proxy hides that


@dataclasses.dataclass
class Rollout:
    index: int  # of its conversation in the batch
    messages: list[Message]
    turns: list[Turn] = dataclasses.field(default_factory=list)
    error: Exception | None = None  # what ended it early; the turns before that are kept

    @property
    def token_ids(self) -> list[int]:
        """All that the model generated, without what was said between its turns."""
        return [each for turn in self.turns for each in turn.token_ids]

    @property
    def logprobs(self) -> list[float]:
        return [each for turn in self.turns for each in turn.logprobs]
