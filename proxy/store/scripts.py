"""The Lua: the scripts that Redis runs, and the rules among them that a replica also runs."""

import functools
import hashlib
import re
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from lupa.lua51 import LuaRuntime  # the version that Redis has

from proxy.config.fleet import FleetConfig
from proxy.core.backend import Backend, Health, State
from proxy.core.placement import Charge, Charges, Limited, SchedulingRequest, TenantTerms

_INCLUDE = re.compile(r"^--include ([\w/]+)$", re.MULTILINE)
_EXPORT = re.compile(r"^--export (.+)$", re.MULTILINE)
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has them inside the package, and a checkout beside it.
_FOLDER = _PACKAGE / "lua" if (_PACKAGE / "lua").is_dir() else _PACKAGE.parent / "lua"


Table = Any  # a Lua table, which Python can index and assign to


class Script(NamedTuple):
    source: str
    sha: str


def encode_input(arguments: dict[str, Any]) -> bytes:
    """Lua does not read JSON's null as nil."""
    return msgspec.json.encode({name: it for name, it in arguments.items() if it is not None})


@functools.cache
def read_scripts() -> dict[str, Script]:
    sources = {path.stem: read_source(path.stem) for path in _FOLDER.glob("*.lua")}
    return {
        name: Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())
        for name, source in sources.items()
    }


@functools.cache
def read_source(name: str) -> str:
    included: set[str] = set()

    def expand(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = (_FOLDER / f"{name}.lua").read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: expand(match[1]), _scoped(text))

    return expand(name)


def _scoped(text: str) -> str:
    """After `--export`, a file's other names are its own. Lua allows a script only 200 at once."""
    if not (directive := _EXPORT.search(text)):
        return text
    names = "|".join(directive[1].split(", "))
    body = re.sub(rf"(?m)^local (?=(function )?({names})\b)", "", text[directive.end() :])
    return f"{text[: directive.start()]}local {directive[1]}\ndo{body}end\n"


class Rules:
    def __init__(self) -> None:
        self._lua = LuaRuntime(register_eval=False, register_builtins=False)
        self._rules = self._lua.execute(read_source("local/rules"))

    def table(self, value: object) -> Table:
        return self._lua.table_from(msgspec.to_builtins(value), recursive=True)

    def place(
        self, request: SchedulingRequest, config: FleetConfig, backends: Table, turns: Table
    ) -> Charges | Literal["wait"] | None:
        placed = self._rules.place(self.table(request), self.table(config.stored), backends, turns)
        if placed is None or placed == "wait":
            return "wait" if placed else None
        return {leg: msgspec.convert(dict(charge), Charge) for leg, charge in placed.items()}

    def queue_position(self, request: SchedulingRequest, config: FleetConfig) -> tuple[float, str]:
        """Its order, and its lane."""
        order, lane = self._rules.queue_position(self.table(request), self.table(config.stored))
        return order, lane

    def exceeds_cap(self, terms: TenantTerms, inflight: int) -> bool:
        return bool(terms.max_inflight and self._rules.exceeds_cap(self.table(terms), inflight))

    def take_from(self, bucket: Table, terms: TenantTerms) -> None:
        if refusal := self._rules.take_from(bucket, self.table(terms), time.monotonic() * 1e6):
            raise Limited(*refusal.values())

    def is_let_in(self, is_resumed: bool, gate_state: str, gate_mode: str) -> bool:
        return bool(self._rules.is_let_in(is_resumed, gate_state, gate_mode))

    def health_after(self, backend: Backend, has_passed: bool) -> Health:
        """For a replica that knows of no probes but its own."""
        health: Health = self._rules.health_after(backend.health, has_passed, not has_passed)
        return health

    def with_state(self, backend: Backend) -> Backend:
        """Without Redis, nobody can tell that a drain or a removal has ended."""
        record = {
            name: str(int(value)) if isinstance(value, bool) else value
            for name, value in msgspec.structs.asdict(backend).items()
        }
        is_idle = backend.state not in ("draining", "tainted")
        state: State = self._rules.state_of(self.table(record), is_idle)
        return msgspec.structs.replace(backend, state=state)
