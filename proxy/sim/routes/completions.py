"""/v1/completions."""

import msgspec

from proxy.core.aliases import Json
from proxy.sim.ask import Ask
from proxy.sim.choice import Choice, Delta
from proxy.sim.routes.envelope import EnvelopedAnswer
from proxy.sim.routes.logprobs import completion_logprobs
from proxy.sim.tokens import detokenize


class CompletionAnswer(EnvelopedAnswer):
    id_prefix = "cmpl-"
    chunk_kind = "text_completion"

    def read(self, body: Json) -> Ask:
        ask = msgspec.convert(body | {"messages": None}, Ask, strict=False)
        ask.check("prompt")
        return ask

    def whole(self) -> Json:
        return self.reply("text_completion", [self._whole(each) for each in self.choices])

    def delta_events(self, choice: Choice, delta: Delta) -> list[Json]:
        ids = {
            "prompt_token_ids": self.if_asked(choice.prompt) if delta.is_first else None,
            "token_ids": self.if_asked(delta.ids),
        }
        return [self.chunk(choice, self._entry(choice, delta) | ids)]

    def closing_events(self) -> list[Json]:
        return self.usage_events()

    def _whole(self, choice: Choice) -> Json:
        delta = choice.take()
        return {
            "index": choice.index,
            **self._entry(choice, delta),
            "token_ids": self.if_asked(delta.ids),
            "prompt_logprobs": None,
            "prompt_token_ids": self.if_asked(choice.prompt),
            "routed_experts": None,
        }

    def _entry(self, choice: Choice, delta: Delta) -> Json:
        echoes = self.ask.echo and delta.is_first and not self.gives_ids
        top = self.ask.logprobs
        return {
            "text": (detokenize(choice.prompt) if echoes else "") + delta.text,
            "logprobs": None if top is None else completion_logprobs(delta, top),
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }
