"""`pd-proxy doctor`."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import urlencode

from proxy.cli.client import Api, ApiFlags
from proxy.cli.table import printable, table
from proxy.config.flags import Parser
from proxy.core.aliases import Json

_MOVED = {True: "yes", False: "NO", None: "not known"}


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
    print(json.dumps(report, indent=2) if given.json else "\n".join(_render(report)))
    sys.exit(0 if report["ok"] else 1)


def _render(report: Json) -> Iterator[str]:
    if "problem" not in (redis := report["redis"]):
        version, policy = (redis[name] or "?" for name in ("version", "eviction_policy"))
        yield f"Redis {version}: {policy}, {redis['latency_ms']:g} ms a call"
    titles = ("ROLE", "ENGINE", "KIND", "VERSION", "KV CONNECTOR", "MODEL", "CONTEXT", "RANKS", "")
    yield from ("", *table(titles, list(map(_engine_row, report["engines"]))))
    if rows := [_trial_row(each) for each in report["trials"] if not each["skipped"]]:
        yield from ("", *table(("PREFILLER", "DECODER", "MS", "KV MOVED", ""), rows))
    yield ""
    for each in report["findings"]:
        yield printable(f"{each['level']} {each['code']}: {each['text']}")
        yield printable(f"  remedy: {each['remedy']}")
    if report["ok"]:
        yield "no fault found" + ("" if report["trials"] else ", but no request was sent")


def _engine_row(engine: Json) -> list[object]:
    names = ("role", "address", "kind", "version", "kv_connector")
    lacking = {"wants a key": engine["wants_key"], "no metrics": not engine["has_metrics"]}
    return [
        *(engine[name] or "?" for name in names),
        [*engine["models"], "?"][0],
        engine["context"],
        engine["ranks"],
        engine["problem"] or ", ".join(note for note, applies in lacking.items() if applies),
    ]


def _trial_row(trial: Json) -> list[object]:
    moved = _MOVED[trial["kv_moved"]] if trial["prefill"] and not trial["problem"] else ""
    return [trial["prefill"] or "", trial["decode"], trial["ms"], moved, trial["problem"] or "ok"]
