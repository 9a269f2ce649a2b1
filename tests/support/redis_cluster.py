"""A real Redis Cluster of three shards, each with a replica."""

import asyncio
import contextlib
import itertools

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support.basics import free_port, until

SLOT = key_slot(b"{pd}")


def command(server, *words):
    return server.client.execute_command("CLUSTER", *words)


class Sharded:
    prefix = "{pd}"

    async def start(self, cluster, executable=None):
        flags = "--cluster-enabled yes --cluster-node-timeout 1500 --repl-diskless-sync-delay 0"
        flags += " --cluster-replica-validity-factor 0 --cluster-allow-replica-migration no"
        self.servers, buses = [], [free_port() for _ in range(6)]
        for bus in buses:
            server = cluster.redis(
                *flags.split(), "--cluster-port", str(bus), executable=executable
            )
            server.prefix, server.id = self.prefix, command(server, "MYID")
            self.servers.append(server)
        self.shards = list(zip(self.servers[:3], self.servers[3:], strict=True))
        for number, (first, _) in enumerate(self.shards):
            command(first, "SET-CONFIG-EPOCH", number + 1)
            command(first, "ADDSLOTS", *range(REDIS_CLUSTER_HASH_SLOTS)[number * 5462 :][:5462])
        for server, (other, bus) in itertools.product(
            self.servers, zip(self.servers, buses, strict=True)
        ):
            command(server, "MEET", "127.0.0.1", other.port, bus)
        for first, second in self.shards:
            await until(lambda a=first, b=second: self._tries(b, "REPLICATE", a.id), 30)
        await self.repair()
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{s.port}" for s in self.servers[:2])
        return self

    @property
    def primary(self):
        """Of the fleet's slot, by its own account. While the slot moves, the one that it leaves."""
        for server in self.servers:
            with contextlib.suppress(redis.ConnectionError):
                for first, last, (_, port, *_), *_ in command(server, "SLOTS"):
                    if first <= SLOT <= last and port == server.port:
                        return server
        raise AssertionError("no node has the slot")

    async def fail_over(self):
        old = self.primary
        await until(lambda: self._tries(self._partner_of(old), "FAILOVER"), 30)
        await until(lambda: not self._is_primary(old), 30)

    async def kill_primary(self):
        """It comes back, empty, once its replica has taken over."""
        old = self.primary
        old.kill()
        await until(lambda: self._is_primary(self._partner_of(old)), 30)
        old.start()
        await self.repair()

    async def reshard(self, pause=0.01):
        """Key by key, as `redis-cli --cluster reshard` does it."""
        source = self.primary
        primaries = [each for each in self.servers if self._is_primary(each)]
        target = primaries[(primaries.index(source) + 1) % len(primaries)]
        command(target, "SETSLOT", SLOT, "IMPORTING", source.id)
        command(source, "SETSLOT", SLOT, "MIGRATING", target.id)
        while keys := command(source, "GETKEYSINSLOT", SLOT, 3):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
            await asyncio.sleep(pause)
        for server in (target, source):
            command(server, "SETSLOT", SLOT, "NODE", target.id)
        await self.repair()

    async def repair(self):
        def is_settled():
            views = [sorted(map(str, command(each, "SLOTS"))) for each in self.servers]
            links = [
                each.client.info("replication").get("master_link_status") for each in self.servers
            ]
            is_ok = all("cluster_state:ok" in command(each, "INFO") for each in self.servers)
            return is_ok and links.count("up") == 3 and views.count(views[0]) == len(views)

        await until(is_settled, 40)

    def _partner_of(self, server):
        [(partner,)] = [set(shard) - {server} for shard in self.shards if server in shard]
        return partner

    def _is_primary(self, server):
        return server.client.info("replication")["role"] == "master"

    def _tries(self, server, *words):
        with contextlib.suppress(redis.ResponseError):
            return command(server, *words)
