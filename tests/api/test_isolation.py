"""Tenants learn nothing of each other, and strangers nothing of the fleet."""

import json

import pytest

from tests.support.basics import until
from tests.support.requests import TEXT_ROUTES, chat, completion, on_route
from tests.support.tenants import key, usage_of, with_tenants

OUTSIDE = {"x-forwarded-for": "192.0.2.1"}  # as nginx marks every caller
SECRET = "what only one of them should know " * 20
SHARING = {"isolate-cache": False}


@pytest.mark.parametrize("path", TEXT_ROUTES)
async def test_only_tenants_that_say_so_share_a_cache(fleet, path):
    await with_tenants(fleet, a={}, b={}, c=SHARING, d=SHARING)
    for name in "aabcd":
        assert (await fleet.post(path, on_route(path, SECRET), headers=key(name))).is_success
    usages = [await usage_of(fleet, name, 1 + (name == "a")) for name in "abcd"]
    assert [each["cached_tokens"] > 0 for each in usages] == [True, False, False, True]


async def test_no_tenant_can_give_anothers_salt_session_or_priority(fleet):
    await with_tenants(fleet, a={}, b=SHARING)
    body, session = completion(prompt=[300] * 100, priority=-5), {"x-session-id": "s"}
    await fleet.ask(body, headers=key("a") | session)
    seen = fleet.prefillers[0].requests[0]
    body["cache_salt"] = seen.body["cache_salt"]
    reply = await fleet.ask(body, headers=key("b") | session)
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert fleet.redis.client.hlen("pd:sessions") == 2
    assert "priority" not in seen.body
    assert "authorization" not in seen.headers


@pytest.mark.parametrize("name", ["uuid", "\\u0075uid"])
async def test_a_medium_has_another_name_for_each_tenant(fleet, name):
    await with_tenants(fleet, a={}, b={})
    call = {"type": "tool_use", "id": "1", "input": {"uuid": "an argument"}}
    parts = [{"type": "image_url", "image_url": None, "NAME": "logo"}, call]
    data = json.dumps(chat(messages=[{"role": "user", "content": parts}])).replace("NAME", name)
    for tenant in "aab":
        url = f"{fleet.replicas[0].url}/v1/chat/completions"
        assert (await fleet.http.post(url, content=data, headers=key(tenant))).is_success
    seen = [each.body["messages"][0]["content"] for each in fleet.decoders[0].requests]
    first, again, other = (image["uuid"] for image, _ in seen)
    assert first == again != other
    assert seen[0][1] == call


@pytest.mark.parametrize("kind", [{"version": "0.26.0"}, {"connector": "sglang", "role": "mixed"}])
async def test_a_conversation_is_kept_off_engines_that_ignore_the_salt(fleet, kind):
    async def ask(name, path="/v1/messages"):
        return await fleet.post(path, on_route(path, SECRET), headers=key(name))

    await with_tenants(fleet, up=(0, 0, 1), replicas=1, engines=kind, a={}, b=SHARING)
    view = fleet.replicas[0].scheduler.view
    await until(lambda: view.ignoring_salt("/v1/messages"))
    refused = await ask("a")
    assert (refused.status_code, "ignore cache_salt" in refused.text) == (400, True)
    assert (await ask("b")).is_success
    assert (await ask("a", "/v1/chat/completions")).is_success
    newer = await fleet.engine()
    await fleet.post("/instances/add", {"type": "mixed", "instances": newer.address})
    assert {(await ask("a")).headers["x-decode-backend"] for _ in range(4)} == {newer.address}


async def test_the_status_says_so_where_embeddings_are_served_without_a_salt(fleet):
    async def is_shown():
        return "ignore cache_salt on /v1/embeddings" in (await fleet.get("/status")).text

    await with_tenants(fleet, up=(0, 0, 1), engines={"connector": "sglang", "role": "mixed"}, a={})
    assert (await fleet.post("/v1/embeddings", {"input": "a"}, headers=key("a"))).is_success
    await until(is_shown)


@pytest.mark.parametrize("ignores", [False, True])
async def test_the_doctor_finds_any_engine_that_ignores_the_salt(fleet, ignores):
    await with_tenants(fleet, engines={"ignore_salt": ignores}, a={})
    report = (await fleet.post("/doctor")).json()
    assert ("salt-ignored" in [each["code"] for each in report["findings"]]) == ignores


async def test_engines_get_no_id_from_one_tenant_that_they_get_from_another(fleet):
    await with_tenants(fleet, up=(2, 2), a={}, b={})
    replies = [
        await fleet.ask(chat(rid="r"), headers=key(name) | {"x-request-id": "same"})
        for name in "ab"
    ]
    assert [each.headers["x-request-id"] for each in replies] == ["same", "same"]
    seen = [each for engine in fleet.decoders for each in engine.requests]
    assert len({each.headers["x-request-id"] for each in seen}) == 2
    assert len({each.body["rid"] for each in seen}) == 2


@pytest.mark.parametrize("given", [{}, {"x-request-id": "mine"}])
async def test_a_replys_id_leads_only_its_own_tenant_to_its_backends(fleet, given):
    async def decoders_of(name):
        headers = key(name) | {"x-request-id": first.json()["id"]}
        replies = [await fleet.ask(chat(), headers=headers) for _ in range(4)]
        return {each.headers["x-decode-backend"] for each in replies}

    await with_tenants(fleet, "--policy round-robin", up=(1, 2), a={}, b={})
    first = await fleet.ask(chat(), headers=key("a") | given)
    assert await decoders_of("a") == {first.headers["x-decode-backend"]}
    assert len(await decoders_of("b")) == 2


@pytest.mark.parametrize("lora_path", ["theirs", ["own", "theirs"], 7])
async def test_a_tenants_models_hold_for_sglangs_lora_path(fleet, lora_path):
    engines = {"adapters": ("own", "theirs")}
    await with_tenants(fleet, engines=engines, a={"models": ["sim", "own"]})
    assert (await fleet.ask(chat(lora_path=lora_path), headers=key("a"))).status_code == 404
    assert (await fleet.ask(chat(lora_path="own"), headers=key("a"))).is_success


async def test_a_caller_without_the_status_key_learns_no_name(fleet):
    await with_tenants(fleet, "--status-key for-prometheus", up=(1, 2), customer={})
    await fleet.ask(chat(), headers=key("customer"))
    await fleet.post("/instances/drain", {"instances": fleet.decoders[0].address})
    await usage_of(fleet, "customer", 1)
    names = ["customer", '"sim"', *(each.address for each in fleet.prefillers + fleet.decoders)]
    routes = [each for each in fleet.replicas[0].replica.app.routes if "{" not in each.path]
    for route in routes:
        for method in route.methods - {"HEAD"}:
            url = fleet.replicas[0].url + route.path
            reply = await fleet.http.request(method, url, json=chat(), headers=OUTSIDE)
            assert not [name for name in names if name in reply.text], route.path
    assert (await fleet.get("/health", headers=OUTSIDE)).text == "2/3 ready\n"
    assert (await fleet.get("/metrics", headers=OUTSIDE | key("customer"))).status_code == 401
    reader = OUTSIDE | {"authorization": "Bearer for-prometheus"}
    page = (await fleet.get("/metrics", headers=reader)).text
    assert all(name in page for name in names)
    assert (await fleet.get("/config", headers=reader)).status_code == 403


async def test_an_open_fleets_metrics_name_no_tenant(fleet):
    await fleet.up(flags="--tenant-header X-Team")
    await fleet.apply({"tenants": {"customer": {}}})
    await fleet.ask(chat(), headers={"x-team": "customer"})
    await usage_of(fleet, "customer", 1)
    page = (await fleet.get("/metrics", headers=OUTSIDE)).text
    assert ("pd_fleet_replicas" in page, "customer" in page) == (True, False)


async def test_sglangs_extra_key_cannot_stand_in_for_a_salt(fleet):
    await with_tenants(fleet, a={}, b=SHARING)
    await fleet.ask(chat(), headers=key("a"))
    salt = fleet.decoders[0].requests[0].body["cache_salt"]
    await fleet.ask(chat(extra_key=salt), headers=key("b"))
    assert salt.encode() not in fleet.decoders[0].requests[1].raw
