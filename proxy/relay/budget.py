"""Keeps retries from multiplying an overload: a token bucket, as in Finagle."""

import time

RETRIES_A_REQUEST = 0.2
RETRIES_A_SECOND = 5
BURST = 50


class RetryBudget:
    """Pays for the retries that have no working backend to go to."""

    def __init__(self) -> None:
        self._balance: float = BURST
        self._refilled = time.monotonic()

    def count_request(self) -> None:
        self._balance = min(BURST, self._balance + RETRIES_A_REQUEST)

    def spend(self) -> bool:
        now = time.monotonic()
        self._balance = min(BURST, self._balance + (now - self._refilled) * RETRIES_A_SECOND)
        self._refilled = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
