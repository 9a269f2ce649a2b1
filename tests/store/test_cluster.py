import pytest

from tests.support.basics import program, until
from tests.support.fleet import Fleet
from tests.support.redis_cluster import Sharded
from tests.support.requests import chat, traffic


@pytest.mark.parametrize(
    "server", [("redis-server", "main"), ("valkey-server", "valkey")], ids=["redis", "valkey"]
)
async def test_no_request_is_lost_to_a_failover_or_a_resharding(cluster, server):
    sharded = await Sharded().start(cluster, program(*server))
    async with Fleet(sharded.primary) as fleet:
        await fleet.up(1, 2, replicas=0)
        await fleet.replica(f"--redis-url {sharded.url}")
        await fleet.replica(
            f"--redis-url {sharded.servers[-1].url}"
        )  # as a managed service gives it
        _, held_on = await fleet.hold()
        added = await fleet.engine()
        await fleet.post("/instances/add", {"type": "prefill", "instances": added.url})
        load = sharded.primary.load()[held_on]

        def is_whole():
            primary = sharded.primary
            is_live = all(each.scheduler.view.is_live for each in fleet.replicas)
            return (
                is_live
                and primary.client.scard("{pd}:replicas") == 2
                and added.address in primary.load()
            )

        for fault in (sharded.reshard, sharded.fail_over, sharded.kill_primary):
            before = sharded.primary
            async with traffic([each.url for each in fleet.replicas], clients=4) as tally:
                await fault()
                await sharded.repair()
                await until(is_whole)
                await until(lambda tally=tally: tally.answered > 10)
            assert sharded.primary is not before
            await until(lambda: sum(sharded.primary.load().values()) == load)
        assert not any(each.scheduler.link.script_errors for each in fleet.replicas)
        assert (await fleet.post("/doctor")).json()["ok"]

        for name in "abc":  # cells, which spread over the shards by their prefixes
            await fleet.replica(f"--redis-url {sharded.url} --redis-prefix {name}")
            assert (await fleet.ask(chat(), at=-1)).is_success
        assert len({each.scheduler.link.endpoint.__str__() for each in fleet.replicas[2:]}) == 3
