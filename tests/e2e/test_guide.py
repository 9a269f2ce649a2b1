"""The production guide's commands, as they stand, on Debian's nginx and with other ports."""

import os
import re
from pathlib import Path

from tests.support.basics import ROOT, free_port, lacking, program
from tests.support.cluster import PD_PROXY

PORTS = ("8000", "8001", "8002", "8100", "8101", "8200", "8201", "6390", "9095")
# A reader is slower than a script. A request's log line is written before its usage.
UNTIL_RECORDED = "until pd-proxy usage | grep -q ^chat; do sleep 0.1; done\n"
STOP_ON_ERROR = "trap 'kill 0' ERR\n"  # its own process group, with all that it has started
DEBIANS = ROOT / ".tools" / "debian-nginx" / "usr" / "sbin"


async def test_the_production_guide(cluster):
    if not (DEBIANS / "nginx").exists():
        lacking("Debian's nginx")
    ports, folder = {each: str(free_port()) for each in PORTS}, cluster.folder

    def moved(text):
        return re.sub("|".join(ports), lambda found: ports[found[0]], text)

    for path in (*ROOT.glob("deploy/standalone/*"), ROOT / "deploy" / "alerts.yml"):
        (copy := folder / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(moved(path.read_text()))
    guide = (ROOT / "docs" / "guides" / "production.md").read_text()
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", guide)
    commands = moved("".join(each + UNTIL_RECORDED * ("X-Request-Id" in each) for each in blocks))
    programs = (PD_PROXY, program("redis-server"), program("prometheus", "prometheus"))
    path = os.pathsep.join(
        [str(DEBIANS), *(str(Path(e).parent) for e in programs), os.environ["PATH"]]
    )
    environ = {"PATH": path, "PD_PROXY_URL": moved("127.0.0.1:8000"), "no_proxy": "*"}
    shell = cluster.spawn(["bash", "-e", "-c", STOP_ON_ERROR + commands], environ, cwd=folder)

    assert await shell.ended(100) == 0, shell.log
    promised = re.search(r"The line has `(.*?)`", guide)[1]
    for said in ("no fault found", "x-decode-backend", promised, "ok: 0 requests in flight"):
        assert said in shell.log
    assert re.search(r"chat +sim +1 ", shell.log)
