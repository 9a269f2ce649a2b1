"""Which models clients are told of, while engines come and go."""

import dataclasses

import pytest

from tests.support.basics import until
from tests.support.requests import chat


async def listed(fleet):
    reply = await fleet.get("/v1/models")
    return [card["id"] for card in reply.raise_for_status().json()["data"]]


@pytest.mark.parametrize("leaving", [slice(1, 2), slice(0, 2)], ids=["decoder", "both"])
async def test_a_model_whose_last_decoder_has_left_can_be_retried(fleet, leaving):
    pair = [await fleet.engine(model="other") for _ in range(2)]
    fleet.prefillers.append(pair[0])
    fleet.decoders.append(pair[1])
    await fleet.up()
    await fleet.post("/instances/remove", {"instances": [each.url for each in pair[leaving]]})
    await until(lambda: pair[1].address not in fleet.replicas[0].scheduler.view.backends)
    reply = await fleet.ask(chat(model="other"))
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert (await fleet.ask(chat(model="never"))).status_code == 404


async def test_the_list_needs_only_one_living_engine(fleet):
    await fleet.up(1, 6, flags="--probe-interval 1h")
    *lost, last = sorted(fleet.decoders, key=lambda each: each.address)
    lost[0].fail("freeze")
    lost[1].engine.settings = dataclasses.replace(last.settings, api_key="another")
    for engine in lost[2:]:
        await engine.kill()
    assert await listed(fleet) == ["sim"]
    lost[0].heal()
    for engine in (lost[0], last):
        await engine.kill()
    assert await listed(fleet) == ["sim"]
