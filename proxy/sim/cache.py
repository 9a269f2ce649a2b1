from collections import OrderedDict

BLOCK_TOKENS = 32


class PrefixCache:
    """Whole blocks, each known by all that precedes it; the least recently used goes first."""

    def __init__(self, capacity: int) -> None:
        self.queried_tokens = 0
        self.hit_tokens = 0
        self._capacity = capacity
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def admit(self, ids: list[int], salt: str | None = None) -> int:
        """Caches a prompt, and returns how many of its tokens were there already."""
        chain = [hash(salt)]
        # The last token is always computed, since it gives the first token of the answer.
        for end in range(BLOCK_TOKENS, len(ids), BLOCK_TOKENS):
            chain.append(hash((chain[-1], *ids[end - BLOCK_TOKENS : end])))
        hit_tokens = self.keep(chain[1:]) * BLOCK_TOKENS
        self.queried_tokens += len(ids)
        self.hit_tokens += hit_tokens
        return hit_tokens

    def keep(self, blocks: list[int]) -> int:
        """Returns how many of the first were there already."""
        hits = next((i for i, block in enumerate(blocks) if block not in self._blocks), len(blocks))
        for block in reversed(blocks):  # so that a prompt's tail is evicted before its head
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return hits

    def clear(self) -> None:
        self._blocks.clear()
