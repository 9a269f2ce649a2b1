"""Stored responses, several choices, the doctor and traces."""

import pytest
import uvicorn

from tests.support.basics import until
from tests.support.collector import Collector
from tests.support.fleet import Served
from tests.support.real import KEY, fresh_prompt

pytestmark = pytest.mark.timeout(600)


async def test_a_response_is_chained_retrieved_and_cancelled(real):
    ask, answers = {"model": real.model, "max_output_tokens": 16, "temperature": 0}, []
    opening = fresh_prompt()
    for responses in (real.plain.responses, real.proxy.responses):
        first = await responses.create(**ask, input=opening)
        second = await responses.create(**ask, input="And Spain?", previous_response_id=first.id)
        assert (await responses.retrieve(second.id)).output_text == second.output_text
        answers.append((second.output_text, second.usage.input_tokens))
    assert answers[0] == answers[1]

    endless = await real.proxy.responses.create(
        model=real.model, input=opening, background=True, extra_body={"ignore_eos": True}
    )
    assert (await real.proxy.responses.cancel(endless.id)).status == "cancelled"


@pytest.mark.parametrize("sampling", [{"top_k": 1}, {"seed": 7}], ids=["greedy", "seeded"])
async def test_three_choices_equal_one_engines(real, sampling):
    """vLLM refuses several choices at temperature 0."""
    ask = {"model": real.model, "prompt": fresh_prompt(), "max_tokens": 8, "n": 3}
    wanted = await real.plain.completions.create(**ask, extra_body=sampling)
    async with real.transferring():
        answer = await real.proxy.completions.create(**ask, extra_body=sampling)
    texts = [[(each.index, each.text) for each in one.choices] for one in (answer, wanted)]
    assert texts[0] == texts[1]
    assert answer.usage.total_tokens == wanted.usage.total_tokens


async def test_the_doctor_sees_whether_kv_moves(real):
    report = (await real.cluster.http.post(f"{real.replicas[0].url}/doctor", timeout=120)).json()
    assert report["ok"], report
    assert all(each["kv_moved"] for each in report["trials"])

    flags = ["--prefill", real.urls["prefill"][0], "--decode", real.urls["plain"][0]]
    replica = await real.cluster.replica(*flags, env={"OPENAI_API_KEY": KEY})
    await real.cluster.answers(f"{replica.url}/health")
    report = (await real.cluster.http.post(f"{replica.url}/doctor", timeout=120)).json()
    assert {each["code"] for each in report["findings"]} == {"no-kv-moved"}
    assert [each["kv_moved"] for each in report["trials"]] == [False]


async def test_an_engines_span_is_a_child_of_its_legs(real, pytestconfig):
    if not (port := pytestconfig.getoption("--real-otlp-port")):
        pytest.skip("needs --real-otlp-port")
    config = uvicorn.Config(collector := Collector(), lifespan="off", log_config=None)
    served = await Served(port).serve(uvicorn.Server(config))
    flags = ["--prefill", real.urls["prefill"][0], "--decode", real.urls["decode"][0]]
    env = {"OPENAI_API_KEY": KEY, "OTEL_EXPORTER_OTLP_ENDPOINT": served.url}
    replica = await real.cluster.replica(*flags, env=env)
    await real.cluster.answers(f"{replica.url}/health")
    body = {"model": real.model, "prompt": fresh_prompt(), "max_tokens": 4}
    await real.cluster.http.post(f"{replica.url}/v1/completions", json=body, timeout=120)

    def legs_with_a_child():
        parents = {each.parent_span_id for each in collector.named("llm_request")}
        return {each.name for each in collector.spans if each.span_id in parents}

    try:
        await until(lambda: legs_with_a_child() == {"prefill", "decode"}, 60)
    finally:
        await served.kill()
