import asyncio
import resource
import signal
import sys

import uvloop

from tests.bench.command import parse
from tests.bench.report import BenchError, machine


async def main(options):
    # The servers have process groups of their own, so only unwinding stops them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    print(f"{machine()}\n", flush=True)
    await options.run(options)


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        uvloop.run(main(parse(sys.argv[1:])))
    except BenchError as problem:
        sys.exit(f"error: {problem}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("interrupted")
