"""`pd-proxy batch`."""

import contextlib
import dataclasses
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path

import uvloop

from proxy.batch.files import Output, check_input, items_in
from proxy.batch.runner import Runner
from proxy.cli.client import url_of
from proxy.cli.progress import progress_bar
from proxy.cli.table import printable
from proxy.config.flags import Parser, flag, read_flags, secret_key, whole_number
from proxy.core.address import Address, parse_address
from proxy.core.errors import CommandError

SPARE_FILES = 32

_DESCRIPTION = """Runs a file of requests in OpenAI's batch format, and keeps the fleet full.
The same command resumes a batch that was stopped. It exits with 1 if any line has failed."""


@dataclasses.dataclass(frozen=True)
class BatchFlags:
    url: Address | None = flag(None, "any replica (default: 127.0.0.1:8000)", parse_address)
    api_key: tuple[str, ...] = flag((), "the batch's key", secret_key, secret=True)
    max_concurrency: int = flag(2000, "requests that may be open at once", whole_number(1, 50_000))


def main(arguments: Sequence[str], environ: Mapping[str, str]) -> None:
    parser = Parser("pd-proxy batch", _DESCRIPTION)
    parser.add_argument("file", type=Path, metavar="FILE", help="a JSON object on each line")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="for the results"
    )
    parser.add_flags(BatchFlags)
    given = parser.parse(arguments)
    flags, left = read_flags(BatchFlags, given, environ), check_input(given.file)
    total, most = len(left), _allowed(flags.max_concurrency)
    with (
        contextlib.closing(Output(given.output, left)) as output,
        progress_bar(
            "batch", total=total, initial=total - len(left), unit=" lines", leave=True
        ) as bar,
    ):

        def show(state: str) -> None:
            bar.set_postfix_str(printable(state), refresh=state.startswith("waiting"))
            bar.update(output.answered + output.failed - bar.n)

        runner = Runner(
            url_of(flags.url, environ), next(iter(flags.api_key), None), output, most, show
        )
        uvloop.run(runner.run(each for each in items_in(given.file) if each.custom_id in left))
    if output.failed:
        raise CommandError(
            f"{output.failed} of {total} lines failed; {given.output} has their errors"
        )
    print(f"lines answered in {given.output}: {output.answered}, of them {len(left)} by this run")


def _allowed(connections: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, connections + SPARE_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )
    return max(1, min(connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES))
