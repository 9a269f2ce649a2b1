import asyncio
import inspect
import itertools
import json
import os
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# Below the range that the kernel hands out, so a port stays free while its server restarts.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_ports = itertools.cycle(range(12000 + (os.getppid() + 4 * _worker) % 16 * 1000, 30000))


def free_port():
    for port in _ports:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise AssertionError


async def until(check, seconds=10):
    """Waits until `check()` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while True:
        result = check()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        if time.monotonic() > deadline:
            raise AssertionError(f"not within {seconds} s: {inspect.getsource(check).strip()}")
        await asyncio.sleep(0.01)


def program(name, folder="main"):
    """A program that tests/run installs. CI must have them all."""
    installed = ROOT / ".tools" / folder / "bin" / name
    found = str(installed) if installed.exists() else folder == "main" and shutil.which(name)
    return found or lacking(f"{name} ({folder})")


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}; see tests/run")


def capture(name):
    return json.loads((ROOT / "tests" / "captures" / f"{name}.json").read_text())
