"""The timing of an engine that batches. It is a model, and was not fitted to any GPU.

Each step gives every running answer a token, and computes a slice of the waiting prompts in the
order of their arrival. A request starts once its tokens fit into the KV memory. When answers
outgrow that, the youngest is preempted, and later computed again from its start.
"""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Callable

STEP_TOKENS = 4096  # of prompts
FULL_MEMORY_STEPS = 1.5  # what reading all of the KV adds to a step
DOUBLING_CONTEXT = 50_000  # a prompt's token at this position costs twice as much as its first


@dataclasses.dataclass(eq=False)
class Sequence:
    tokens: int  # of its prompt, and of its answer so far
    uncomputed: int
    on_token: Callable[[], object]


class Batch:
    def __init__(self, kv_tokens: int, step_seconds: float, token_seconds: float) -> None:
        self.kv_tokens = kv_tokens
        self.slowness = 1.0
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.preemptions = 0
        self._step_seconds = step_seconds
        self._token_seconds = token_seconds
        self._is_stepping = False

    @property
    def used(self) -> int:
        return sum(each.tokens for each in self.running)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        if not self._is_stepping:
            self._step(asyncio.get_running_loop().time(), [])

    def remove(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        if sequence in self.waiting:
            self.waiting.remove(sequence)

    def _step(self, now: float, served: list[Sequence]) -> None:
        """Ends one step, and starts the next. Late timers do not add up, as `now` is the plan's."""
        for sequence in served:
            if sequence in self.running:
                sequence.tokens += 1
                sequence.on_token()
        used = self._fill_memory()
        self._is_stepping = bool(self.running)
        seconds = self._step_seconds * (1 + FULL_MEMORY_STEPS * used / self.kv_tokens)
        served, budget = [], STEP_TOKENS
        for sequence in self.running:
            if count := min(budget, sequence.uncomputed):
                position = sequence.tokens - sequence.uncomputed + count / 2
                seconds += count * self._token_seconds * (1 + position / DOUBLING_CONTEXT)
                sequence.uncomputed, budget = sequence.uncomputed - count, budget - count
            if not sequence.uncomputed:
                served.append(sequence)
        if self._is_stepping:
            end = now + seconds * self.slowness
            asyncio.get_running_loop().call_at(end, self._step, end, served)

    def _fill_memory(self) -> int:
        used = self.used
        while used > self.kv_tokens and len(self.running) > 1:
            youngest, _ = self.running.popitem()
            used, youngest.uncomputed = used - youngest.tokens, youngest.tokens
            self.waiting.appendleft(youngest)
            self.preemptions += 1
        while self.waiting and (not used or used + self.waiting[0].tokens <= self.kv_tokens):
            used += self.waiting[0].tokens
            self.running[self.waiting.popleft()] = None
        return used


def prefill_seconds(tokens: int, token_seconds: float) -> float:
    """Of an uncached prompt, besides its steps."""
    return tokens * token_seconds * (1 + tokens / 2 / DOUBLING_CONTEXT)
