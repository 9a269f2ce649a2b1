"""Reads the Lua scripts, and puts in place what they include."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

_INCLUDE = re.compile(r"^--include ([\w/]+)$", re.MULTILINE)
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has them inside the package, and a checkout beside it.
_FOLDER = _PACKAGE / "lua" if (_PACKAGE / "lua").is_dir() else _PACKAGE.parent / "lua"


class Script(NamedTuple):
    source: str
    sha: str


def read_scripts() -> dict[str, Script]:
    sources = {path.stem: read_source(path.stem) for path in _FOLDER.glob("*.lua")}
    return {
        name: Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())
        for name, source in sources.items()
    }


def read_source(name: str) -> str:
    included: set[str] = set()

    def expand(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = (_FOLDER / f"{name}.lua").read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand(name)
