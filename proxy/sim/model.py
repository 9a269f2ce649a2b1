"""A language model that is a hash: each token depends on all of the text before it.

So a wrong prompt, a stale KV or a lost token changes everything that follows.
"""

import zlib
from collections.abc import Iterator
from typing import Any

TOKEN_BYTES = 4
# One token in this many ends the answer, unless the request says ignore_eos.
MEAN_ANSWER_TOKENS = 200
MIN_ANSWER_TOKENS = 32

_WORDS = "the cat sat on a mat and saw sun sea sky red old new fox ran far to it was 海 é"
_PIECES = (*(f" {word}" for word in _WORDS.split()), ",", ".", "\n", '"', "🙂")


def tokenize(text: str) -> list[int]:
    """An id is its own bytes, so any text survives the round trip without a vocabulary."""
    data = text.encode()
    starts = range(0, len(data), TOKEN_BYTES)
    return [int.from_bytes(b"\x01" + data[start : start + TOKEN_BYTES]) for start in starts]


def bytes_of(ids: list[int]) -> bytes:
    return b"".join(each.to_bytes((each.bit_length() + 7) // 8)[1:] for each in ids)


def render_chat(messages: list[dict[str, Any]]) -> str:
    def text_of(content: Any) -> str:
        if isinstance(content, str):
            return content
        return "".join(part.get("text", "<media>") for part in content or [])

    turns = (f"<{message['role']}>{text_of(message.get('content'))}</>" for message in messages)
    return "".join(turns) + "<assistant>"


def kv_of(ids: list[int]) -> int:
    """All that the model keeps of a prompt."""
    return zlib.crc32(bytes_of(ids))


def generate(kv: int, min_tokens: float) -> Iterator[str]:
    """Yields tokens until the model ends its answer."""
    count = 0
    while count < max(min_tokens, MIN_ANSWER_TOKENS) or kv % MEAN_ANSWER_TOKENS:
        piece = _PIECES[(kv >> 8) % len(_PIECES)]
        yield piece
        kv = zlib.crc32(piece.encode(), kv)
        count += 1
