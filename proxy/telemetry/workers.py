"""Lets any of the --workers on a port answer a scrape for all of them.

Each saves its tally to a file of its own, and a scrape adds up the files. A worker that takes a
dead one's place goes on from its file, so no counter ever falls.
"""

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from proxy.telemetry.tally import Tally

logger = logging.getLogger(__name__)

SAVE_SECONDS = 0.1

# In memory, and writable even in a container whose root is read-only.
_SHARED_MEMORY = "/dev/shm"


@contextlib.contextmanager
def tally_files(workers: int) -> Iterator[list[Path]]:
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="pd-proxy-", dir=parent) as folder:
        yield [Path(folder, f"{number}.tally") for number in range(workers)]


class Workers:
    def __init__(self, own_file: Path | None) -> None:
        """Without a file, this process is the only one."""
        self.own = _load(own_file) if own_file else Tally()
        self._file = own_file

    async def total(self) -> Tally:
        total = Tally()
        if not self._file:
            total.add(self.own)
            return total
        # So that whatever ended before the scrape is in it. This worker is read from its file
        # too: newer figures would be missing from a scrape that another worker answers next.
        await asyncio.sleep(2 * SAVE_SECONDS)
        for path in self._file.parent.glob("*.tally"):
            total.add(_load(path))
            await asyncio.sleep(0)
        return total

    async def keep_saving(self) -> None:
        saved, has_warned = b"", False
        while self._file:
            data = msgspec.msgpack.encode(self.own)
            try:
                if data != saved or not self._file.exists():
                    _save(self._file, data)
                saved, has_warned = data, False
            except OSError as problem:
                if not has_warned:
                    logger.warning("/metrics will miss this worker's requests: %s", problem)
                has_warned = True
            await asyncio.sleep(SAVE_SECONDS)


def _load(path: Path) -> Tally:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Tally)
    except FileNotFoundError:
        return Tally()


def _save(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)  # systemd clears /dev/shm at a logout
    draft = path.with_suffix(".draft")
    draft.write_bytes(data)
    draft.replace(path)
