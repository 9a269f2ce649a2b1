"""A prompt's token ids, as the first engine gave them. They are half as large again as its text."""

import xxhash

# About 2,500 tokens. A longer prompt's are asked for again by the few answers that need them.
MAX_KEPT_BYTES = 16 * 1024


class PromptIds:
    __slots__ = ("_digest", "count", "kept")

    def __init__(self, listed: bytes = b"", must_keep: bool = False) -> None:
        """`listed` is a list in JSON, or empty."""
        listed = compact(listed)
        self.count = listed.count(b",") + 1 if listed else 0
        self.kept = listed if must_keep or len(listed) <= MAX_KEPT_BYTES else b""
        self._digest = 0 if self.kept else xxhash.xxh3_128_intdigest(listed)

    def restore(self, listed: bytes) -> None:
        """Takes them back, if they are the same."""
        if xxhash.xxh3_128_intdigest(listed) == self._digest:
            self.kept = listed


def compact(listed: bytes) -> bytes:
    return listed.replace(b" ", b"")
