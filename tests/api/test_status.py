import pytest

from tests.support.basics import until


async def test_the_status_routes_describe_the_whole_fleet(fleet):
    await fleet.up(2, 1, replicas=2, token_time=1)
    _, decoder = await fleet.hold(at=1)
    assert (await fleet.get("/healthcheck")).json() == {
        "status": "ok",
        "degraded": [],
        "prefill_instances": 2,
        "decode_instances": 1,
        "mixed_instances": 0,
        "queued": 0,
        "request_num": 1,
        "replicas": 2,
    }
    listed = (await fleet.get("/listEndPoints")).json()
    assert len(listed["prefill_nodes"]) == 2
    assert listed["decode_nodes"] == [
        {
            "endpoint": decoder,
            "url": f"http://{decoder}",
            "host": "127.0.0.1",
            "port": fleet.decoders[0].port,
            "active_tokens": fleet.redis.load()[decoder],
            "active_requests": 1,
            "state": "serving",
        }
    ]
    health = await fleet.get("/health")
    assert (health.status_code, health.content) == (200, b"")
    assert sorted(each["leases"] for each in (await fleet.get("/status")).json()["replicas"]) == [
        0,
        1,
    ]


async def test_an_empty_fleet_is_ready_but_not_healthy(fleet):
    await fleet.up(0, 0)
    assert [(await fleet.get(path)).status_code for path in ("/livez", "/readyz")] == [200, 200]
    health = await fleet.get("/health")
    assert (health.status_code, health.text) == (500, "0/0 ready\nno decode backend\n")
    assert (await fleet.get("/v1/models")).json() == {"object": "list", "data": []}


async def test_readiness_waits_for_the_first_probes(fleet):
    await fleet.up(replicas=0)
    fleet.decoders[0].fail("freeze")
    starting = fleet.later(fleet.replica())
    await until(lambda: fleet.replicas)
    assert [(await fleet.get(path)).status_code for path in ("/livez", "/readyz")] == [200, 503]
    fleet.decoders[0].heal()
    await starting
    assert (await fleet.get("/readyz")).status_code == 200


async def test_models_are_listed_although_an_engine_has_just_died(fleet):
    await fleet.up(1, 2, flags="--probe-interval 1h")
    await min(fleet.decoders, key=lambda each: each.address).kill()
    (card,) = (await fleet.get("/v1/models")).json()["data"]
    assert (card["id"], card["max_model_len"]) == ("sim", 131072)


@pytest.mark.parametrize(("path", "status"), [("/sim/faults", 404), ("/v1/completions", 405)])
async def test_no_other_route_reaches_an_engine(fleet, path, status):
    await fleet.up()
    response = await fleet.get(path)
    assert (response.status_code, response.json()["error"]["code"]) == (status, status)
    assert path not in [seen.path for seen in fleet.decoders[0].seen]
