import re

import pytest

from tests.support.basics import ROOT

# Each may import only what stands in the rows above its own.
LAYERS = [
    ["core", "upstream"],
    ["config", "protocol", "rollout"],
    ["connectors", "store"],
    ["scheduler"],
    ["fleet", "telemetry"],
    ["relay"],
    ["diagnosis", "tenancy"],
    ["api"],
    ["app"],
    ["server"],
    ["sim"],
    ["cli"],
]


def source_of(name):
    folder = ROOT / "proxy" / name
    paths = folder.rglob("*.py") if folder.is_dir() else [folder.with_suffix(".py")]
    return "\n".join(path.read_text() for path in paths)


@pytest.mark.parametrize(
    ("row", "name"), [(i, name) for i, row in enumerate(LAYERS) for name in row]
)
def test_imports_point_one_way(row, name):
    source = source_of(name)
    imported = set(re.findall(r"^\s*from proxy\.(\w+)", source, re.MULTILINE))
    assert imported <= {name}.union(*LAYERS[:row])
    assert name == "rollout" or "rollout" not in imported
    assert bool(re.search(r"^(from|import) redis", source, re.MULTILINE)) == (name == "store")


def test_every_module_is_in_a_layer():
    modules = {path.relative_to(ROOT / "proxy").parts[0] for path in ROOT.glob("proxy/**/*.py")}
    assert {name.removesuffix(".py") for name in modules} == {"__init__", "__main__"}.union(*LAYERS)
