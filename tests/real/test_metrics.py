"""Real engines' merged metrics, in a real Prometheus."""

from tests.support.basics import until
from tests.support.metrics import Prometheus, scrape
from tests.support.real import fresh_prompt


async def test_prometheus_takes_the_merged_metrics_and_every_shipped_query_finds_its_own(real):
    stream = await real.proxy.completions.create(
        model=real.model, prompt=fresh_prompt(), max_tokens=8, stream=True
    )
    assert [chunk async for chunk in stream]
    merged = await scrape(real.cluster.http, real.url)
    engines = [*real.urls["prefill"], *real.urls["decode"]]
    assert merged.sum("pd_fleet_engine_metrics_up") == len(engines)
    for url in engines:
        direct, pod = await real.cluster.http.get(f"{url}/metrics"), url.partition("//")[2]
        lines = [line for line in direct.text.splitlines() if line.startswith("vllm:")]
        kept = [s for s in merged.samples if s.name.startswith("vllm:") and s.labels["pod"] == pod]
        assert len(kept) == len(lines) > 100

    prometheus = await Prometheus().start(real.cluster, real.url)
    for query in (
        f"count(sum by (pod) (vllm:num_requests_running)) == {len(engines)}",
        'sum(vllm:generation_tokens_total{role="decode"}) > 0',
        "sum(pd_proxy_between_tokens_seconds_count) > 0",
    ):
        await until(lambda query=query: prometheus.says(query), 30)
    await prometheus.check_shipped_queries(only_on="vllm:")
