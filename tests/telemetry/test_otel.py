import pytest

from proxy.telemetry.tracing import tracer_for
from tests.support.basics import until
from tests.support.collector import Collector, attributes_of
from tests.support.requests import chat, events_of

TRACE_ID, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
async def collector(fleet, monkeypatch):
    served = await fleet.serve(collector := Collector())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", served.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return collector


async def test_each_leg_is_the_parent_that_its_engine_is_given(fleet, collector):
    await fleet.up(1, 1)
    fleet.decoders[0].fail("status")
    body = chat(stream=True, messages=[{"role": "user", "content": "a private matter"}])
    headers = {"traceparent": f"00-{TRACE_ID}-{CALLER}-01", "tracestate": "a=b"}
    reply_id = events_of(await fleet.ask(body, headers=headers))[0]["id"]

    [request] = await until(lambda: collector.named("chat sim"))
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE_ID, CALLER)
    assert (
        attributes_of(request).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "sim",
            "gen_ai.request.max_tokens": 12,
            "gen_ai.request.stream": True,
            "gen_ai.response.id": reply_id,
            "gen_ai.usage.input_tokens": 9,
            "gen_ai.usage.output_tokens": 12,
        }.items()
    )
    children = [each for each in collector.spans if each.parent_span_id == request.span_id]
    assert [each.name for each in children] == ["queue", "prefill", "decode"] * 2
    for leg, engine in (("prefill", fleet.prefillers[0]), ("decode", fleet.decoders[0])):
        given = [
            (each.headers["traceparent"], each.headers["tracestate"]) for each in engine.requests
        ]
        ids = [span.span_id.hex() for span in collector.named(leg)]
        assert given == [(f"00-{TRACE_ID}-{each}-01", "a=b") for each in ids]
    assert [attributes_of(each).get("error.type") for each in collector.named("decode")] == [
        "error",
        None,
    ]
    assert b"private" not in collector.received

    async def found(name):
        return (await fleet.get("/requests", params={"id": name})).json()["requests"]

    assert await until(lambda: found(TRACE_ID)) == await found(reply_id)


async def test_a_request_that_is_refused_has_a_span_too(fleet, collector):
    await fleet.up(1, 1)
    await fleet.post("/tokenize", content=b"{")
    [span] = await until(lambda: collector.named("POST /tokenize"))
    assert attributes_of(span)["http.response.status_code"] == 400


async def test_a_limit_that_is_too_large_to_read_costs_no_span(fleet, collector):
    await fleet.up(1, 1)
    await fleet.ask(chat(max_output_tokens="9" * 2**21, max_tokens=None))
    [span] = await until(lambda: collector.named("chat sim"))
    assert "gen_ai.request.max_tokens" not in attributes_of(span)


@pytest.mark.parametrize(
    "more", [None, {"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}]
)
def test_it_is_off_unless_the_variables_ask(more):
    environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", **more} if more else {}
    assert tracer_for(environ) is None
