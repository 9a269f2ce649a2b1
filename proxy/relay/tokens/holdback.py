"""Keeps ids from the client while no other engine could go on from them.

A new engine would miss a stop string that began before its prompt ended. And after a prompt that
ends inside a character, vLLM looks for stop strings in the prompt too. Without stop strings, text
does not matter and nothing is held.
"""

from proxy.relay.continuation.spelling import MAX_TOKENS_IN_A_CHARACTER


class Holdback:
    """For one attempt. What it still holds when that fails is generated again."""

    def __init__(self, stops: list[str]) -> None:
        self.may_end_inside_character = False  # of the ids that it released last
        self._stops = stops
        self._held: list[int] = []
        self._partial = ""  # the end of the text, as far as it may begin a stop string
        self._silent = 0

    def add(self, ids: list[int], text: str) -> list[int]:
        """Returns the ids that the client can have now."""
        if not self._stops:
            return ids
        self._held += ids
        self._silent = 0 if text else self._silent + len(ids)
        self._partial = self._start_of_a_stop(self._partial + text)
        if self._partial or 0 < self._silent < MAX_TOKENS_IN_A_CHARACTER or not self._held:
            return []
        self.may_end_inside_character = len(ids) > 1 or not text
        return self.release()

    def release(self) -> list[int]:
        held, self._held = self._held, []
        return held

    def _start_of_a_stop(self, text: str) -> str:
        earliest = len(text)
        for stop in self._stops:
            at = text.find(stop[0], max(0, len(text) - len(stop) + 1), earliest)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, earliest)
            earliest = earliest if at < 0 else at
        return text[earliest:]
