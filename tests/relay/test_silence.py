"""What is healthy is not ended, and what ends says why."""

import openai
import pytest
from starlette.responses import JSONResponse

from proxy.sim.app import SimApp
from tests.support.requests import assert_right, chat, data_of, on_route

TOOLS = [{"type": "function", "name": "save", "function": {"name": "save"}}]
ROUTES = pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
QUICK = "--stall-timeout 0.4 --first-token-timeout 0.4 --continuation never --max-retries 1"


async def is_cut(fleet, path, limit=100, **fields):
    reply = await fleet.post(path, on_route(path, "Save it.", limit, stream=True, **fields))
    return any(each.get("error") for each in data_of(reply))


@ROUTES
@pytest.mark.parametrize("after", [0, 5])
async def test_a_stream_is_not_cut_while_a_parser_holds_back_what_is_generated(fleet, path, after):
    await fleet.up(flags=QUICK)
    fleet.decoders[0].fail("held", after=after, seconds=2)
    assert not await is_cut(fleet, path, tools=TOOLS)


@pytest.mark.parametrize(
    ("fault", "fields"),
    [("stall", {"tools": TOOLS}), ("held", {}), ("held", {"tools": TOOLS, "limit": 8})],
)
async def test_it_is_if_nothing_is_generated_or_could_be_held_for_so_long(fleet, fault, fields):
    await fleet.up(flags=QUICK)
    fleet.decoders[0].fail(fault, after=5, seconds=20)
    assert await is_cut(fleet, "/v1/messages", **fields)


@pytest.mark.parametrize(("flags", "fault"), [("", {"after": 5}), ("--keep-alive 0.1", {})])
async def test_a_broken_response_says_why_to_codex_and_to_the_openai_client(fleet, flags, fault):
    await fleet.up(flags=f"{QUICK} {flags}")
    fleet.decoders[0].fail("stall", **fault)
    url, events = f"{fleet.replicas[0].url}/v1", []
    client = openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0, http_client=fleet.http)
    with pytest.raises(openai.APIError, match="timed out"):
        async with client.responses.stream(model="sim", input="Hi") as stream:
            async for event in stream:
                events.append(event)
    failed = events[-1].response
    assert (events[-1].type, failed.id) == ("response.failed", events[0].response.id)
    assert (failed.error.code, "timed out" in failed.error.message) == ("server_error", True)
    assert [each.sequence_number for each in events] == list(range(len(events)))


async def test_a_400_that_quotes_our_option_turns_it_off_for_nobody_else(fleet):
    async def quoting(scope, receive, send):
        if b"x-wrong" in dict(scope["headers"]):
            refusal = JSONResponse({"error": {"message": "bad: return_token_ids=True"}}, 400)
            return await refusal(scope, receive, send)
        return await app(scope, receive, send)

    app = SimApp((await fleet.engine()).engine)
    await fleet.replica(f"--mixed {(await fleet.serve(quoting)).address}")
    assert (await fleet.ask(chat(stream=True), headers={"x-wrong": "1"})).status_code == 400
    assert not fleet.replicas[0].scheduler.passive_health.refuse_ids
    assert_right(await fleet.ask(body := chat(stream=True)), body)
