"""`pd-proxy doctor`."""

import json
import sys
from collections.abc import Mapping, Sequence
from urllib.parse import urlencode

from proxy.cli.client import Api, ApiFlags
from proxy.cli.table import doctor_lines
from proxy.config.flags import Parser


def main(argv: Sequence[str], environ: Mapping[str, str]) -> None:
    parser = Parser(
        "pd-proxy doctor",
        "Inspects Redis and each engine, sends one tiny request through pairs that cover them "
        "all, and names each fault with its remedy. It exits with 1 if there is one.",
    )
    parser.add_flags(ApiFlags)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--no-requests", action="store_true", help="only inspect")
    parser.add_argument(
        "--try-connector",
        metavar="NAME",
        help="send this handshake instead of the replica's; a wrong one can crash an engine",
    )
    given = parser.parse(argv)
    query = urlencode({"generate": not given.no_requests, "connector": given.try_connector or ""})
    report = Api(given, environ).call("POST", f"/doctor?{query}", "findings", is_slow=True)
    print(json.dumps(report, indent=2) if given.json else "\n".join(doctor_lines(report)))
    sys.exit(0 if report["ok"] else 1)
