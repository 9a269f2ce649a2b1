"""Merges engines' pages in Prometheus's text format into one.

One bad line makes Prometheus reject a whole scrape, so every line is checked. Parsing and
printing with prometheus_client would do that too, at many times the cost.
"""

import asyncio
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

LINES_AT_ONCE = 250  # before the streams get the event loop again
OWN_PREFIXES = ("pd_proxy_", "pd_fleet_")

_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*"
_VALUE = r"[-+]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]+)?|Inf|inf)|NaN|nan"
_SAMPLE = re.compile(rf"({_NAME})(?:[ \t]*\{{(.*)\}}[ \t]*|[ \t]+)({_VALUE})(?:[ \t]+-?[0-9]+)?")
_LABEL = re.compile(
    r'[ \t]*([a-zA-Z_]\w*)[ \t]*=[ \t]*"((?:[^"\\]|\\[\\"n])*+)"[ \t]*(?:,|$)', re.A
)
_COMMENT = re.compile(rf"#[ \t]+(HELP|TYPE)[ \t]+({_NAME})(?:[ \t]+(.*))?")
_SUFFIXES = {
    "histogram": ("_bucket", "_sum", "_count"),
    "summary": ("_sum", "_count"),
    "counter": (),
    "gauge": (),
    "untyped": (),
}


class BadPage(Exception):
    pass


@dataclasses.dataclass
class _Family:
    help: str = ""
    type: str = ""
    samples: list[str] = dataclasses.field(default_factory=list)


class Merger:
    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        # Engines repeat a few sets of labels, so each is checked once.
        self._checked: dict[str, str] = {}

    async def add(self, page: bytes, labels: Mapping[str, str]) -> None:
        """Takes all of a page or, raising BadPage, none. Give every page the same label names."""
        for name, new in (await self._parse(page, labels)).items():
            if not new.samples or name.startswith(OWN_PREFIXES):
                continue
            family = self._families.setdefault(name, _Family())
            family.help, family.type = family.help or new.help, family.type or new.type
            if new.type in ("", family.type):  # a name can have only one type
                family.samples.append("".join(new.samples))

    def families(self) -> Iterator[bytes]:
        for name, family in self._families.items():
            head = f"# HELP {name} {family.help}\n" if family.help else ""
            head += f"# TYPE {name} {family.type or 'untyped'}\n"
            yield "".join((head, *family.samples)).encode()

    async def _parse(self, page: bytes, labels: Mapping[str, str]) -> dict[str, _Family]:
        try:
            lines = page.decode().split("\n")
        except UnicodeDecodeError:
            raise BadPage("it is not UTF-8") from None
        added = ",".join(f'{name}="{_escaped(value)}"' for name, value in labels.items())
        families: dict[str, _Family] = {}
        owners: dict[str, _Family] = {}  # by the names of their samples
        for number, line in enumerate(map(str.strip, lines)):
            if number % LINES_AT_ONCE == 0:
                await asyncio.sleep(0)
            try:
                if "\0" in line:
                    raise ValueError
                if sample := _SAMPLE.fullmatch(line):
                    name, given, value = sample.groups("")
                    if math.isinf(float(value)) and not value.endswith("nf"):
                        raise ValueError
                    if given not in self._checked:
                        self._checked[given] = _beside(given, labels)
                    family = owners.get(name) or families.setdefault(name, _Family())
                    family.samples.append(f"{name}{{{self._checked[given]}{added}}} {value}\n")
                elif comment := _COMMENT.fullmatch(line):
                    keyword, name, text = comment.groups("")
                    family = owners[name] = families.setdefault(name, _Family())
                    if keyword == "HELP":
                        family.help = text
                    else:
                        family.type = text
                        owners |= {name + suffix: family for suffix in _SUFFIXES[text]}
                elif line and not line.startswith("#"):
                    raise ValueError
            except (ValueError, KeyError):
                raise BadPage(f"line {number + 1} is not in Prometheus's text format") from None
        return families


def _beside(given: str, ours: Mapping[str, str]) -> str:
    """An engine's labels, each with a comma. One named like ours is renamed as Prometheus would."""
    labels: dict[str, str] = {}
    position, end = 0, len(given.rstrip(" \t"))
    while position < end:
        label = _LABEL.match(given, position)
        if not label or label[1] in labels or label[1] == "__name__":
            raise ValueError
        labels[label[1]], position = label[2], label.end()
    for name in ours:
        if name in labels:
            free = name
            while free in labels:
                free = f"exported_{free}"
            labels[free] = labels.pop(name)
    return "".join(f'{name}="{value}",' for name, value in labels.items())


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
