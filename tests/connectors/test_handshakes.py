"""The connectors besides NIXL, on engines that are as strict as the real ones."""

import pytest

from tests.support.basics import free_port, until
from tests.support.connectors import up
from tests.support.requests import assert_right, chat, completion, events_of, expected, text_of
from tests.support.tenants import add_tenants, key

at_once = pytest.mark.parametrize("connector", ["mooncake", "sglang", "ascend-layerwise"])
cannot_prefill = pytest.mark.parametrize("connector", ["ascend", "ascend-layerwise", "sglang"])
either_way = pytest.mark.parametrize("stream", [False, True])


@at_once
@either_way
@pytest.mark.parametrize("make", [chat, completion])
async def test_the_answer_comes_from_the_prefillers_kv(fleet, connector, make, stream):
    await up(fleet, connector, p=2)
    for _ in range(2):
        body = make(stream=stream)
        assert_right(await fleet.ask(body), body)
    assert [len(prefiller.requests) for prefiller in fleet.prefillers] == [1, 1]
    assert fleet.decoders[0].engine.ranks[0].cache.queried_tokens == 0
    await fleet.idle()


@at_once
@either_way
@pytest.mark.parametrize("failing", ["prefillers", "decoders"])
async def test_when_one_leg_fails_the_other_is_cancelled(fleet, connector, failing, stream):
    await up(fleet, connector, flags="--max-retries 1 --probe-interval 1h", prefill_time=60)
    engines = {"prefillers": fleet.prefillers[0], "decoders": fleet.decoders[0]}
    doomed, (other,) = engines.pop(failing), engines.values()
    asking = fleet.later(fleet.ask(chat(stream=stream)))
    await until(lambda: doomed.running and other.running)
    await doomed.kill()
    assert (await asking).status_code == 502
    await until(lambda: not other.running, seconds=3)
    assert fleet.replicas[0].scheduler.passive_health.avoided == {doomed.address}
    await fleet.idle()


@at_once
@pytest.mark.parametrize("side", ["prefillers", "decoders"])
async def test_a_dead_engine_costs_no_request(fleet, connector, side):
    await up(fleet, connector, p=2, d=2, flags="--probe-interval 1h")
    await getattr(fleet, side)[0].kill()
    for _ in range(2):
        body = chat(stream=True)
        assert_right(await fleet.ask(body), body)
        await fleet.idle()


@at_once
@pytest.mark.parametrize("make", [chat, completion])
async def test_an_interrupted_answer_is_continued(fleet, connector, make):
    await up(fleet, connector)
    fleet.decoders[0].fail("cut", after=6)
    body = make(stream=True)
    assert_right(await fleet.ask(body), body)
    assert fleet.decoders[0].requests[-1].body["max_tokens"] < body["max_tokens"]


async def test_on_mooncake_the_prefill_outlasts_a_client_that_leaves(fleet):
    await up(fleet, "mooncake", prefill_time=1)
    prefiller, decoder = fleet.prefillers[0], fleet.decoders[0]
    asking = fleet.later(fleet.ask(chat()))
    await until(lambda: prefiller.running and decoder.running)
    asking.cancel()
    await until(lambda: not fleet.redis.load()[decoder.address])
    assert prefiller.running
    assert fleet.redis.load()[prefiller.address]
    await fleet.idle()
    await until(lambda: not (prefiller.running or decoder.running or decoder.held))


async def test_on_sglang_leaving_cancels_both_legs(fleet):
    await up(fleet, "sglang", prefill_time=60)
    prefiller, decoder = fleet.prefillers[0], fleet.decoders[0]
    asking = fleet.later(fleet.ask(chat()))
    await until(lambda: prefiller.running and decoder.running)
    asking.cancel()
    await until(lambda: not prefiller.running and not decoder.running, seconds=3)
    await fleet.idle()


async def test_mooncake_pins_the_rank_that_it_names_and_reports_the_prefillers_cache(fleet):
    await up(fleet, "mooncake")
    usage = (await fleet.ask(chat())).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert fleet.prefillers[0].requests[0].headers["x-data-parallel-rank"] == "0"


async def test_a_wrong_bootstrap_port_is_named_in_the_log(fleet, caplog):
    flags = f"--connector mooncake --bootstrap-port {free_port()} --require-prefiller"
    await fleet.up(flags=flags, connector="mooncake")
    assert (await fleet.ask(chat())).status_code == 503
    assert "--bootstrap-port" in (await until(lambda: caplog.records))[0].fields["cause"]


async def test_sglang_gives_each_prompt_a_room_and_ignores_the_clients(fleet):
    await up(fleet, "sglang")
    response = await fleet.ask(completion(prompt=["one", "two"], bootstrap_room=7))
    assert text_of(response, 1) == expected(completion(prompt="two"))
    first, second = (engine.requests[0].body for engine in fleet.prefillers + fleet.decoders)
    assert first == second
    assert len(set(first["bootstrap_room"]) - {7}) == 2


async def test_an_sglang_decoder_is_never_left_alone(fleet):
    await fleet.up(0, 1, flags="--connector sglang", connector="sglang")
    assert (await fleet.ask(chat())).status_code == 503
    assert not fleet.decoders[0].requests


@pytest.mark.parametrize("api_key", [None, "hides-the-cards"])
async def test_a_mixed_sglang_engine_streams_chats_without_any_flag(fleet, api_key):
    await fleet.up(0, 0, mixed=1, connector="sglang", role="mixed", api_key=api_key)
    for _ in range(2):
        body = chat(stream=True)
        assert_right(await fleet.ask(body, headers={"authorization": f"Bearer {api_key}"}), body)
    assert len(fleet.mixed[0].requests) == (3 if api_key else 2)


@cannot_prefill
async def test_what_one_transfer_cannot_serve_goes_to_a_mixed_backend(fleet, connector):
    await up(fleet, connector, mixed=1)
    for _ in range(3):
        assert (await fleet.ask(completion(echo=True, logprobs=1))).is_success
    assert not (fleet.decoders[0].requests or fleet.prefillers[0].requests)


@cannot_prefill
async def test_without_a_mixed_backend_the_error_names_the_cause(fleet, connector):
    await up(fleet, connector)
    response = await fleet.ask(completion(echo=True, logprobs=1))
    assert response.status_code == 400
    assert "needs a mixed backend" in response.text
    assert not fleet.decoders[0].requests


async def test_sglang_serves_anthropics_route_on_a_mixed_backend(fleet):
    await up(fleet, "sglang", mixed=1)
    for _ in range(3):
        response = await fleet.post("/v1/messages", chat())
        assert response.is_success
        assert response.headers["x-decode-backend"] == fleet.mixed[0].address


async def test_sglang_takes_an_adapter_after_its_base_and_flushes_its_cache(fleet):
    await fleet.up(0, 0, mixed=1, connector="sglang", role="mixed", adapters=("tuned",))
    assert (await fleet.ask(chat(model="sim:tuned"))).is_success
    assert (await fleet.post("/reset_prefix_cache")).is_success
    assert "/flush_cache" in [seen.path for seen in fleet.mixed[0].seen]


@either_way
@pytest.mark.parametrize("trouble", ["none", "dead prefiller", "cut", "stall", "short prompt"])
async def test_an_ascend_decoder_never_prefills(fleet, trouble, stream):
    flags = "--stall-timeout 0.3 --first-token-timeout 0.5 --probe-interval 0.1"
    flags += " --local-prefill-tokens 1000" * (trouble == "short prompt")
    await up(fleet, "ascend", d=2, flags=flags)
    if trouble == "dead prefiller":
        await fleet.prefillers[0].kill()
    elif trouble in ("cut", "stall"):
        fleet.share_faults(fleet.decoders).fail(trouble, after=4)
    response = await fleet.ask(body := chat(stream=stream, max_tokens=20))
    if trouble == "dead prefiller":
        assert response.status_code == 503
    else:
        assert_right(response, body)
    await until(lambda: not fleet.replicas[0].scheduler.passive_health.stalled)
    assert not any(each.engine.is_dead for each in fleet.decoders)


async def test_an_ascend_decoder_tokenizes_but_does_not_embed(fleet):
    await up(fleet, "ascend")
    assert (await fleet.post("/tokenize", {"model": "sim", "prompt": "hi"})).is_success
    refusal = await fleet.post("/v1/embeddings", {"model": "sim", "input": "hi"})
    assert (refusal.status_code, "mixed backend" in refusal.text) == (400, True)


async def test_sglang_serves_several_choices_for_a_list_and_for_a_rid(fleet):
    await up(fleet, "sglang")
    for prompt, choices in ((["One", "Two"], 4), ("One", 2)):
        reply = await fleet.ask(
            completion(prompt=prompt, n=2, **{"rid": "mine"} if choices == 2 else {})
        )
        assert [each["index"] for each in reply.json()["choices"]] == list(range(choices))
    assert len({each.body["rid"] for each in fleet.decoders[0].requests[-2:]}) == 2
    assert "several prompts" in (await fleet.ask(completion(prompt=["One", "Two"], n=100))).text


async def test_a_tenants_priority_does_not_reach_sglang(fleet):
    await up(fleet, "sglang", flags="--require-key")
    await add_tenants(fleet, a={})
    assert (await fleet.ask(chat(priority=-1000), headers=key("a"))).is_success
    assert not any("priority" in e.requests[0].body for e in fleet.prefillers + fleet.decoders)


async def test_sglang_gets_priorities_its_own_way_round_and_has_a_version(fleet):
    await up(fleet, "sglang")
    await fleet.ask(chat(priority=3))
    assert [e.requests[0].body["priority"] for e in fleet.prefillers + fleet.decoders] == [-3, -3]
    assert (await fleet.get("/version")).json() == {"version": "1.0.1"}


@pytest.mark.parametrize("connector", ["sglang", "mooncake"])
async def test_the_doctor_takes_a_fresh_engine_and_names_a_wrong_bootstrap_port(fleet, connector):
    await up(fleet, connector)
    assert (await fleet.post("/doctor?generate=false")).json()["findings"] == []
    await fleet.replica(f"--connector {connector} --bootstrap-port {free_port()}")
    findings = (await fleet.post("/doctor", at=1)).json()["findings"]
    assert "wrong-bootstrap-port" in {each["code"] for each in findings}


async def test_sglang_is_not_sent_an_id_again_that_it_may_still_have(fleet):
    await up(fleet, "sglang")
    fleet.decoders[0].fail("cut", after=4)
    assert_right(await fleet.ask(body := completion(stream=True, rid="mine")), body)
    streams = [each.body for each in fleet.decoders[0].requests if each.body.get("stream")]
    assert [each.get("rid") for each in streams] == ["mine", None]


async def test_generate_ends_at_a_hidden_id_that_sglang_goes_past(fleet):
    await up(fleet, "sglang")

    async def generate(**more):
        conditions = {"max_tokens": 20, "ignore_eos": True, **more}
        events = events_of(
            await fleet.post("/generate", {"token_ids": [360, 361], "stop_conditions": conditions})
        )
        return [each for event in events for each in event["token_ids"]], events[-1][
            "finish_reason"
        ]

    ids, _ = await generate()
    assert await generate(stop_token_ids_hidden=[ids[5]]) == (ids[: ids.index(ids[5])], "stop")
    await fleet.idle()
