"""Engines' metrics pages, against prometheus_client's parser."""

import asyncio
import contextlib

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from proxy.fleet.pages import MAX_FIGURE, read_page
from proxy.telemetry.merge import BadPage, Merger
from tests.support.fuzz import damaged, fuzzed, made_of

RUNNING = "vllm:num_requests_running"
TEXTS = made_of(*'a{}"\\n\n ,=#é', "} 7", most=4)
SERIES = st.dictionaries(TEXTS, st.integers(0, 999), min_size=1, max_size=3)
LINES = made_of(
    "# TYPE a histogram\n",
    "# TYPE a gauge\n",
    "# TYPE a_sum counter\n",
    "# HELP a \\q \\\n",
    "a 1\n",
    "a_sum 2\n",
    'a_bucket{le="1"} 3\n',
    'a{x="y",pod="z"} 4 5\n',
    most=5,
)


def page_of(series, label="engine", help="Requests."):
    registry = CollectorRegistry()
    gauge = Gauge(RUNNING, help, [label], registry=registry)
    for text, value in series.items():
        gauge.labels(text).set(value)
    return generate_latest(registry)


def merged(pages):
    async def merge():
        merger = Merger()
        for pod, page in pages.items():
            with contextlib.suppress(BadPage):
                await merger.add(page, {"pod": pod})
        return b"".join(merger.families()).decode()

    return asyncio.run(merge())


def samples_in(text):
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


@fuzzed
@given(st.dictionaries(TEXTS, SERIES, max_size=3), st.sampled_from(["engine", "pod"]), TEXTS)
def test_merged_pages_hold_every_sample(pods, label, help):
    text = merged({pod: page_of(series, label, help) for pod, series in pods.items()})
    renamed = label.replace("pod", "exported_pod")
    assert [(sample.labels, sample.value) for sample in samples_in(text)] == [
        ({renamed: given, "pod": pod}, value)
        for pod, series in pods.items()
        for given, value in series.items()
    ]


@fuzzed
@given(st.lists(LINES.map(str.encode), max_size=3), st.data())
def test_no_page_spoils_the_merged_one(pages, data):
    pages = [data.draw(st.just(page) | damaged(page, b"\r", b"\\", b'"', b" ")) for page in pages]
    text = merged({str(pod): page for pod, page in enumerate([b"good 1", *pages])})
    samples = samples_in(text)
    assert samples[0].name == "good"
    assert all("pod" in sample.labels for sample in samples)


@fuzzed
@given(SERIES, st.data())
def test_a_reading_adds_up_the_samples_and_survives_damage(series, data):
    page = page_of(series)
    assert read_page(page.decode()).running == sum(series.values())
    page = data.draw(damaged(page, b"e99", b"-", b"inf", b"9" * 5000))
    assert 0 <= (read_page(page.decode(errors="replace")).running or 0) < MAX_FIGURE
