import re

import pytest

from tests.support.basics import ROOT

MAY_IMPORT = {
    "api": {"relay", "fleet", "scheduler", "telemetry"},
    "relay": {"scheduler", "telemetry", "upstream"},
    "fleet": {"scheduler"},
    "scheduler": set(),
    "upstream": set(),
    "telemetry": set(),
}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    source = "\n".join(path.read_text() for path in (ROOT / "proxy" / layer).rglob("*.py"))
    imported = set(re.findall(r"^\s*from proxy\.(\w+)", source, re.MULTILINE))
    assert imported & {*MAY_IMPORT, "sim", "app", "rollout"} <= MAY_IMPORT[layer] | {layer}
    assert bool(re.search(r"^(from|import) redis", source, re.MULTILINE)) == (layer == "scheduler")
