import itertools
import json
import logging
import time

import httpx
import pytest
from starlette.responses import Response

from proxy.config.fleet import FleetConfig
from proxy.config.settings import Settings
from proxy.core.backend import Backend
from proxy.fleet.probe import WEDGED, Prober, Verdict
from proxy.store.view import View
from tests.support.basics import until
from tests.support.requests import assert_right, chat, traffic

OFTEN = "--probe-interval 0.1 --probe-timeout 0.5"


def probes(engine):
    return sum(seen.path == "/health" for seen in engine.seen)


async def test_probes_take_a_backend_out_and_bring_it_back_and_log_each_once(fleet, caplog):
    await fleet.up(1, 2, flags=OFTEN)
    caplog.set_level(logging.INFO, "proxy")
    decoder = fleet.decoders[0]
    decoder.engine.is_dead = True
    await until(lambda: fleet.redis.state(decoder.address) == "down")
    before = probes(decoder)
    await until(lambda: probes(decoder) > before + 3)
    assert (await fleet.get("/health")).text == f"2/3 ready\n{decoder.address}: down\n"
    decoder.heal()
    await until(lambda: f"decode backend {decoder.address} is serving" in caplog.messages)
    assert [line.replace(decoder.address, "D") for line in caplog.messages] == [
        "this replica finds that D /health answers 503",
        "decode backend D is down",
        "this replica reaches D again",
        "decode backend D is serving",
    ]


@pytest.mark.parametrize("side", ["prefillers", "decoders"])
async def test_an_engine_that_accepts_and_never_answers_costs_no_request(fleet, side):
    await fleet.up(2, 2, replicas=2, flags=OFTEN)
    hung = getattr(fleet, side)[0]
    hung.fail("freeze", times=None)
    async with traffic([replica.url for replica in fleet.replicas]):
        await until(lambda: fleet.redis.state(hung.address) == "down")
    assert hung.requests
    hung.heal()
    await until(lambda: fleet.redis.state(hung.address) == "serving")
    await fleet.idle()


async def test_a_wedged_engine_returns_only_after_it_has_generated(fleet):
    flags = f"{OFTEN} --first-token-timeout 0.5 --stall-timeout 0.3"
    await fleet.up(1, 2, replicas=2, flags=flags)
    wedged = fleet.decoders[0]
    wedged.fail("stall", times=None)
    while not wedged.requests:
        body = chat(stream=True)
        assert_right(await fleet.ask(body), body)
    await until(lambda: fleet.redis.state(wedged.address) == "down")
    failing = json.loads(fleet.redis.client.hget(f"pd:backend:{wedged.address}", "failing"))
    assert list(failing.values()) == [WEDGED, WEDGED]
    assert (await fleet.http.get(wedged.url + "/health")).status_code == 200
    wedged.heal()
    await until(lambda: fleet.redis.state(wedged.address) == "serving")


async def test_one_replicas_broken_network_takes_nothing_from_the_others(fleet, monkeypatch):
    await fleet.up(1, 2, replicas=2, flags=OFTEN)
    cut_off, far = fleet.replicas[0], fleet.decoders[0]
    prober = cut_off.replica._monitor._prober
    probe = prober.probe

    async def probe_on_a_broken_network(backend, *how):
        is_far = backend.address == far.address
        return Verdict("cannot be reached") if is_far else await probe(backend, *how)

    monkeypatch.setattr(prober, "probe", probe_on_a_broken_network)
    cut_off.scheduler.passive_health.suspect(far.address)
    await until(lambda: fleet.replicas[1].scheduler.view.backends[far.address].failing)
    assert far.address not in [(await fleet.hold(at=0))[1] for _ in range(2)]
    assert (await fleet.hold(at=1))[1] == far.address
    assert fleet.redis.state(far.address) == "serving"


async def test_the_probes_of_a_large_fleet_are_paced_and_leave_none_out(fleet):
    await fleet.up(1, 40, flags="--probe-interval 0.01")
    await until(lambda: all(probes(each) >= 2 for each in fleet.decoders))
    began, before = time.monotonic(), [probes(each) for each in fleet.decoders]

    def since():
        return [probes(each) - count for each, count in zip(fleet.decoders, before, strict=True)]

    await until(lambda: min(since()) >= 4)
    under_way = len(fleet.decoders)
    assert sum(since()) <= under_way + 100 * (time.monotonic() - began)


async def test_one_replica_probes_a_healthy_backend(fleet):
    await fleet.up(0, 0, mixed=1, replicas=0)
    for name in "abc":
        await fleet.replica(f"{OFTEN} --backend-api-key {name}")
    await until(lambda: all(len(each.scheduler.view.replicas) == 3 for each in fleet.replicas))
    engine = fleet.mixed[0]
    before = probes(engine)
    await until(lambda: probes(engine) > before + 6)
    assert len({seen.headers["authorization"] for seen in engine.seen[-8:]}) == 1


@pytest.mark.parametrize("status", [400, 429, 503])
async def test_a_refusal_says_nothing_about_health(fleet, status):
    await fleet.up(flags="--probe-interval 1h")
    fleet.decoders[0].fail("status", status=status, times=None)
    passive_health = fleet.replicas[0].scheduler.passive_health
    passive_health.suspect = lambda *_, **__: pytest.fail("an engine was suspected")
    assert (await fleet.ask(chat())).status_code == status


async def test_a_stream_goes_on_from_an_engine_that_has_closed_its_port(fleet):
    await fleet.up(flags=OFTEN, token_time=0.01)
    decoder, body = fleet.decoders[0], chat(stream=True, max_tokens=200, ignore_eos=True)
    asking = fleet.later(fleet.ask(body))
    await until(lambda: decoder.running and not fleet.redis.load()[fleet.prefillers[0].address])
    decoder.server.servers[0].close()
    await until(lambda: fleet.redis.state(decoder.address) == "down")
    assert decoder.running
    assert_right(await asking, body)
    with pytest.raises(httpx.ConnectError):
        await fleet.http.get(decoder.url)


async def test_a_replica_starts_while_one_of_its_backends_is_down(fleet):
    await fleet.up(1, 2, replicas=0)
    late = fleet.decoders[0]
    await late.kill()
    await fleet.replica("--max-waiting-retries 1")
    assert (await fleet.get("/healthcheck")).json()["decode_instances"] == 1
    await until(lambda: fleet.replicas[0].scheduler.view.backends[late.address].failing)
    await late.start()
    await until(lambda: fleet.redis.state(late.address) == "serving")


async def test_a_wedge_is_found_though_no_request_streams(fleet):
    await fleet.up(1, 2, flags=f"{OFTEN} --first-token-timeout 0.2 --stall-timeout 0.2")
    wedged = fleet.decoders[0]
    wedged.fail("stall", times=None)
    while not wedged.requests:
        body = chat()
        assert_right(await fleet.ask(body), body)
    await until(lambda: fleet.redis.state(wedged.address) == "down")


async def test_an_engine_that_fails_every_request_but_not_its_health_is_taken_out(fleet):
    await fleet.up(1, 2, flags=OFTEN)
    broken = fleet.decoders[0]
    broken.fail("status", times=None)
    async with traffic([fleet.replicas[0].url], clients=2):
        await until(lambda: fleet.redis.state(broken.address) == "down")
    broken.heal()
    await until(lambda: fleet.redis.state(broken.address) == "serving")


@pytest.mark.parametrize(("step", "problem"), [(1, None), (0, WEDGED)])
async def test_an_engine_whose_queue_is_long_but_moves_is_not_wedged(fleet, step, problem):
    tokens = itertools.count(100, step)

    async def busy(scope, receive, send):
        if scope["method"] == "POST":
            while (await receive())["type"] != "http.disconnect":
                pass
        await Response(f'vllm:generation_tokens_total{{a="b"}} {next(tokens)}')(
            scope, receive, send
        )

    view = View(Settings(fleet=FleetConfig(stall_timeout=0.4)))
    engine, prober = await fleet.serve(busy), Prober(fleet.http, view, {})
    verdict = await prober.probe(Backend(engine.address, engine.url, "decode"), must_generate=True)
    assert verdict.problem == problem


async def test_an_engine_that_streams_is_alive_however_slow_its_health_route(fleet):
    await fleet.up(flags="--probe-interval 0.05 --probe-timeout 0.4", token_time=0.01)
    decoder = fleet.decoders[0]
    stream, _ = await fleet.hold()
    decoder.seen.clear()
    decoder.fail("slow_health", seconds=60, times=None)
    await until(lambda: sum(seen.path == "/health" for seen in decoder.seen) > 3)
    assert_right(await fleet.ask(body := chat()), body)
    assert not stream.done()
    assert (await fleet.get("/health")).is_success
