"""What this replica alone thinks of the backends. The relay raises doubts; probes settle them."""

from collections import Counter

# An engine may fail every request while its /health is fine.
ERRORS_BEFORE_A_TEST = 3


class Suspicions:
    """Each set holds addresses of registered backends only."""

    def __init__(self) -> None:
        self.to_probe: set[str] = set()
        self.avoided: set[str] = set()  # chosen only when no other backend is left
        self.stalled: set[str] = set()  # must generate a token to be trusted again
        self.unreachable: set[str] = set()  # failed its probes: never chosen, nor waited for
        self.refuse_ids: set[str] = set()  # have refused a chat for asking for token ids
        self.errors: Counter[str] = Counter()  # since its last answer
        self.last_alive: dict[str, float] = {}  # when a token or an answer last came from each

    def test(self, address: str) -> None:
        """Has the backend generate a token, without avoiding it meanwhile."""
        self.to_probe.add(address)
        self.stalled.add(address)

    def count_error(self, address: str) -> None:
        self.errors[address] += 1
        if self.errors[address] >= ERRORS_BEFORE_A_TEST:
            del self.errors[address]
            self.test(address)

    def suspect(self, address: str, *, stalled: bool = False) -> None:
        self.to_probe.add(address)
        self.avoided.add(address)
        if stalled:
            self.stalled.add(address)

    def clear(self, address: str) -> None:
        for doubts in (self.to_probe, self.avoided, self.stalled, self.unreachable):
            doubts.discard(address)

    def forget(self, address: str) -> None:
        self.clear(address)
        self.refuse_ids.discard(address)
        self.last_alive.pop(address, None)
        del self.errors[address]
