import collections

BYTES_PER_TOKEN = 4
BLOCK_TOKENS = 256  # vLLM's are 16, which would cost the engine more than the proxy


class PrefixCache:
    """Whole blocks under chained hashes, dropping the least recently used."""

    def __init__(self, blocks):
        self.blocks = blocks
        self._held = collections.OrderedDict()

    def admit(self, prompt):
        """Stores the prompt, and returns how many of its tokens were there already."""
        chain, link, step = [], 0, BLOCK_TOKENS * BYTES_PER_TOKEN
        for end in range(step, len(prompt) + 1, step):
            chain.append(link := hash((link, prompt[end - step : end])))
        found = next((at for at, link in enumerate(chain) if link not in self._held), len(chain))
        # Like vLLM, evict a prompt from its end.
        for link in reversed(chain):
            self._held[link] = None
            self._held.move_to_end(link)
        while len(self._held) > self.blocks:
            self._held.popitem(last=False)
        return found * BLOCK_TOKENS
