"""`pd-proxy config`, `apply`, `usage` and `key`."""

import difflib
import json
import time
from collections.abc import Iterator, Mapping, Sequence

from proxy.cli.client import Api, ApiFlags
from proxy.cli.table import settings_table, table
from proxy.config.flags import Parser
from proxy.config.tenants import hash_of, new_key
from proxy.core.aliases import Json
from proxy.fleet.configuration import load
from proxy.store.usage import COUNTERS

_DESCRIPTIONS = {
    "config": "Shows what is applied over the flags, and the settings in force.",
    "apply": "Applies a config file to all replicas, in place of what was applied before.",
    "usage": "Shows what each tenant has used.",
    "key": "Makes a key for a tenant. Give it to the client, and put its hash in the config.",
}


def main(command: str, argv: Sequence[str], environ: Mapping[str, str]) -> None:
    parser = Parser(f"pd-proxy {command}", _DESCRIPTIONS[command])
    if command == "key":
        parser.parse(argv)
        key = new_key()
        print(f"key:  {key}\nhash: {hash_of(key.encode())}")
        return
    parser.add_flags(ApiFlags)
    if command == "apply":
        parser.add_argument("file", metavar="FILE", help="YAML or JSON")
        parser.add_argument("--dry-run", action="store_true", help="only check it, and compare")
    else:
        parser.add_argument("--json", action="store_true", help=f"print the reply of /{command}")
    given = parser.parse(argv)
    api = Api(given, environ)
    if command == "apply":
        _apply(api, given.file, given.dry_run)
        return
    reply = api.call("GET", f"/{command}", "tenants" if command == "usage" else "config")
    render = _usage if command == "usage" else _config
    print(json.dumps(reply, indent=2) if given.json else "\n".join(render(reply)))


def _apply(api: Api, path: str, is_dry: bool) -> None:
    document = load(path)[1].document  # its keys are hashed before they leave this machine
    before = api.call("GET", "/config", "config")
    known = {"if-match": str(before["version"])}
    after = api.call("PUT", f"/config?dry-run={is_dry}", "config", document, known)
    lines = difflib.ndiff(list(_lines(before["config"])), list(_lines(after["config"])))
    print("\n".join(line for line in lines if line[0] in "+-") or "no difference")
    print("not applied: this is a dry run" if is_dry else f"applied as version {after['version']}")


def _lines(document: Json, path: str = "") -> Iterator[str]:
    for name, value in sorted(document.items()):
        if isinstance(value, dict) and value:
            yield from _lines(value, f"{path}{name}.")
        else:
            yield f"{path}{name}: {json.dumps(value)}"


def _config(reply: Json) -> list[str]:
    applied = [f"version {reply['version']}:", *(f"  {each}" for each in _lines(reply["config"]))]
    heading = applied if reply["version"] else ["nothing is applied"]
    return [*heading, "", *settings_table(reply["settings"])]


def _usage(reply: Json) -> list[str]:
    rows = [
        (name, model, *(counts[each] for each in COUNTERS))
        for name, tenant in reply["tenants"].items()
        for model, counts in sorted(tenant["models"].items())
    ]
    if not rows:
        return ["no usage yet; it is counted once the config has tenants"]
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(reply["since"]))
    titles = [each.upper().replace("_", " ") for each in ("tenant", "model", *COUNTERS)]
    return [f"since {since} UTC", *table(titles, rows)]
