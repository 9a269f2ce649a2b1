"""Tells from an engine's counters whether it is generating, for streams that have gone silent."""

import asyncio

from proxy.core.placement import Charge
from proxy.core.tasks import Tasks
from proxy.fleet.probe import READINGS_PER_WAIT, Prober
from proxy.store.view import View

MAX_SECONDS_APART = 5  # SGLang's counter moves only every 40 steps
FRESH_SECONDS = 0.5


class Progress:
    def __init__(self, view: View, prober: Prober) -> None:
        self.tasks = Tasks()
        self._view = view
        self._prober = prober
        self._answers: dict[tuple[str, int | None], bool | None] = {}  # shared by a rank's streams

    def is_generating(self, charge: Charge) -> bool | None:
        """None while it is being found out, so ask again."""
        place = charge.backend, charge.rank
        if place not in self._answers:
            self._answers[place] = None
            self.tasks.start(self._find_out(*place))
        return self._answers[place]

    async def _find_out(self, address: str, rank: int | None) -> None:
        try:
            self._answers[address, rank] = await self._has_moved(address, rank)
            await asyncio.sleep(FRESH_SECONDS)
        finally:
            del self._answers[address, rank]

    async def _has_moved(self, address: str, rank: int | None) -> bool:
        if not (backend := self._view.backends.get(address)):
            return False
        before = (await self._prober.read(backend, rank)).tokens_seen
        seconds = self._view.config.stall_timeout / READINGS_PER_WAIT
        await asyncio.sleep(min(seconds, MAX_SECONDS_APART))
        after = (await self._prober.read(backend, rank)).tokens_seen
        return before is not None and after is not None and after > before
