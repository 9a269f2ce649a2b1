import pytest
from starlette.responses import JSONResponse

from tests.support.requests import assert_right, chat

PAGE, STRANGER = "https://chat.example.com", "https://example.org"
ALLOWED = "access-control-allow-origin"


@pytest.mark.parametrize(
    ("origin", "path", "is_allowed"),
    [
        (PAGE, "/v1/chat/completions", True),
        (PAGE, "/generate", True),
        (PAGE, "/v1/models", True),
        (STRANGER, "/v1/chat/completions", False),
        (PAGE, "/instances/add", False),
        (PAGE, "/status", False),
    ],
)
async def test_a_preflight_needs_no_key_and_opens_only_inference(fleet, origin, path, is_allowed):
    await fleet.up(0, 0, flags=f"--allowed-origins {PAGE} --api-key k --status-open")
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    reply = await fleet.http.options(
        fleet.replicas[0].url + path, headers={"origin": origin, **asked}
    )
    assert (reply.is_success, reply.headers.get(ALLOWED)) == (
        is_allowed,
        PAGE if is_allowed else None,
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_an_allowed_page_can_read_answers_and_errors(fleet, stream):
    await fleet.up(flags=f"--allowed-origins {PAGE}")
    reply = await fleet.ask(body := chat(stream=stream), headers={"origin": PAGE})
    assert_right(reply, body)
    refusal = await fleet.ask(chat(model="other"), headers={"origin": PAGE})
    assert reply.headers.get_list(ALLOWED) == refusal.headers.get_list(ALLOWED) == [PAGE]


async def test_an_engine_cannot_open_its_answers_to_other_pages(fleet):
    fleet.mixed.append(await fleet.serve(JSONResponse({}, headers={ALLOWED: "*"})))
    await fleet.up(0, 0)
    reply = await fleet.ask(chat(), headers={"origin": STRANGER})
    assert (reply.status_code, reply.headers.get(ALLOWED)) == (200, None)
