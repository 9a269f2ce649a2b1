"""An adapter's pool lags, and placement must not."""

import asyncio

from tests.support.basics import until
from tests.support.line import settle
from tests.support.stepped import Stepped

ADAPTERS = tuple(f"lora-{number}" for number in range(200))


async def start(server, flags="", **models):
    replica = await Stepped(server, "a", f"--decode d1:1 d2:1 d3:1 {flags}").start()
    for name, adapters in models.items():
        await replica.membership.report_health(f"{name}:1", None, ("m", *adapters))
    await replica.sweep()
    return replica


async def place(replica, model, load=100):
    return await replica.reserve("whole", model=model, is_adapter=model != "m", decode_load=load)


async def test_an_adapters_request_sees_the_load_of_all_other_models(any_redis):
    replica = await start(any_redis, d1=["rare", "usual"], d2=["rare", "usual"], d3=["usual"])
    first = (await place(replica, "rare", 5000)).decode.backend
    assert first != "d3:1"
    others = {(await place(replica, "m")).decode.backend for _ in range(2)}
    assert others == {"d1:1", "d2:1", "d3:1"} - {first}
    for model in ("rare", "usual") * 4:
        chosen = (await place(replica, model)).decode.backend
        assert chosen in others - ({"d3:1"} if model == "rare" else set())
    assert await place(replica, "unknown") is None


async def test_a_slot_goes_to_a_waiter_of_any_adapter(any_redis):
    replica = await start(any_redis, "--max-inflight 1", d1=["rare"], d2=["other"])
    leases = {(lease := await place(replica, "m")).decode.backend: lease for _ in range(3)}
    waiting = asyncio.create_task(place(replica, "rare"))
    await settle()
    for address in ("d2:1", "d1:1"):
        assert not waiting.done()
        leases[address].release()
        await replica.ledger.collect()
        await settle()
    assert waiting.result().decode.backend == "d1:1"


async def test_a_waiter_is_not_hidden_by_one_whose_adapter_a_mixed_backend_lacks(any_redis):
    replica = await Stepped(any_redis, "a", "--decode d1:1 --mixed m1:1 --max-inflight 1").start()
    await replica.membership.report_health("d1:1", None, ("m", "p", "q"))
    await replica.membership.report_health("m1:1", None, ("m", "q"))
    await replica.sweep()
    leases = {(lease := await place(replica, "m")).decode.backend: lease for _ in range(2)}
    first, second = (asyncio.create_task(place(replica, model)) for model in "pq")
    await settle()
    leases["m1:1"].release()
    await replica.ledger.collect()
    await settle()
    assert second.result().decode.backend == "m1:1"
    first.cancel()


async def test_adapters_add_few_commands(any_redis):
    async def commands_for_a_request():
        before = any_redis.client.info("stats")["total_commands_processed"]
        (await place(replica, "lora-7")).release()
        return any_redis.client.info("stats")["total_commands_processed"] - before

    replica = await start(any_redis, d1=ADAPTERS, d2=ADAPTERS, d3=ADAPTERS)
    assert await commands_for_a_request() < 50


async def test_the_pools_of_groups_come_and_go_with_pairing(any_redis):
    def pools_of_groups():
        keys = any_redis.client.keys('pd:pool:decode"*')
        return {key: dict(any_redis.client.zrange(key, 0, -1, withscores=True)) for key in keys}

    replica = await start(any_redis, "--group d1:1=x d2:1=x", d1="p", d2="pq", d3="q")
    await place(replica, "m")
    assert not pools_of_groups()
    await Stepped(any_redis, "b", "--pair-by-group").join()
    members = {
        '"x"': "12", '"x":m': "12", '"x":p': "12", '"x":q': "2", '""': "3", '"":m': "3", '"":q': "3"
    }  # fmt: skip
    scores = dict(any_redis.client.zrange("pd:pool:decode", 0, -1, withscores=True))
    assert any(scores.values())
    assert pools_of_groups() == {
        f"pd:pool:decode{pool}": {f"d{n}:1": scores[f"d{n}:1"] for n in numbers}
        for pool, numbers in members.items()
    }
    await Stepped(any_redis, "c", "").join()
    assert not pools_of_groups()


async def test_a_change_of_pairing_takes_no_command_for_each_member_of_a_pool(any_redis):
    await start(any_redis, d1=ADAPTERS, d2=ADAPTERS, d3=ADAPTERS)
    before = any_redis.client.info("stats")["total_commands_processed"]
    await Stepped(any_redis, "b", "--pair-by-group").join()
    assert any_redis.client.zcard('pd:pool:decode"":lora-9') == 3
    assert any_redis.client.info("stats")["total_commands_processed"] - before < 2 * len(ADAPTERS)


async def test_the_scores_in_an_adapters_pool_catch_up(fleet):
    await fleet.up(1, 2, flags="--pair-by-group", adapters=("a", "b"))
    task, decoder = await fleet.hold(model="a")

    def scores():
        pools = ("pd:pool:decode:b", 'pd:pool:decode"":b')
        return {fleet.redis.client.zscore(pool, decoder) for pool in pools}

    await until(lambda: scores() == {fleet.redis.load()[decoder]} != {0})
    task.cancel()
    await until(lambda: scores() == {0})
