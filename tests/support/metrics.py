"""Reading /metrics, directly and through a real Prometheus."""

import json
import re
import shutil

from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import JSONResponse, Response

from tests.support.basics import ROOT, capture, free_port, program, until

DEPLOY = ROOT / "deploy"


class Scrape:
    """Fails on a family that is split or described twice, and on a series that repeats."""

    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]
        for keyword in ("HELP", "TYPE"):
            described = re.findall(rf"^# {keyword} (\S+)", text, re.MULTILINE)
            assert len(described) == len(set(described))
        assert len(self.families) == len(described)
        assert len(self.series) == len(self.samples)

    @property
    def series(self):
        return {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}

    def find(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def sum(self, name, **labels):
        found = self.find(name, **labels)
        assert found, f"no {name} with {labels}"
        return sum(sample.value for sample in found)

    def by(self, label, name, **labels):
        return {sample.labels[label]: sample.value for sample in self.find(name, **labels)}


async def scrape(http, url, query=""):
    response = await http.get(f"{url}/metrics{query}", headers={"connection": "close"})
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return Scrape(response.text)


def vllm_page():
    return capture("get_metrics_decoder")["response"]["body"]


def engine_with(page):
    """Passes its probes, and answers /metrics with a text or with any ASGI app."""

    async def app(scope, receive, send):
        if scope["path"].startswith("/metrics"):
            reply = page if callable(page) else Response(page)
        else:
            reply = JSONResponse({"data": [{"id": "other"}]})
        await reply(scope, receive, send)

    return app


class Prometheus:
    async def start(self, cluster, balancer, key=None):
        """Runs deploy/prometheus.yml with nothing changed but its addresses and its pace."""
        config, hosts = (DEPLOY / "prometheus.yml").read_text(), cluster.dns.hosts
        # Prometheus cannot be pointed at the test's DNS, so it is given what that would answer.
        replicas = json.dumps([f"{host}:{cluster.replica_port}" for host in hosts])
        discovery = re.search(r"    dns_sd_configs:\n(?: {6}.*\n)+", config)[0]
        for shipped, here in {
            discovery: f"    static_configs: [{{targets: {replicas}}}]\n",
            "nginx:8080": balancer.removeprefix("http://"),
            "scrape_interval: 15s": "scrape_interval: 1s",
            "evaluation_interval: 15s": "evaluation_interval: 1s",
        }.items():
            assert config.count(shipped) == 1
            config = config.replace(shipped, here)
        if key:
            config = config.replace("# authorization:", "authorization:")
            (cluster.folder / "status.key").write_text(key)
        (cluster.folder / "prometheus.yml").write_text(config)
        shutil.copy(DEPLOY / "alerts.yml", cluster.folder)

        address = f"127.0.0.1:{free_port()}"
        self._http, self._url = cluster.http, f"http://{address}"
        process = cluster.spawn(
            [program("prometheus", "prometheus"), f"--web.listen-address={address}"]
        )
        await cluster.answers(f"{self._url}/-/ready", process)
        await until(lambda: self.says(f"sum(up) == {len(hosts) + 1}"), 40)
        return self

    async def api(self, path, **parameters):
        reply = (await self._http.get(f"{self._url}/api/v1/{path}", params=parameters)).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    async def says(self, query):
        return (await self.api("query", query=query))["result"]

    async def alerts(self):
        """Those whose condition holds, however briefly."""
        return {each["labels"]["alertname"] for each in (await self.api("alerts"))["alerts"]}

    async def check_shipped_queries(self, only_on=""):
        """Each is valid, and each of its selectors, labels included, finds a series."""
        panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
        drawn = [
            target["expr"].replace("$__rate_interval", "1m")
            for panel in panels
            for target in panel.get("targets", ())
        ]
        rules = [rule for group in (await self.api("rules"))["groups"] for rule in group["rules"]]
        assert drawn
        assert len(rules) == (DEPLOY / "alerts.yml").read_text().count("- alert:")
        for query in (*drawn, *(rule["query"] for rule in rules)):
            await self.says(query)
            selectors = _selectors(query)
            assert selectors
            for selector in (each for each in selectors if each.startswith(only_on)):
                assert await self.says(selector), f"{selector} finds nothing, in {query}"


def _selectors(query):
    """Whatever is left of PromQL without its functions, keywords, groupings and ranges."""
    bare = re.sub(r"\b(by|on) ?\(.*?\)|\[\w+\]|\b(or|and|unless)\b", "", query)
    return re.findall(r"\b[a-z][\w:]*+(?:\{.*?\})?+(?! *\()", bare)
