import pytest
from starlette.requests import Request

from proxy.api.auth import is_direct_and_local
from tests.support.requests import assert_right, chat

ADMIN_ROUTES = [
    "/instances/add",
    "/instances/remove",
    "/instances/drain",
    "/instances/undrain",
    "/reset_prefix_cache",
]
FORWARDED = {"x-forwarded-for": "127.0.0.1"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def admin_statuses(fleet, headers):
    replies = [await fleet.post(route, {}, headers=headers) for route in ADMIN_ROUTES]
    return {reply.status_code for reply in (*replies, await fleet.get("/status", headers=headers))}


@pytest.mark.parametrize(
    ("peer", "headers", "is_local"),
    [
        ("127.0.0.1", {"host": "localhost:8000"}, True),
        ("::1", {"host": "[::1]:8000"}, True),
        ("::ffff:127.0.0.1", {"host": "127.0.0.1:8000", "origin": "http://127.0.0.1:8000"}, True),
        ("192.0.2.1", {"host": "localhost:8000"}, False),
        ("127.0.0.1", {"host": "rebound.example:8000"}, False),
        ("127.0.0.1", {"host": "127.0.0.1.example"}, False),
        ("127.0.0.1", {"host": "["}, False),
        ("127.0.0.1", {"host": "localhost:8000", "origin": "http://localhost:3000"}, False),
        ("127.0.0.1", {"host": "localhost:8000", "origin": "null"}, False),
        ("127.0.0.1", {"host": "localhost", "forwarded": "for=127.0.0.1"}, False),
        ("127.0.0.1", {"host": "localhost", "x-real-ip": ""}, False),
    ],
)
def test_who_counts_as_a_direct_local_caller(peer, headers, is_local):
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    assert (
        is_direct_and_local(Request({"type": "http", "client": (peer, 1), "headers": raw}))
        == is_local
    )


async def test_without_a_key_admin_routes_refuse_a_forwarded_caller(fleet):
    await fleet.up()
    assert await admin_statuses(fleet, FORWARDED) == {403}
    refusal = (await fleet.post("/instances/add", {}, headers=FORWARDED)).json()["error"]
    assert "--admin-key" in refusal
    assert "--admin-open" in refusal
    assert await admin_statuses(fleet, {}) == {200, 400}


@pytest.mark.parametrize(
    ("flags", "statuses"), [("--admin-open", {200, 400}), ("--status-open", {200, 403})]
)
async def test_the_guard_can_be_lifted(fleet, flags, statuses):
    await fleet.up(flags=flags)
    assert await admin_statuses(fleet, FORWARDED) == statuses


async def test_each_key_opens_its_own_routes_and_reaches_no_engine(fleet):
    await fleet.up(flags="--api-key one --api-key two --admin-key root --admin-open")
    for headers in ({}, bearer("on"), bearer("root"), {"authorization": "Basic one"}):
        assert (await fleet.ask(chat(), headers=headers)).status_code == 401
        assert (await fleet.get("/v1/models", headers=headers)).status_code == 401
    for headers in (bearer("one"), {"authorization": "bearer  two"}):
        body = chat()
        assert_right(await fleet.ask(body, headers=headers), body)
        assert (await fleet.get("/v1/models", headers=headers)).status_code == 200
    assert await admin_statuses(fleet, {}) == await admin_statuses(fleet, bearer("one")) == {401}
    assert await admin_statuses(fleet, bearer("root") | FORWARDED) == {200, 400}
    assert (await fleet.get("/healthcheck")).status_code == 200
    for engine in fleet.prefillers + fleet.decoders:
        assert not any("authorization" in seen.headers for seen in engine.seen)


async def test_the_backend_key_replaces_the_clients_on_requests_and_probes(fleet):
    await fleet.up(flags="--backend-api-key inner", api_key="inner")
    body = chat()
    assert_right(await fleet.ask(body, headers=bearer("outer")), body)
    assert {seen.headers["authorization"] for seen in fleet.decoders[0].seen} == {"Bearer inner"}


async def test_without_a_backend_key_the_engines_check_the_clients(fleet):
    await fleet.up(api_key="theirs")
    body = chat()
    assert_right(await fleet.ask(body, headers=bearer("theirs")), body)
    assert (await fleet.get("/v1/models", headers=bearer("theirs"))).json()["data"]
    for refused in (await fleet.ask(body), await fleet.get("/v1/models")):
        assert (refused.status_code, refused.json()) == (401, {"error": "Unauthorized"})
