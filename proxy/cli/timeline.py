"""The reply of /requests, as a table and as one request's story."""

import time
from collections.abc import Sequence

from proxy.cli.table import bar, table
from proxy.core.aliases import Json
from proxy.telemetry.trace import FAILURES

_PHASES = {
    "queue_ms": "queue",
    "prefill_ms": "prefill",
    "decoder_wait_ms": "decoder wait",
    "streaming_ms": "streaming",
}
_FACTS = (
    "id",
    "replica",
    "path",
    "model",
    "served_model",
    "tenant",
    "traceparent",
    "reply_id",
    "outcome",
    "cause",
    "status",
    "tokens",
)


def render_list(requests: Sequence[Json]) -> str:
    """The newest comes last, next to the prompt."""
    titles = ("TIME (UTC)", "ID", "WHY", "TOTAL MS", *map(str.upper, _PHASES.values()))
    rows = [
        (
            _clock(each),
            each["id"],
            ",".join(each["why"]),
            *(round(each.get(field, 0)) for field in ("total_ms", *_PHASES)),
            _backends(each["attempts"][0]) if each["attempts"] else "",
            _cause(each),
        )
        for each in reversed(requests)
    ]
    return "\n".join(table((*titles, "FIRST TRIED", "CAUSE"), rows))


def render_story(request: Json) -> str:
    facts = [(name, str(request[name])) for name in _FACTS if request.get(name)]
    legs = zip(("prefiller", "decoder"), request.get("won_by", ()), strict=False)
    facts += [(f"{leg} won by", why) for leg, why in legs if why]
    for name, actual in (("prefill", "prefill_ms"), ("token", "token_ms")):
        if predicted := request.get(f"predicted_{name}_ms"):
            took = request[actual] or request["decoder_wait_ms"]  # on a mixed backend
            facts.append((name, f"predicted {predicted:g} ms, took {took:g} ms"))
    facts += [("in time", "yes" if request["in_time"] else "no")] if "in_time" in request else []
    total = round(request["total_ms"])
    spent = {name: round(request.get(field, 0)) for field, name in _PHASES.items()}
    phases = [(name, ms, bar(ms, total)) for name, ms in spent.items()]
    attempts = [
        (number, _backends(each), each["cause"] or "")
        for number, each in enumerate(request["attempts"], 1)
    ]
    sections = (
        table((",".join(request["why"]), f"ended {_clock(request)} UTC"), facts),
        table(("PHASE", "MS", ""), [*phases, ("total", total, "")]),
        table(("ATTEMPT", "BACKENDS", "END"), attempts),
    )
    return "\n\n".join(map("\n".join, sections))


def _clock(request: Json) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.gmtime(request["time"]))


def _backends(attempt: Json) -> str:
    return " > ".join(filter(None, (attempt["prefill"], attempt["decode"]))) or "none"


def _cause(request: Json) -> str:
    """What ended the first attempt, and what ended the request."""
    causes = [*(each["cause"] for each in request["attempts"][:1]), request.get("cause")]
    return "; ".join(each for each in dict.fromkeys(causes) if each not in (None, "ok", *FAILURES))
