"""The one budget for all that open requests hold. Past it they wait, or are refused."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable

REQUEST_BYTES = 48 * 1024  # of an open request, besides its body and its answer
# An owner may hold this many times what it leaves free, so a flood always leaves room for others.
# Switches share their buffers so (Choudhury and Hahne's dynamic thresholds).
SHARE_OF_FREE = 4
WAITING_SHARE = 1 / 8  # of the budget, for what requests hold while they wait for the rest
MEASURE_SECONDS = 0.5


class NoMemory(Exception):
    """There is no room, and none to wait in."""


class Room:
    """The memory of one request."""

    __slots__ = ("body", "measure", "owner", "size", "throttle")

    def __init__(self) -> None:
        self.owner: Hashable = None
        self.size = 0
        self.body = 0  # as it came, since its fields keep all of it alive
        # An answer grows, and cannot be refused halfway. So it is measured, and slowed if need be.
        self.measure: Callable[[], int] | None = None
        self.throttle: Callable[[bool], None] | None = None


class _Budget:
    def __init__(self, size: int) -> None:
        self.free = size
        self._held: dict[Hashable, int] = {}

    def fits(self, owner: Hashable, size: int, instead_of: int = 0) -> bool:
        """What it has already must not count as others of its owner, or it could never grow."""
        held, left = self._held.get(owner, 0) - instead_of, self.free + instead_of - size
        return left >= 0 and (not held or held + size <= SHARE_OF_FREE * left)

    def change(self, owner: Hashable, size: int) -> None:
        self.free -= size
        if held := self._held.pop(owner, 0) + size:
            self._held[owner] = held


class Memory:
    def __init__(self, size: int) -> None:
        self._waiting = _Budget(round(size * WAITING_SHARE))
        self._open = _Budget(size - self._waiting.free)
        # A request that needs more is let in as this, and so is alone among its owner's.
        self._largest = self._open.free * SHARE_OF_FREE // (SHARE_OF_FREE + 1)
        self._rooms: set[Room] = set()
        self._lines: dict[Hashable, deque[tuple[Room, int, asyncio.Future[None]]]] = {}

    @property
    def free(self) -> int:
        return self._open.free

    def try_to_take(self, room: Room, size: int) -> bool:
        """Never ahead of its owner's earlier requests."""
        return room.owner not in self._lines and self._take(room, size)

    def grow(self, room: Room, size: int) -> None:
        """Raises NoMemory. It never waits, or requests that each hold a part could deadlock."""
        if size > room.size and not self._take(room, size):
            raise NoMemory

    async def wait_for(self, room: Room, size: int, meanwhile: int) -> None:
        """`meanwhile` is what the request holds as it waits. Raises NoMemory."""
        if not self._waiting.fits(room.owner, meanwhile):
            raise NoMemory
        self._waiting.change(room.owner, meanwhile)
        granted = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(room.owner, deque())
        line.append(waiter := (room, size, granted))
        try:
            await granted
        finally:
            self._waiting.change(room.owner, -meanwhile)
            if granted.cancelled() and waiter in line:
                line.remove(waiter)
                self._admit()

    def resize(self, room: Room, size: int) -> None:
        """Whether or not it fits. A size of 0 gives the room up."""
        self._set(room, min(size, self._largest))
        if self._lines:
            self._admit()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(MEASURE_SECONDS)
            for room in list(self._rooms):
                if room.measure:
                    self._set(room, room.measure())
                if room.throttle:
                    room.throttle(bool(room.size) and not self._open.fits(room.owner, 0))
            self._admit()

    def _take(self, room: Room, size: int) -> bool:
        size = min(size, self._largest)
        if fits := self._open.fits(room.owner, size, instead_of=room.size):
            self._set(room, size)
        return fits

    def _set(self, room: Room, size: int) -> None:
        if size != room.size:
            self._open.change(room.owner, size - room.size)
            room.size = size
            (self._rooms.add if size else self._rooms.discard)(room)

    def _admit(self) -> None:
        for owner, line in list(self._lines.items()):
            while line and (line[0][2].done() or self._take(*line[0][:2])):
                if not (granted := line.popleft()[2]).done():
                    granted.set_result(None)
            if not line:
                del self._lines[owner]
