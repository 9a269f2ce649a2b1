"""The reply of /status, in words and as a table."""

from collections.abc import Sequence
from typing import Any

from proxy.core.aliases import Json
from proxy.core.backend import ROLES, note_on

BAR_WIDTH = 20


def render(status: Json) -> str:
    backends = sorted(status["backends"], key=lambda each: ROLES.index(each["role"]))
    # Prefill and decode load have different units, so each role has its own scale.
    peaks = {
        role: max((each["load"] for each in backends if each["role"] == role), default=0)
        for role in ROLES
    }
    backend_rows = [
        (
            *(each[column] for column in ("role", "address", "state", "inflight", "load")),
            bar(each["load"], peaks[each["role"]]),
            _engine(each["engine"]),
            _speed(each["speed"]),
            "; ".join(filter(None, (*_labels(each), each["reason"], note_on(each)))),
        )
        for each in backends
    ]
    replica_rows = [
        (each["id"], each["leases"], each["description"] or "silent") for each in status["replicas"]
    ]
    counts = f"{status['request_num']} requests in flight, {status['queue']['waiting']} queued"
    lines = [f"{status['verdict']['headline']}: {counts}"]
    if status["sleep"] != "awake":
        lines.append(f"  the fleet is {status['sleep'].replace('_', ' ')}, so new requests wait")
    lines += [f"  {printable(each['text'])}" for each in status["verdict"]["problems"]]
    if status["recovering"]:
        lines.append("  Redis is new or was silent, so drains wait until all replicas are back")
    titles = ["ROLE", "BACKEND", "STATE", "REQUESTS", "LOAD", "", "ENGINE SAYS", "TOKENS/S", ""]
    lines += ["", *table(titles, backend_rows)]
    if models := status["models"]:
        titles = ["MODEL", "REQUESTS/S", "IN TIME", "PREDICTION ERROR", "PREFILLERS", "DECODERS"]
        lines += ["", *table(titles, list(map(_model_row, models)))]
    if status["settings"]:
        lines += ["", *settings_table(status["settings"])]
    lines += ["", *table(("REPLICA", "LEASES", "PROCESS"), replica_rows)]
    return "\n".join(lines)


def settings_table(settings: Json) -> list[str]:
    rows = [(name, str(each["value"]).lower(), each["source"]) for name, each in settings.items()]
    return table(("SETTING", "IN FORCE", "FROM"), rows)


def _engine(engine: Json | None) -> str:
    if not engine:
        return ""
    said = [f"{engine['running']} running", f"{engine['waiting'] or 0} waiting"]
    said += [f"KV {engine['kv_usage']:.0%}"] if engine["kv_usage"] is not None else []
    said += [f"{engine['excess']} not ours"] if engine["excess"] else []
    return ", ".join(said)


def _speed(speed: Json) -> str:
    return ", ".join(f"{phase} {speed[phase]:,.0f}" for phase in ROLES if phase in speed)


def _model_row(model: Json) -> list[str]:
    shares = (model["in_time"], model["prediction_error"])
    serving, needed = model["serving"], model["needed"]
    return [
        model["model"],
        f"{model['requests_per_second']:g}",
        *("" if share is None else f"{share:.0%}" for share in shares),
        *(
            f"{serving[role]}, needs {needed[role]}" if role in needed else str(serving[role])
            for role in ("prefill", "decode")
        ),
    ]


def _labels(backend: Json) -> tuple[str, ...]:
    group, weight, ranks = backend["group"], backend["weight"], backend["ranks"]
    return (
        f"group {group}" if group else "",
        f"weight {weight:g}" if weight != 1 else "",
        f"by rank {'/'.join(str(each['requests']) for each in ranks)}" if ranks else "",
    )


def bar(load: int, peak: int) -> str:
    filled = max(1, round(BAR_WIDTH * load / peak)) if load > 0 else 0
    return "#" * filled + "." * (BAR_WIDTH - filled)


def table(titles: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    widths = [
        max(len(printable(cell)) for cell in column) for column in zip(titles, *rows, strict=True)
    ]
    return [
        "  ".join(
            str(cell).rjust(width) if isinstance(cell, int) else printable(cell).ljust(width)
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in (titles, *rows)
    ]


def printable(cell: Any) -> str:
    """A drain's reason must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(cell))
