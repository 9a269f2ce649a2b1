"""`pd-proxy config`, `apply`, `usage` and `key`."""

import difflib
import json
from collections.abc import Mapping, Sequence

from proxy.cli.client import Api, ApiFlags
from proxy.cli.table import config_lines, document_lines, usage_lines
from proxy.config.flags import Parser
from proxy.config.tenants import hash_of, new_key
from proxy.fleet.configuration import load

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
    render = usage_lines if command == "usage" else config_lines
    print(json.dumps(reply, indent=2) if given.json else "\n".join(render(reply)))


def _apply(api: Api, path: str, is_dry: bool) -> None:
    document = load(path)[1].document  # its keys are hashed before they leave this machine
    before = api.call("GET", "/config", "config")
    known = {"if-match": str(before["version"])}
    after = api.call("PUT", f"/config?dry-run={is_dry}", "config", document, known)
    lines = difflib.ndiff(
        list(document_lines(before["config"])), list(document_lines(after["config"]))
    )
    print("\n".join(line for line in lines if line[0] in "+-") or "no difference")
    print("not applied: this is a dry run" if is_dry else f"applied as version {after['version']}")
