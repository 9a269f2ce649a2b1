"""Log probabilities that depend only on the token, so that a continuation repeats them."""

import itertools

from proxy.core.aliases import Json
from proxy.sim.choice import Delta


def chat_logprobs(delta: Delta, top: int) -> Json:
    def entry(text: str, logprob: float) -> Json:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    content = [
        entry(*ranked[0]) | {"top_logprobs": [entry(*each) for each in ranked[:top]]}
        for ranked in _rankings(delta, top)
    ]
    return {"content": content}


def completion_logprobs(delta: Delta, top: int) -> Json:
    rankings = _rankings(delta, top)
    offsets = itertools.accumulate(map(len, delta.token_texts), initial=delta.text_offset)
    return {
        "text_offset": list(offsets)[:-1],
        "token_logprobs": [ranked[0][1] for ranked in rankings],
        "tokens": delta.token_texts,
        "top_logprobs": [dict(ranked) for ranked in rankings],
    }


def _rankings(delta: Delta, top: int) -> list[list[tuple[str, float]]]:
    """For each token, itself and then its rivals."""
    return [
        [(text, -(1 + token % 61) / 64), *((f"<{rank}>", -1.0 - rank) for rank in range(1, top))]
        for token, text in zip(delta.ids, delta.token_texts, strict=True)
    ]
