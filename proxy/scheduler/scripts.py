"""Reads the Lua scripts, and puts in place what they include."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

_INCLUDE = re.compile(r"^--include ([\w/]+)$", re.MULTILINE)


class Script(NamedTuple):
    source: str
    sha: str


def read_scripts() -> dict[str, Script]:
    package = Path(__file__).resolve().parent.parent
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "lua" if (package / "lua").is_dir() else package.parent / "lua"
    sources = {path.stem: _expand(path, folder, set()) for path in folder.glob("*.lua")}
    return {
        name: Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())
        for name, source in sources.items()
    }


def _expand(path: Path, folder: Path, included: set[str]) -> str:
    def include_once(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return _expand(folder / f"{match[1]}.lua", folder, included)

    return _INCLUDE.sub(include_once, path.read_text(encoding="utf-8"))
