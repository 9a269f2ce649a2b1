"""The commands that show a fleet, and that change its backends and adapters."""

import argparse
import json
import sys
import time
from collections.abc import Mapping, Sequence
from urllib.parse import urlencode

from proxy.cli.client import Api, ApiFlags
from proxy.cli.table import render, render_list, render_story
from proxy.config.flags import Parser, seconds, whole_number
from proxy.core.address import parse_address, split_list
from proxy.core.aliases import Json
from proxy.core.backend import ROLES, progress_of
from proxy.core.errors import CommandError, UsageError

WATCH_SECONDS = 1
WAIT_SECONDS = 0.25

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
# The states from which a backend reaches each goal by itself.
_ON_THE_WAY = {
    "removed": ("tainted",),
    "drained": ("draining",),
    "serving": ("waiting", "down", "unready"),
}
_DESCRIPTIONS = {
    "status": "Shows the fleet's backends, their load, and the replicas.",
    "requests": "Shows recent slow, retried and failed requests, and where their time went.",
    "add": "Adds backends. Each gets requests once it answers a probe.",
    "remove": "Removes backends. Each gets nothing new, and leaves when its last request ends.",
    "drain": "Sends backends nothing new until they are undrained. They stay registered.",
    "undrain": "Lets drained backends serve again.",
    "load-adapter": "Loads a LoRA adapter on every engine of its base model.",
    "unload-adapter": "Unloads a LoRA adapter on every engine of its base model.",
}


def main(command: str, argv: Sequence[str], environ: Mapping[str, str]) -> None:
    given = _parser(command).parse(argv)
    api = Api(given, environ)
    if command == "status":
        _show_status(api, given.watch, given.json)
    elif command == "requests":
        _show_requests(api, given)
    elif command.endswith("-adapter"):
        _change_adapter(api, command.removesuffix("-adapter"), given)
    else:
        _change(api, command, given)


def _parser(command: str) -> Parser:
    parser = Parser(f"pd-proxy {command}", _DESCRIPTIONS[command])
    parser.add_flags(ApiFlags)
    if command == "status":
        parser.add_argument("--watch", action="store_true", help="show it again every second")
        parser.add_argument("--json", action="store_true", help="print the reply of /status")
        return parser
    if command == "requests":
        parser.add_argument(
            "id",
            nargs="?",
            metavar="ID",
            help="an X-Request-Id, a reply's id or a trace id, or its start",
        )
        parser.add_argument("--slow", action="store_true", help="only the slow ones")
        parser.add_argument(
            "--limit", type=whole_number(1), default=50, help="how many at most (default: 50)"
        )
        parser.add_argument("--json", action="store_true", help="print them as JSON")
        return parser
    if command.endswith("-adapter"):
        parser.add_argument("name", metavar="NAME", help="the name by which clients ask for it")
        if command == "load-adapter":
            parser.add_argument("path", metavar="PATH", help="where the engines find it")
            parser.add_argument("--model", help="its base model, if the fleet has several")
            parser.add_argument("--replace", action="store_true", help="also where it is loaded")
        return parser
    if command == "add":
        parser.add_argument("type", choices=ROLES, metavar="ROLE", help=", ".join(ROLES))
        parser.add_argument("--group", help="its group, for --pair-by-group and the status")
        parser.add_argument("--weight", help="its share of load against others' 1")
    if command == "drain":
        parser.add_argument("--reason", help="a note, shown in the status")
        parser.add_argument(
            "--timeout", type=seconds(0), help="seconds after which its requests move elsewhere"
        )
        parser.add_argument("--force", action="store_true", help="even the last one of a role")
    parser.add_argument("instances", nargs="+", metavar="ADDR", help="host:port or a URL")
    parser.add_argument("--wait", action="store_true", help="show progress until it is done")
    return parser


def _show_status(api: Api, watch: bool, as_json: bool) -> None:
    while True:
        try:
            status = api.call("GET", "/status?quick" if watch else "/status", "backends")
            text = json.dumps(status, indent=None if watch else 2) if as_json else render(status)
        except CommandError as problem:
            if not watch:
                raise
            text = json.dumps({"error": str(problem)}) if as_json else str(problem)
        clears = watch and not as_json and sys.stdout.isatty()
        print(_CLEAR_SCREEN * clears + text, flush=True)
        if not watch:
            return
        time.sleep(WATCH_SECONDS)


def _show_requests(api: Api, given: argparse.Namespace) -> None:
    query = urlencode({"slow": given.slow, "id": given.id or ""}, errors="surrogateescape")
    found = api.call("GET", f"/requests?{query}", "requests")["requests"]
    shown = found[: given.limit]
    kinds = "slow" if given.slow else "slow, retried or failed"
    if given.id and not found:
        raise CommandError(f"no recent {kinds} request has that id; the replicas' logs have all")
    if given.json:
        print(json.dumps({"requests": shown}, indent=2))
        return
    if given.id:
        print("\n\n\n".join(map(render_story, reversed(shown))))
    else:
        print(render_list(shown) if shown else f"no recent {kinds} requests")
    if len(shown) < len(found):
        print(f"the newest {len(shown)} of {len(found)}; see --limit")


def _change_adapter(api: Api, verb: str, given: argparse.Namespace) -> None:
    body, path = {"lora_name": given.name}, f"/v1/{verb}_lora_adapter"
    if verb == "load":
        body |= {"lora_path": given.path} | ({"load_inplace": True} if given.replace else {})
        path += "?" + urlencode({"model": given.model or ""})
    changed = api.call("POST", path, "changed", body, is_slow=True)["changed"]
    print(f"{verb}ed on {', '.join(changed)}")


def _change(api: Api, command: str, given: argparse.Namespace) -> None:
    try:
        given.instances = [
            parse_address(text).url for text in split_list(" ".join(given.instances))
        ]
    except ValueError as problem:
        raise UsageError(str(problem)) from None
    fields = ("type", "instances", "group", "weight", "reason", "force", "timeout")
    body: Json = {name: getattr(given, name, None) for name in fields}
    reply = api.call("POST", f"/instances/{command}", "instances", body)
    print(reply["message"], flush=True)
    shown = {each["address"]: progress_of(each) for each in reply["instances"]}
    pending = set(shown)
    while given.wait and pending:
        status = api.call("GET", "/status", "backends")
        backends = {each["address"]: each for each in status["backends"]}
        # Without Redis, a replica knows only of its own requests.
        for name in sorted(pending) if "no-redis" not in status["degraded"] else ():
            backend = backends.get(name)
            progress = progress_of(backend) if backend else "removed"
            if progress != shown[name]:
                shown[name] = progress
                print(f"{name} is {progress}", flush=True)
            if _is_done(command, name, backend):
                pending.remove(name)
        time.sleep(WAIT_SECONDS if pending else 0)


def _is_done(command: str, name: str, backend: Json | None) -> bool:
    state = backend["state"] if backend else "removed"
    if backend and command == "drain" and state == "drained":
        if backend["engine_requests"] is None:
            raise CommandError(f"{name} has no leases, but its engine does not confirm the drain")
        return bool(backend["confirmed"])
    goal = {"remove": "removed", "drain": "drained"}.get(command, "serving")
    if state != goal and state not in _ON_THE_WAY[goal]:
        raise CommandError(f"{name} is {state}, and will not be {goal} without another command")
    return bool(state == goal)
