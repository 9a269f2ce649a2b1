"""The Lua scripts. Redis has no `require`, so each is bundled with the modules that it needs."""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from proxy.core import tuning
from proxy.store import budget

_FOLDER = Path(__file__).parent.parent / "lua"
_REQUIRED = re.compile(r"require\('([\w/]+)'\)")
_CONSTANTS = {"tuning": tuning, "budget": budget}
_LOADER = """local modules, loaded = {}, {}
local function require(name)
  loaded[name] = loaded[name] or modules[name]()
  return loaded[name]
end
"""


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
    script = (_FOLDER / f"{name}.lua").read_text(encoding="utf-8")
    modules: dict[str, str] = {}
    required = _REQUIRED.findall(script)
    while required:
        if (module := required.pop()) not in modules:
            modules[module] = _read_module(module)
            required += _REQUIRED.findall(modules[module])
    defined = (f"modules['{each}'] = function()\n{text}end\n" for each, text in modules.items())
    return _LOADER + "".join(defined) + script


def _read_module(name: str) -> str:
    if name not in _CONSTANTS:
        return (_FOLDER / "lib" / f"{name}.lua").read_text(encoding="utf-8")
    fields = (f"{key} = {it}" for key, it in vars(_CONSTANTS[name]).items() if key.isupper())
    return f"return {{ {', '.join(fields)} }}\n"
