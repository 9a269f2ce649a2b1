import asyncio

import pytest

from proxy.telemetry.merge import LINES_AT_ONCE, BadPage, Merger
from tests.support.metrics import Scrape, vllm_page


async def merged(*pages):
    merger = Merger()
    for number, page in enumerate(pages):
        await merger.add(page.encode(), {"pod": f"p{number}", "role": "decode"})
    return b"".join(merger.families()).decode()


async def test_real_pages_keep_every_sample_and_every_description():
    original, both = Scrape(without_empty_families()), Scrape(await merged(*[vllm_page()] * 2))
    assert len(original.samples) == 594
    for before, after in zip(original.families, both.families, strict=True):
        assert (after.name, after.type) == (before.name, before.type)
        assert after.documentation == before.documentation
        assert after.samples == [
            sample._replace(labels=sample.labels | {"pod": pod, "role": "decode"})
            for pod in ("p0", "p1")
            for sample in before.samples
        ]


def without_empty_families():
    blocks = vllm_page().split("# HELP ")[1:]
    return "".join(f"# HELP {block}" for block in blocks if block.count("\n") > 2)


@pytest.mark.parametrize(
    ("line", "becomes"),
    [
        ("a 1", 'a{pod="p0",role="decode"} 1'),
        ("a{} -1.5e+3\r", 'a{pod="p0",role="decode"} -1.5e+3'),
        ('  a { x = "1" , } +Inf 1700000000', 'a{x="1",pod="p0",role="decode"} +Inf'),
        (r'a{x="} 2,pod=\"\\é"} NaN', r'a{x="} 2,pod=\"\\é",pod="p0",role="decode"} NaN'),
        ('a{pod="own"} 1', 'a{exported_pod="own",pod="p0",role="decode"} 1'),
        (
            'a{role="1",exported_role="2"} 1',
            'a{exported_role="2",exported_exported_role="1",pod="p0",role="decode"} 1',
        ),
    ],
)
async def test_labels_are_added_to_any_form_of_sample(line, becomes):
    assert await merged(f"# a comment\n{line}\n# EOF") == f"# TYPE a untyped\n{becomes}\n"


@pytest.mark.parametrize(
    "line",
    [
        b"<html>",
        b"b",
        b"b one",
        b"b 1e999",
        pytest.param(b"b " + b"1" * 300_000 + b"x", id="digits to backtrack through"),
        b'b{x="1} 1',
        b'b{x="1",x="2"} 1',
        b'b{x="1" y="2"} 1',
        b'b{__name__="c"} 1',
        b'b{x="\\q"} 1',
        b'b{x="\xff"} 1',
        b'b{x="\0"} 1',
        b"# TYPE b riddle",
    ],
)
async def test_a_page_with_a_bad_line_adds_nothing(line):
    merger = Merger()
    with pytest.raises(BadPage, match=r"line 2|UTF-8"):
        await merger.add(b"a 1\n" + line, {"pod": "p"})
    assert not list(merger.families())


async def test_a_name_keeps_its_first_type_and_the_proxys_names_stay_its_own():
    text = await merged("# TYPE a gauge\na 1\npd_proxy_degraded 1", "# TYPE a counter\na 2", "a 3")
    assert [(s.name, s.value) for s in Scrape(text).samples] == [("a", 1), ("a", 3)]


async def test_a_long_page_leaves_turns_to_other_tasks():
    merging = asyncio.ensure_future(merged("".join(f"a{n} 1\n" for n in range(10000))))
    turns = 0
    while not merging.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns >= 10000 / LINES_AT_ONCE
